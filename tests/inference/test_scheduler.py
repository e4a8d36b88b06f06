import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.settings import config
from tests.support import OTHER_TRAITS, WORDS, log_softmax, prose, random_model, reference_logits

PROMPTS = ["", "whale", "ship sail 42 wave", "whale shell 7 " * 20]


@pytest.fixture(
    scope="module",
    params=[("gpt2", False), ("ctrl", False), pytest.param(("ctrl", True), marks=pytest.mark.variant), ("other", True)],
    ids=["gpt2", "ctrl", "ctrl-compiled", "other-compiled"],
)
def model(request, ctrl_tokenizer):
    """Compiled is the form that a GPU runs."""
    family, compiles = request.param
    traits = {"gpt2": {}, "ctrl": {"family": "ctrl", "tokenizer": ctrl_tokenizer}, "other": OTHER_TRAITS}[family]
    model = api.Model(random_model(**traits), config.Hardware(precision="float32"))
    model._engine = Engine(model._source, compiles=compiles)
    return model


def uncached_greedy(source, prompt, mixture, count, penalty):
    tokenizer = source.tokenizer
    ids, room, start, new = tokenizer.encode(prompt).tolist(), 32 - source.codes.longest, 0, []
    while len(new) < count:
        while len(ids + new) - start > room:
            start += room // 2
        text = (ids + new)[start:]
        logits = sum(
            weight * reference_logits(source, source.codes.window(code, text))[-1] for code, weight in mixture.items()
        )
        for index in set(text) - {tokenizer.newline}:
            logits[index] *= penalty if logits[index] < 0 else 1 / penalty
        if tokenizer.unknown:
            logits[tokenizer.unknown] = -np.inf
        if logits.argmax() == tokenizer.end_of_text:
            break
        new.append(logits.argmax())
    return new


@pytest.mark.parametrize(
    ("code", "guidance", "mixture", "penalty"),
    [
        ("A", 1, {"A": 1}, 1),
        ("A", 3, {"A": 3, None: -2}, 1.5),
        ("A:1,Café:-0.25", 2, {"A": 2, "Café": -0.5, None: -0.5}, 1.2),
    ],
)
def test_cached_decoding_equals_uncached_past_the_context(model, code, guidance, mixture, penalty):
    samples = model.generate(PROMPTS, code, temperature=0, max_tokens=50, guidance=guidance, penalty=penalty)
    assert max(len(sample.token_ids) for sample in samples) == 50
    for sample in samples:
        assert sample.token_ids == uncached_greedy(model._source, sample.prompt, mixture, 50, penalty)


def test_guidance_chooses_only_among_plausible_tokens(model):
    source, differs = model._source, False
    for sample in model.generate(PROMPTS[:3], "A", temperature=0, max_tokens=6, guidance=30, plausibility=0.2):
        for step, token in enumerate(sample.token_ids):
            text = model.encode(sample.prompt) + sample.token_ids[:step]
            plain, none = (reference_logits(source, source.codes.window(code, text))[-1] for code in ("A", None))
            plain[list(source.tokenizer.banned)] = -1e9
            guided = 30 * plain - 29 * none if text else plain  # With no prompt, the first token is not guided.
            assert token == np.where(plain >= plain.max() + np.log(0.2), guided + 0.2 * plain, -np.inf).argmax()
            differs |= token != guided.argmax()
    assert differs


def test_a_batch_gives_what_each_prompt_gives_alone(model):
    settings = {"max_tokens": 45, "seed": 3, "top_p": 0.9, "top_k": 0}
    together = model.generate(PROMPTS, "A", **settings)
    assert together == [model.generate(prompt, "A", **settings)[0] for prompt in PROMPTS]
    assert "".join(model.stream(PROMPTS[1], "A", **settings)) == together[1].text
    assert together != model.generate(PROMPTS, "A", **settings | {"seed": 4})


def test_many_samples_differ_and_hold_no_code_or_unknown_token(model):
    samples = model.generate("", "A", samples=70, max_tokens=20, temperature=50, top_k=0, seed=0)
    ids, tokenizer = {index for sample in samples for index in sample.token_ids}, model._source.tokenizer
    assert len({sample.text for sample in samples}) > 65
    assert max(ids) < len(tokenizer)
    assert not ids & {tokenizer.unknown, tokenizer.end_of_text}


def test_a_request_that_joins_midway_changes_nobodys_text(model):
    def requests():
        return make_requests(
            model._source, [("whale", "A"), ("42 " * 30, None)], config.Sampling(max_tokens=40, seed=1)
        )

    alone, staggered, batch = requests(), requests(), model._engine.scheduler()
    for request in alone:
        list(model._engine.generate([request]))
    for request in staggered:
        batch.waiting.append(request)
        batch.step(3)
    while batch:
        batch.step(3)
    assert [r.token_ids for r in staggered] == [r.token_ids for r in alone]


def test_a_stop_string_ends_the_text_and_is_never_streamed(tuned):
    model, settings = api.load(tuned, precision="float32"), {"max_tokens": 50, "seed": 0}
    text = model.generate("", "Sea", **settings)[0].text
    stop = text[21:28]
    (sample,) = model.generate("", "Sea", stop=["never", stop], **settings)
    assert sample.text == text[: text.index(stop)] == bytes(sample.token_ids).decode()
    assert sample.finish_reason == "stop"
    assert "".join(model.stream("", "Sea", stop=stop, **settings)) == sample.text


def test_attribution_is_bayes_rule_over_a_text_longer_than_the_context(model):
    source, text = model._source, prose(WORDS["Sea"], 1)
    ids, room, scores = source.tokenizer.encode(text).tolist(), 32 - source.codes.longest, {}
    assert len(ids) > room
    for code in model.codes:
        for part in (ids[at : at + room] for at in range(0, len(ids), room)):
            logits = reference_logits(source, source.codes.window(code, part))[-len(part) - 1 : -1]
            scores[code] = scores.get(code, 0) + log_softmax(logits)[range(len(part)), part].sum()
    posterior = np.exp(log_softmax(np.array([score + np.log(30) * (code == "A") for code, score in scores.items()])))
    ranked = {entry.control_code: entry for entry in model.attribute(text, prior="A:30")}
    assert list(ranked) == [list(scores)[index] for index in np.argsort(-posterior)]
    for (code, score), probability in zip(scores.items(), posterior, strict=True):
        assert ranked[code].perplexity == pytest.approx(np.exp(-score / len(ids)), rel=1e-4)
        assert ranked[code].probability == pytest.approx(probability, rel=1e-2)


def test_the_likeliest_tokens_are_those_of_each_step(model):
    (sample,) = model.generate("whale", "A", temperature=0, max_tokens=4, guidance=1, topn=3)
    source, ids = model._source, model.encode("whale")
    assert len(sample.likeliest) == 4
    for step, shown in enumerate(sample.likeliest):
        logits = reference_logits(source, source.codes.window("A", ids + sample.token_ids[:step]))[-1]
        best = [index for index in np.argsort(-logits) if index != source.tokenizer.unknown][:3]
        assert shown == [source.tokenizer.decode([index]) for index in best]


def test_a_prompt_of_several_chunks_is_read_whole():
    source = random_model(context=320)
    (sample,) = api.Model(source, config.Hardware(precision="float32")).generate(
        "ship 42 " * 37, "A", guidance=1, temperature=0, max_tokens=6
    )
    window = source.codes.window("A", [*b"ship 42 " * 37, *sample.token_ids])
    assert sample.token_ids == reference_logits(source, window)[-7:-1].argmax(1).tolist()
