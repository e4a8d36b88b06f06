import numpy as np
import pytest

from ctrl_ft.families import FAMILIES
from ctrl_ft.families.family import Config
from ctrl_ft.inference import sizes
from ctrl_ft.inference.engine import Engine, pool_tokens
from ctrl_ft.inference.requests import Bias, make_requests
from ctrl_ft.inference.scheduler import Scheduler
from ctrl_ft.settings import config
from tests.support import OTHER_TRAITS, random_model, reference_logits


@pytest.fixture(scope="module")
def engine():
    return Engine(random_model(layers=1, context=4096, **OTHER_TRAITS))


def requests_of(engine, prompts, **settings):
    return make_requests(engine.source, [(prompt, "A") for prompt in prompts], config.Sampling(seed=0, **settings))


def test_64_default_chats_are_admitted_together_on_24_gb(engine):
    """The pool is that of Qwen3-0.6B. Each chat is guided, and may go on for 4,000 tokens."""
    shape = {"hidden_size": 1024, "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
    qwen = FAMILIES["qwen3"].read(Config("qwen3", shape | {"head_dim": 128, "intermediate_size": 3072}))
    tokens = pool_tokens(qwen, "bfloat16", 24e9 - 2 * qwen.parameters)
    scheduler = Scheduler(engine.source, engine.decoder, engine.scorer, sizes.COMPILED, tokens)
    scheduler.waiting.extend(requests_of(engine, ["What is a whale? " * 4] * 64, max_tokens=4000))
    assert len(scheduler.admit(steps=8)) == 64


def test_the_newest_pause_when_the_pool_fills_and_nobodys_text_changes(engine):
    def written(tokens):
        requests, paused = requests_of(engine, ["a", "whale", "ship", "42"], max_tokens=70, min_tokens=70), set()
        scheduler = Scheduler(engine.source, engine.decoder, engine.scorer, sizes.PLAIN, tokens)
        scheduler.waiting.extend(requests)
        while scheduler:
            scheduler.step(8)
            paused |= {requests.index(request) for request in scheduler.waiting if request.token_ids}
            assert np.prod(engine.decoder.pool.variables[0].numpy().shape[::2]) <= tokens
        return [request.token_ids for request in requests], paused

    (roomy, none), (tight, paused) = written(10**6), written(256)
    assert (tight, none, paused) == (roomy, set(), {1, 2, 3})


def test_a_request_that_joins_is_written_into_the_memory_that_is_there(engine):
    def address():
        return np.asarray(memoryview(engine.decoder.pool.variables[0].value())).ctypes.data

    scheduler, (*first, joining) = engine.scheduler(), requests_of(engine, "abcd", min_tokens=9, guidance=1)
    scheduler.waiting.extend(first)
    scheduler.step(4)
    before = address()
    scheduler.waiting.append(joining)
    assert len(scheduler.step(4)) == 4
    assert address() == before


def test_streams_that_overlap_each_get_their_own_text(engine):
    alone, together = (requests_of(engine, ["a", "b"], max_tokens=20, min_tokens=20) for _ in range(2))
    for request in alone:
        engine.finish([request])
    streams = [engine.generate([request], decode_steps=2) for request in together]
    while [next(stream, None) for stream in streams] != [None, None]:
        pass
    assert [request.text for request in together] == [request.text for request in alone]


def test_penalties_count_the_tokens_of_the_same_call(engine):
    (request,) = requests_of(engine, ["a"], max_tokens=40, min_tokens=40, temperature=0, guidance=1)
    request.bias = Bias({98: 4.0}, 0.3, 0.7)
    engine.finish([request])
    window = engine.source.codes.window("A", [97, *request.token_ids])
    for step, logits in enumerate(reference_logits(engine.source, window)[-41:-1, :256]):
        counts = np.bincount(np.int64(request.token_ids[:step]), minlength=256)
        assert request.token_ids[step] == np.argmax(
            logits + 4 * (np.arange(256) == 98) - 0.3 * counts - 0.7 * (counts > 0)
        )
