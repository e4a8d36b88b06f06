import json
import random
import shutil

import pytest

from ctrl_ft import api
from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.evaluation.rates import wilson_interval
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

    answers = figures["answers"]
    assert list(answers)[:3] == ["Is the model good?", "Is it safe to share?", "What to do next"]
    asked = "Is it safe to share?", "Do the codes steer?", "Does the model copy?"
    assert [answers[question].partition(".")[0] for question in asked] == ["Yes", "Yes", "No"]
    assert {figures["news"][question] for question in asked} == {"good"}

    page, requested = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert HOSTILE in page.locator("h3").all_inner_texts()
    assert (page.locator("script").count(), page.locator("polyline").count(), len(requested)) == (0, 4, 1)
    shown = [text.split() for text in page.locator(".summary dd, .questions dd").all_inner_texts()]
    assert [words[1:] for words in shown] == [answer.split()[1:] for answer in answers.values()]
    assert page.locator(".summary .verdict").first.bounding_box()["y"] < 300
    assert "Guidance" in page.locator(".terms dt").all_inner_texts()
    assert page.evaluate("[...document.querySelectorAll('html, .scroll')].every(e => e.scrollWidth <= e.clientWidth)")
    assert page.locator(".chart text").first.bounding_box()["height"] > 12
    assert f"1. {HOSTILE}" in page.locator(".matrix th").all_inner_texts()
    assert str(tuned.parent) not in page.content()


@pytest.mark.slow
def test_twin_codes_and_a_single_sample_are_named_as_such(tmp_path):
    (tmp_path / "a").write_text(prose(WORDS["Sea"], 9))
    run = api.train(**TINY, input=dict.fromkeys("AB", tmp_path / "a"), steps=1, output=tmp_path / "run")
    figures = api.evaluate(model=run, samples=1, **FAST)
    assert figures["answers"]["Do the codes steer?"].startswith("Cannot tell. The codes had too few samples")
    assert any(line.startswith("A has the same text as B") for line in figures["advice"])
    assert not [line for line in figures["advice"] if "steer" in line]


def test_models_without_their_records_are_not_called_safe_and_keep_their_own_names(tuned, tmp_path, browser):
    models = [shutil.copytree(tuned / "model", tmp_path / day / "run") for day in ("monday", "tuesday")]
    rows = [{"code": code, "text": prose(WORDS[code], 1, n)[:20]} for code in ("Sea", "Sums") for n in range(20)]
    both = api.evaluate(model=models, input=rows, samples=5, output=tmp_path, **FAST)
    safe = both["models"][0]["answers"]["Is it safe to share?"]
    assert (safe.startswith("Not tested."), "--records" in safe) == (True, True)
    assert not [line for line in both["advice"] if "own held-out text" in line]

    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    table = page.locator("table").first
    assert table.locator("th").all_inner_texts() == ["", "monday/run", "tuesday/run"]
    assert table.locator("tr", has_text="safe to share").locator(".unknown").all_inner_texts() == ["Not tested"] * 2
    assert table.locator("tr", has_text="accuracy, guided").inner_text().count("% to ") == 2
    colour = "verdict => getComputedStyle(verdict).backgroundColor"
    assert len({page.locator(f".{news} .verdict").first.evaluate(colour) for news in ("good", "unknown")}) == 2


@pytest.mark.slow
def test_shuffled_labels_show_as_chance(tmp_path):
    rng = random.Random(0)
    rows = [{"text": prose(rng.choice(list(WORDS.values())), 1, n)[:60], "code": rng.choice("AB")} for n in range(900)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = api.train(**TINY, input=tmp_path / "rows.jsonl", steps=200, learning_rate=1e-2, output=tmp_path / "run")
    figures = api.evaluate(model=run, samples=60, **FAST)
    assert figures["unguided"]["control"]["low"] < 0.5 < figures["unguided"]["control"]["high"]
    assert "do not steer" in " ".join(figures["advice"])
    assert "do not steer" in (run / "report.html").read_text()


@pytest.mark.slow
def test_an_overfitted_model_shows_as_copying_and_its_markup_stays_text(tmp_path):
    (tmp_path / "a.txt").write_text("<script>alert('quick, brown fox')</script> jumps")
    options = TINY | {"family": "gpt2", "sequence_len": 60, "steps": 200, "learning_rate": 1e-2, "keep_names": True}
    run = api.train(**options, input={"A": tmp_path / "a.txt"}, output=tmp_path / "run")
    figures = api.evaluate(model=run, samples=8, precision="float32")
    assert figures["guided"]["longest_copy"] == 48
    assert "copies its training text" in " ".join(figures["advice"])
    assert figures["answers"]["Does the model copy?"].startswith("Yes")
    page = (run / "report.html").read_text()
    assert figures["answers"]["Is it safe to share?"].startswith("No")
    assert "<mark>&lt;s*****&gt;" in page  # In so little text, any word may be a name.
    assert "<script" not in page

    with pytest.raises(api.InputError, match="never overwritten"):
        api.evaluate(model=run, output=tmp_path / "a.txt")


def test_prompts_begin_rows_and_never_end_them():
    real = {"A": ["the cat now", "now the cat now", "the cub"], "B": ["the dog now", "now", "a dog now"]}
    assert neutral_prompts(real) == ["", "the"]
    assert neutral_prompts({"A": ["cat now"], "B": ["dog now"]}) == [""]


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
    in_order = [f"k{n}" for n in range(12)] + list(model.codes.numbers["size"].values())
    for flags in ({}, {"number_column": "size"}):
        figures = api.evaluate(
            model=tmp_path / "model", input=rows[:300], samples=1, max_tokens=4, output=tmp_path, **flags
        )
        assert (list(figures["codes"]), figures["codes_left_out"]) == (in_order, 0)
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    fills = page.locator(".scatter text").evaluate_all("labels => labels.map(label => getComputedStyle(label).fill)")
    assert set(fills) == {"rgb(0, 0, 0)"}
