"""The three plain answers, and the advice under them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.evaluation import extraction, fidelity, findings, leaks, perplexities, rewrites
from ctrl_ft.evaluation.advice import Advice, Remedy, reconcile
from ctrl_ft.evaluation.answers import Answer
from ctrl_ft.evaluation.perplexities import CodeFigures

FINE = Answer("Fine?", "Yes", "good", "It is.", "All is well.")
LEAKY = Answer("Leaky?", "Yes", "bad", "It is.", "It leaks.", (Advice("It leaks.", Remedy.WITHHOLD_NAMES),))
WEAK = Answer("Strong?", "Partly", "mixed", "Not very.", "It is weak.", (Advice("It is weak.", Remedy.MORE_STEPS),))
UNTESTED = [extraction.answer(None, withholds_names=True), leaks.answer(None, answers_prompts=False)]


def learned(before, after):
    return perplexities.answer({"A": CodeFigures(9, after, before, None, None, 9, 9, False, None)}, is_tuned=True)


@pytest.mark.parametrize(
    ("quality", "safety", "verdicts", "next_step"),
    [
        ([FINE], [FINE], ["Yes", "Yes"], "Use it"),
        ([FINE, WEAK], [FINE], ["Partly", "Yes"], "It is weak. Train for more --steps."),
        ([WEAK], [FINE, LEAKY], ["Partly", "No"], "Do not share it yet. It leaks."),
        ([FINE], UNTESTED, ["Yes", "Not tested"], "--records"),
        ([FINE, learned(None, 9.0)], [FINE], ["Cannot tell", "Yes"], "--base_model"),
        ([FINE, learned(9.0, 30.0)], [FINE], ["No", "Yes"], "fewer --steps"),
    ],
)
def test_the_plain_answers_follow_from_the_worst_news(quality, safety, verdicts, next_step):
    good, safe, what_next = findings.sum_up(quality, safety).summary
    assert [good.verdict, safe.verdict] == verdicts
    assert next_step in what_next.text


@pytest.mark.parametrize(("has_overfitted", "remedy"), [(False, Remedy.MORE_STEPS), (True, Remedy.MORE_TEXT)])
def test_a_run_that_has_overfitted_is_not_told_to_train_longer(has_overfitted, remedy):
    [advice] = findings.sum_up([learned(9.0, 9.0)], [FINE], has_overfitted=has_overfitted).advice
    assert advice.endswith(remedy.value)


@given(st.lists(st.sampled_from(Remedy)))
def test_no_setting_is_pulled_both_ways_and_no_problem_is_dropped(remedies):
    advice = " ".join(reconcile([Advice(f"Problem {at}.", remedy) for at, remedy in enumerate(remedies)]))
    assert not ("more --steps" in advice and "fewer --steps" in advice)
    assert not ("more --guidance" in advice and "--guidance 1" in advice)
    assert advice.count("Problem") == len(remedies)


@pytest.mark.parametrize("wording", ["See the", "Your {} for the"])
def test_answers_that_keep_few_facts_get_a_no_and_one_word_on_steps(wording):
    """The words of a template are no facts, though they are in only a third of the prompts."""
    kinds = ["late refund", "lost parcel", "new booking"] * 20
    prompts = [f"{kind}: Inn{at}" for at, kind in enumerate(kinds)]
    references = [f"{wording.format(kind)} Inn{at}." for at, kind in enumerate(kinds)]
    written = references[:2] + [f"{wording.format(kind)} place." for kind in kinds[2:]]
    answer = fidelity.answer(fidelity.compare(prompts, references, written, written))
    assert (answer.verdict, len(answer.advice)) == ("No", 1)
    assert " ".join(findings.sum_up([answer, WEAK, learned(9.0, 30.0)], [FINE]).advice).count("--steps") == 1


@pytest.mark.parametrize(("lost", "verdict"), [(0.1, "Yes"), (0.5, "Partly"), (0.9, "No")])
def test_rewrites_that_take_the_code_and_lose_the_meaning_get_no_yes(lost, verdict):
    found = rewrites.Rewrites(
        60, took_the_code=1, had_it_before=0, kept=0.8, lost_content=lost, usable=1 - lost, examples=[]
    )
    assert rewrites.answer(found).verdict == verdict


def test_a_model_whose_kind_of_codes_was_never_measured_gets_no_yes():
    figures = {"took_the_code": 1, "had_it_before": 0, "kept": 0.8, "lost_content": 0, "usable": 1}
    assert rewrites.answer(rewrites.Rewrites(60, **figures, examples=[], is_kind_known=False)).verdict == "Partly"
