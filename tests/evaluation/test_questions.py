"""Whether samples read like real text, keep their prompts' facts, and keep what the base could do."""

import random

import pytest

from ctrl_ft.evaluation import fidelity, likeness, repetition
from ctrl_ft.evaluation.samples import Sample
from ctrl_ft.evaluation.trial import NO_CUE
from ctrl_ft.text.separability import separability

WORDS = "card lost new when will my is how can the arrive fee why charged a for do it not working".split()


def messages(count, seed, script=str):
    rng = random.Random(seed)
    return [script(" ".join(rng.choices(WORDS, k=rng.randint(4, 14)))) for _ in range(count)]


def in_han(text):
    return "".join(chr(0x4E00 + WORDS.index(word)) for word in text.split())


def compared(texts, real, ended=100):
    samples = [Sample("A", NO_CUE, text, at < ended) for at, text in enumerate(texts)]
    return likeness.measure(samples, {"A": real}, are_rows=True)


@pytest.fixture
def without_the_classifier(monkeypatch):
    monkeypatch.setattr(likeness, "separability", lambda *_: 0.5)


@pytest.mark.usefixtures("without_the_classifier")
@pytest.mark.parametrize("script", [str, in_han])
@pytest.mark.parametrize(
    ("change", "ended", "faults"),
    [
        (lambda at, text, other: text, 100, []),
        (lambda at, text, other: f"{text} {other}" if at % 2 else text, 100, ["long"]),
        (lambda at, text, other: " ".join(text.split()[:3]), 100, ["short"]),
        (lambda at, text, other: text, 60, ["unended"]),
        (lambda at, text, other: " ".join(["why", *text.split()[1:]]) if at % 2 else text, 100, ["alike"]),
        (lambda at, text, other: text if at % 4 else " ".join(text.split()[:3] * 3), 100, ["loops"]),
    ],
)
def test_each_way_to_be_unlike_real_rows_is_named_and_nothing_else(change, ended, faults, script):
    texts = [script(change(*each)) for each in zip(range(100), messages(100, 1), messages(100, 2), strict=True)]
    found = compared(texts, messages(200, 3, script), ended)
    answer = likeness.answer(found, is_guided=True)
    assert found.faults == faults
    assert answer.verdict == ("No" if faults else "Yes")
    assert len(answer.advice) == len(faults)


@pytest.mark.usefixtures("without_the_classifier")
@pytest.mark.parametrize(("every", "faults"), [(1, ["overused"]), (5, [])])
def test_a_word_that_far_more_samples_use_than_real_rows_is_a_fault(every, faults):
    def with_miles(texts, every):
        return [text if at % every else f"{text} miles" for at, text in enumerate(texts)]

    found = compared(with_miles(messages(24, 1), every), with_miles(messages(100, 2), 6))
    assert found.faults == faults
    said = '"miles" is in 100% of the samples of A, and in 17% of its real texts.'
    assert (said in likeness.answer(found, is_guided=True).text) == bool(faults)


def test_a_few_samples_that_share_a_word_by_luck_do_not_overuse_it():
    assert repetition.overused_word("A", ["a file"] * 4 + ["a"] * 4, ["a file"] * 2 + ["a"] * 130) is None


@pytest.mark.parametrize(("perplexity", "faults"), [(210, []), (1200, ["garbled"])])
def test_samples_that_are_far_less_fluent_than_real_text_are_a_fault(perplexity, faults):
    assert likeness.with_fluency(likeness.Likeness([], 48, 0.5), perplexity, 579).faults == faults


def test_the_classifier_is_at_chance_on_texts_of_one_kind_and_sees_junk():
    real = messages(150, 0)
    assert separability(messages(150, 1), real) == pytest.approx(0.5, abs=0.1)
    assert separability([f"ahn{text}" for text in messages(150, 1)], real) > 0.9


def test_chrf_has_its_closed_form():
    # Of "abc" against "abd", 2 of 3 letters match, 1 of 2 pairs and no triple. Against "abcd", all that it has match.
    assert fidelity.chrf(["a bc"], ["abd"]) == pytest.approx(100 * (2 / 3 + 1 / 2) / 3)
    recall = (3 / 4 + 2 / 3 + 1 / 2) / 3
    assert fidelity.chrf(["abc"], ["abcd"]) == pytest.approx(100 * 5 * recall / (4 + recall))
    assert fidelity.chrf([""], ["abc"]) == 0


@pytest.mark.parametrize(
    ("dropped", "unguided", "verdict"), [(22, 6, "no"), (7, 6, "yes"), (40, 40, "partly"), (58, 58, "no")]
)
def test_steering_is_blamed_for_lost_facts_only_where_unguided_answers_keep_them(dropped, unguided, verdict):
    prompts, references = ([form.format(f"Inn{n}") for n in range(60)] for form in ("the name: {}", "See the {}."))

    def answers(without):
        return ["See the place." if at < without else text.upper() for at, text in enumerate(references)]

    found = fidelity.compare(prompts, references, answers(dropped), answers(unguided))
    assert (found.verdict, found.facts, found.kept) == (verdict, 60, pytest.approx(1 - dropped / 60))
    assert bool(fidelity.answer(found).advice) == (verdict != "yes")
