"""Prompts that start alike share the prefill of that start, and generate what they would alone."""

import numpy as np
import pytest

from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.settings import config
from tests.support import OTHER_TRAITS, log_softmax, random_model, reference_logits

SYSTEM = "You answer questions about whales, and about the ships that sail among them. "
OTHER_SYSTEM = "Add the numbers that follow, and say nothing else than their sum, in digits. "
SAMPLING = config.Sampling(min_tokens=6, max_tokens=6, guidance=1, seed=0)
FORMS = {"plain": {}, "compiled": {"compiles": True}, "litert": {"in_litert": True}}


def prefilled_tokens(engine, prompts, tolerance=1e-3):
    """Generate, check the log-probabilities against an uncached pass, and count the tokens that were prefilled."""
    source, counts, prefill = engine.source, [], engine.decoder.prefill

    def counting(ids, lengths, first, chunk, start):
        counts.append(int(np.sum(np.subtract(lengths, start))))
        prefill(ids, lengths, first, chunk, start)

    engine.decoder.prefill = counting
    requests = make_requests(source, [(prompt, "A") for prompt in prompts], SAMPLING, 1)
    engine.finish(requests)
    engine.decoder.prefill = prefill
    for request in requests:
        window = source.codes.window("A", request.prompt_ids + request.sampled_ids)
        exact = log_softmax(reference_logits(source, window[:-1]))[-6:][range(6), request.sampled_ids]
        assert np.abs([logprob.value for logprob in request.logprobs] - exact).mean() < tolerance
    return sum(counts)


@pytest.mark.parametrize("form", ["plain", *(pytest.param(form, marks=pytest.mark.slow) for form in list(FORMS)[1:])])
def test_a_shared_start_is_prefilled_once_within_a_batch_and_for_later_requests(form):
    engine = Engine(random_model(context=256, **OTHER_TRAITS), **FORMS[form])
    tolerance = 0.1 if form == "litert" else 1e-3
    prompts = [SYSTEM + "Why?", SYSTEM + "How long is one?", SYSTEM + "Is it a fish?", "ship", ""]
    assert len(SYSTEM) < prefilled_tokens(engine, prompts, tolerance) < 2 * len(SYSTEM)
    assert prefilled_tokens(engine, [OTHER_SYSTEM + "1 2"], tolerance) > len(OTHER_SYSTEM)
    assert prefilled_tokens(engine, [SYSTEM + "Where?", OTHER_SYSTEM + "34 5"], tolerance) == len("Where34 ")
    assert prefilled_tokens(engine, [SYSTEM[:50]], tolerance) == 0


def test_the_start_that_was_used_least_recently_is_dropped_first():
    engine = Engine(random_model(context=256, layers=1))
    prompts = [f"{number} {SYSTEM}" for number in range(5)]
    for prompt in [*prompts[:4], prompts[0], prompts[4]]:
        prefilled_tokens(engine, [prompt])
    assert prefilled_tokens(engine, [prompts[0]]) == 0
    assert prefilled_tokens(engine, [prompts[1]]) > len(SYSTEM)
