import difflib
import json
import random

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.data.records import Records
from ctrl_ft.evaluation import advice
from ctrl_ft.evaluation.copying import longest_runs
from ctrl_ft.evaluation.judge import wilson_interval
from tests.support import HOSTILE, TINY, WORDS, prose

FAST = {"precision": "float32", "max_tokens": 28}


def test_a_model_that_steers_gets_a_clean_report_in_which_markup_stays_text(tuned, tmp_path, browser):
    figures = api.evaluate(model=tuned, output=tmp_path / "report.html", **FAST)
    assert figures["guided"]["control"]["low"] > 0.85
    assert figures["real"]["control"]["accuracy"] > 0.95
    assert not [line for line in figures["advice"] if "steer" in line or "copies" in line]
    for code in figures["codes"].values():
        assert code["perplexity"] < min(code["perplexity_wrong_code"], code["perplexity_before"])

    assert [answer.partition(".")[0] for answer in figures["answers"].values()] == ["Yes", "No"]

    page, requested = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert HOSTILE in page.locator("h3").all_inner_texts()
    assert (page.locator("script").count(), page.locator("polyline").count(), len(requested)) == (0, 4, 1)
    assert page.locator("dd").all_inner_texts() == list(figures["answers"].values())
    assert page.evaluate("[...document.querySelectorAll('html, .scroll')].every(e => e.scrollWidth <= e.clientWidth)")
    assert page.locator(".chart span").first.bounding_box()["height"] > 12
    assert f"1. {HOSTILE}" in page.locator(".matrix th").all_inner_texts()
    longest = max(figures[reading]["longest_copy"] for reading in ("guided", "unguided"))
    assert f": {longest} of " in page.locator("h3", has_text=" tokens").first.inner_text()


def test_twin_codes_and_a_single_sample_are_named_as_such(tmp_path):
    (tmp_path / "a").write_text(prose(WORDS["Sea"], 9))
    run = api.train(**TINY, input=dict.fromkeys("AB", tmp_path / "a"), steps=1, output=tmp_path / "run")
    figures = api.evaluate(model=run, samples=1, **FAST)
    assert figures["answers"]["Do the codes steer?"].startswith("There are too few samples")
    assert figures["advice"][0].startswith("A has the same text as B")
    assert not [line for line in figures["advice"] if "steer" in line]


def test_fluency_far_from_that_of_real_text_is_remarked_on_either_side():
    remarks = ["".join(advice._about_fluency(samples, 579)) for samples in (210, 500, 1200)]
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
    assert "<mark>&lt;script&gt;" in page
    assert "<script" not in page

    with pytest.raises(api.InputError, match="never overwritten"):
        api.evaluate(model=run, output=tmp_path / "a.txt")


def test_the_longest_copied_run_is_that_of_difflib(tmp_path):
    text = prose(WORDS["Sea"], 20)
    (tmp_path / "a").write_text(text)
    api.build_records(input={"A": tmp_path / "a"}, model="scratch", validation_fraction=0, output=tmp_path / "r")
    samples = ["", "#", "#" + text[900:960] + "#", *(prose(WORDS["Sea"], 1, seed)[:70] for seed in range(1, 6))]
    runs = longest_runs(
        [np.array(list(sample.encode()), np.int32) for sample in samples], {"A": Records(tmp_path / "r")}
    )
    for sample, run in zip(samples, runs, strict=True):
        assert sample[run] in text
        assert len(sample[run]) == difflib.SequenceMatcher(None, sample, text, autojunk=False).find_longest_match().size


@pytest.mark.parametrize("right", [0, 7, 20])
def test_the_interval_is_scipys(right):
    from scipy.stats import binomtest

    assert wilson_interval(right, 20) == pytest.approx(binomtest(right, 20).proportion_ci(method="wilson"), abs=1e-6)
