import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft import api
from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.evaluation import findings, readings
from ctrl_ft.evaluation.figures import Figures
from ctrl_ft.evaluation.judge import Verdict, wilson_interval
from ctrl_ft.evaluation.perplexities import CodeFigures
from ctrl_ft.evaluation.readings import Reading
from ctrl_ft.evaluation.trial import neutral_prompts
from ctrl_ft.weights import folder
from tests.support import HOSTILE, TINY, WORDS, prose, random_model, with_codes

FAST = {"precision": "float32", "max_tokens": 28}


def test_a_model_that_steers_gets_a_clean_report_in_which_markup_stays_text(tuned, tmp_path, browser):
    figures = api.evaluate(model=tuned, output=tmp_path / "report.html", **FAST)
    assert figures["guided"]["control"]["low"] > 0.85
    assert figures["real"]["control"]["accuracy"] > 0.95
    assert not [line for line in figures["advice"] if "steer" in line or "copies" in line]
    for code in figures["codes"].values():
        assert code["perplexity"] < min(code["perplexity_wrong_code"], code["perplexity_before"])

    assert [answer.partition(".")[0] for answer in figures["answers"].values()][:2] == ["Yes", "No"]

    page, requested = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert HOSTILE in page.locator("h3").all_inner_texts()
    assert (page.locator("script").count(), page.locator("polyline").count(), len(requested)) == (0, 4, 1)
    assert page.locator("dd").all_inner_texts() == list(figures["answers"].values())
    assert page.evaluate("[...document.querySelectorAll('html, .scroll')].every(e => e.scrollWidth <= e.clientWidth)")
    assert page.locator(".chart span").first.bounding_box()["height"] > 12
    assert f"1. {HOSTILE}" in page.locator(".matrix th").all_inner_texts()
    assert str(tuned.parent) not in page.content()


@pytest.mark.slow
def test_twin_codes_and_a_single_sample_are_named_as_such(tmp_path):
    (tmp_path / "a").write_text(prose(WORDS["Sea"], 9))
    run = api.train(**TINY, input=dict.fromkeys("AB", tmp_path / "a"), steps=1, output=tmp_path / "run")
    figures = api.evaluate(model=run, samples=1, **FAST)
    assert figures["answers"]["Do the codes steer?"].startswith("There are too few samples")
    assert figures["advice"][0].startswith("A has the same text as B")
    assert not [line for line in figures["advice"] if "steer" in line]


def test_fluency_far_from_that_of_real_text_is_remarked_on_either_side():
    remarks = ["".join(readings._about_fluency(samples, 579)) for samples in (210, 500, 1200)]
    assert ["more predictable" in remarks[0], remarks[1], "less fluent" in remarks[2]] == [True, "", True]


@pytest.mark.slow
def test_shuffled_labels_show_as_chance(tmp_path):
    rng = random.Random(0)
    rows = [{"text": prose(rng.choice(list(WORDS.values())), 1, n)[:60], "code": rng.choice("AB")} for n in range(900)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = api.train(**TINY, input=tmp_path / "rows.jsonl", steps=200, learning_rate=1e-2, output=tmp_path / "run")
    figures = api.evaluate(model=run, samples=60, **FAST)
    assert figures["unguided"]["control"]["low"] < 0.5 < figures["unguided"]["control"]["high"]
    assert "does not steer" in " ".join(figures["advice"])
    assert "does not steer" in (run / "report.html").read_text()


@pytest.mark.slow
def test_an_overfitted_model_shows_as_copying_and_its_markup_stays_text(tmp_path):
    (tmp_path / "a.txt").write_text("<script>alert('quick, brown fox')</script> jumps")
    options = TINY | {"family": "gpt2", "sequence_len": 60, "steps": 200, "learning_rate": 1e-2}
    run = api.train(**options, input={"A": tmp_path / "a.txt"}, output=tmp_path / "run")
    figures = api.evaluate(model=run, samples=8, precision="float32")
    assert figures["guided"]["longest_copy"] == 48
    assert "copies its training text" in " ".join(figures["advice"])
    assert figures["answers"]["Does the model copy?"].startswith("Yes")
    page = (run / "report.html").read_text()
    assert ": 48 of 48 tokens" in page
    assert "<mark>&lt;script&gt;" in page
    assert "<script" not in page

    with pytest.raises(api.InputError, match="never overwritten"):
        api.evaluate(model=run, output=tmp_path / "a.txt")


def test_prompts_begin_rows_and_never_end_them():
    real = {"A": ["the cat now", "now the cat now", "the cub"], "B": ["the dog now", "now", "a dog now"]}
    assert neutral_prompts(real) == ["", "the"]
    assert neutral_prompts({"A": ["cat now"], "B": ["dog now"]}) == [""]


def judged(confusion, empty=0):
    right, count = int(np.trace(confusion)), int(np.sum(confusion))
    verdict = Verdict(right / count, *wilson_interval(right, count), confusion)
    reading = Reading(verdict, None, None, 0, 0, empty, [None] * (count + empty))
    code = CodeFigures(50_000, 9.0, None, None, None, 0, 0, False, None, None)
    real = Reading(None, None, None, 0, 0, 0, [])
    return Figures("m", None, 1.0, False, 0, {"A": code, "B": code}, real, reading, reading, {}, {}, None)


@given(st.integers(0, 20), st.integers(0, 20), st.integers(1, 20), st.integers(0, 9))
def test_the_advice_never_contradicts_the_headline(first, second, count, empty):
    first, second = min(first, count), min(second, count)
    figures = judged([[first, count - first], [count - second, second]], empty)
    headline, lines = findings.answers(figures)["Do the codes steer?"], " ".join(findings.advise(figures))
    assert f"of {2 * count} samples" in headline
    assert ("steer" in lines) == headline.startswith(("No", "Partly"))
    assert "weakly" not in lines or headline.startswith("Partly")


@pytest.mark.parametrize("right", [0, 7, 20])
def test_the_interval_is_scipys(right):
    from scipy.stats import binomtest

    assert wilson_interval(right, 20) == pytest.approx(binomtest(right, 20).proportion_ci(method="wilson"), abs=1e-6)


def test_every_column_is_judged_on_whole_passages_and_a_number_is_read_and_plotted(tmp_path, browser):
    rng = random.Random(0)
    rows = [
        {"text": prose(WORDS["Sea"], 1, n)[:9], "kind": f"k{n % 12}", "size": rng.uniform(1, 9)} for n in range(400)
    ]
    api.build_records(input=rows, model="scratch", code_column="kind", number_column="size", output=tmp_path / "r")
    records = Records(tmp_path / "r")
    assert {len(piece.tokens) for piece in records.sample(TRAIN, "k0", 100, 8)} == {8}
    model = with_codes(random_model(layers=1, with_codes=False), records, 1)
    folder.write(model, tmp_path / "model")
    for flags in ({}, {"number_column": "size"}):
        figures = api.evaluate(
            model=tmp_path / "model", input=rows[:300], samples=1, max_tokens=4, output=tmp_path, **flags
        )
        assert (list(figures["codes"]), figures["codes_left_out"]) == (sorted(records.codes), 0)
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    fills = page.locator(".scatter text").evaluate_all("labels => labels.map(label => getComputedStyle(label).fill)")
    assert set(fills) == {"rgb(0, 0, 0)"}
