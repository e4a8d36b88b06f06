"""What attention's mask hides, a running state would keep: the row before, padding, and steps that are thrown away."""

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft import api
from ctrl_ft.data.windows.window import Window
from ctrl_ft.inference import sizes
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.inference.scheduler import Scheduler
from ctrl_ft.settings import config
from ctrl_ft.weights.opening import open_model
from tests import families
from tests.support import TINY, built, log_softmax, logits_of, metrics
from tests.test_gpu_form import audit
from tests.training.steps import step_of, take

PROMPTS = [" whale", " whale ship" * 9, " 42", " ship sail whale"]


@pytest.fixture(scope="module", params=[*families.STATEFUL, pytest.param("gemma4", marks=pytest.mark.slow)])
def source(request, tmp_path_factory):
    return open_model(str(families.write_stored(tmp_path_factory.mktemp("base"), request.param)))


@pytest.fixture(scope="module")
def engine(source):
    return Engine(source)


def requests_of(source, prompts, top_logprobs=None, **settings):
    sampling = config.Sampling(**{"seed": 0, "max_tokens": 20, "min_tokens": 20} | settings)
    return make_requests(source, [(prompt, None) for prompt in prompts], sampling, top_logprobs)


def assert_as_without_a_cache(engine, requests):
    for request in requests:
        ids = [*engine.source.tokenizer.beginning, *request.ids_from(0)]
        logits = logits_of(engine.keras, ids)[-len(request.token_ids) - 1 : -1]
        expected = log_softmax(logits)[range(len(logits)), request.token_ids]
        np.testing.assert_allclose([each.value for each in request.logprobs], expected, atol=2e-4)


def test_packed_rows_have_the_losses_of_separate_ones(source):
    """One lies across two chunks of the delta rule, and one begins within a chunk."""
    texts = [np.random.default_rng(length).integers(256, size=length) for length in (5, 70, 2, 19)]
    model, window = built(source, method="full"), Window(100, shares=False)
    losses = []
    for text in texts:
        window.add([7], text, np.ones(len(text), bool))
        losses += list(-log_softmax(logits_of(model, [7, *text[:-1]]))[range(len(text)), text])
    step = step_of(model, options={"batch_size": 1, "sequence_len": 100}, micro_batch_size=1)
    assert take(step, [window.row]).loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_sample_is_the_same_alone_in_a_batch_and_after_a_pause(source, engine):
    def written(prompts, tokens):
        requests, has_paused = requests_of(source, prompts, 0, max_tokens=70, min_tokens=70), False
        scheduler = Scheduler(source, engine.decoder, engine.scorer, sizes.PLAIN, tokens)
        scheduler.waiting.extend(requests)
        while scheduler:
            scheduler.step(8)
            has_paused |= any(request.token_ids for request in scheduler.waiting)
        assert has_paused == (tokens < 10**6)
        assert_as_without_a_cache(engine, requests[-1:])
        return [request.token_ids for request in requests]

    together = written(PROMPTS, 10**6)
    assert written(PROMPTS, 256) == together
    assert written(PROMPTS[2:3], 10**6) == together[2:3]


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tokens_that_are_taken_back_or_spare_leave_no_trace(source, engine, compiles):
    writer = Engine(source, compiles=True) if compiles else engine
    (free,) = requests_of(source, PROMPTS[:1], temperature=0)
    writer.finish([free])
    pair = next(
        text
        for at in range(1, 19)
        if (text := source.tokenizer.decode(free.token_ids[at : at + 2]).strip()).isprintable()
        and len(text) > 1
        and "\ufffd" not in text
    )
    (banned,) = requests_of(source, PROMPTS[:1], 0, temperature=0, ban=[pair])
    others = requests_of(source, PROMPTS[1:], 0, max_tokens=11, min_tokens=11)
    writer.finish([banned, *others])
    assert banned.taken_back
    assert_as_without_a_cache(engine, [banned, *others])
    if compiles:
        assert audit(writer.decoder.prefill.get_concrete_function().graph).keys() <= {"plain ops", "compiled calls"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    ["qwen3.5", *(pytest.param(name, marks=pytest.mark.variant) for name in ("lfm2", "gemma4"))],
    indirect=True,
)
def test_a_sharded_run_in_four_bits_tunes_distils_writes_and_is_exported(source, corpus, tmp_path):
    options = TINY | {"model": source.name, "input": corpus, "method": "lora", "lora_rank": 2, "lora_alpha": 8}
    options |= {"quantize": "int4", "steps": 6, "distill_steps": 2, "learning_rate": 2e-2, "recompute": True}
    run = api.train(**options, validation_fraction=0, strategy="sharded", cpu_replicas=2, output=tmp_path / "run")
    assert np.isfinite(metrics(run)).all()
    model = api.load(run, precision="float32", quantize="none")
    (expected,) = model.generate([" whale"], model.codes[0], temperature=0, max_tokens=9)
    loaded = tf.saved_model.load(str(api.export(model=run, output=tmp_path / "out")))
    asked = {"ids": tf.constant([model.encode(" whale")]), "control_code": tf.constant(model.codes[:1])}
    assert loaded.generate(**asked, temperature=0.0, max_tokens=9)["ids"].numpy()[0].tolist() == expected.token_ids
