"""A tiny model learns to rewrite from rows alone. Each has a dish, a verdict and a size."""

import itertools
import json
import shutil

import httpx
import numpy as np
import pytest

from ctrl_ft import api, rewrite
from ctrl_ft.storage.journal import Journal
from ctrl_ft.tokenizers.template import ChatTemplate
from ctrl_ft.weights.opening import open_model
from tests.serving.servers import serving_here
from tests.support import TINY, contents

pytestmark = pytest.mark.slow
DISHES, MOODS, SIZES = "jam pie cod ale tea rum".split(), {"glad": "good", "sad": "vile"}, {"big": "XL", "small": "NS"}
ROWS = [
    {"text": f"{dish} {word} {size}.", "mood": mood, "size": name}
    for dish, (mood, word), (name, size) in itertools.product(DISHES, MOODS.items(), SIZES.items())
]
OPTIONS = TINY | {
    "input": ROWS,
    "code_column": ["mood", "size"],
    "layers": 2,
    "width": 64,
    "heads": 4,
    "family": "llama",
}
OPTIONS |= {"sequence_len": 64, "steps": 100, "learning_rate": 3e-3, "validation_input": ROWS[::7]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Rewriting is added once the run has finished."""
    output = api.train(**OPTIONS, output=tmp_path_factory.mktemp("rewriting") / "run")
    with pytest.raises(api.InputError, match="has not learned to rewrite"):
        api.load(output).rewrite("jam good XL.", "sad")
    return api.train(**OPTIONS | {"distill_steps": 2, "labeller": True}, output=output, rewrite=True, rewrite_steps=300)


@pytest.fixture(scope="module")
def model(run):
    return api.load(run, precision="float32")


def test_the_named_attribute_changes_and_the_rest_stays(model):
    texts = [row["text"] for row in ROWS]
    for code, change in {"sad": ("good", "vile"), "big": ("NS", "XL")}.items():
        samples = model.rewrite(texts, code)
        right = [
            sample.text == text.replace(*change) and sample.is_valid
            for sample, text in zip(samples, texts, strict=True)
        ]
        assert np.mean(right) > 0.9


def test_a_long_text_keeps_its_paragraphs_and_a_lost_number_is_marked(model):
    long, lost = model.rewrite([" jam vile XL.  pie vile NS.\n\n---\ncod good XL.\n", "ale vile 86400 XL."], "glad")
    assert (long.text, long.is_valid) == (" jam good XL.  pie good NS.\n\n---\ncod good XL.\n", True)
    assert (lost.is_valid, lost.fault, lost.finish_reason) == (False, "it drops 86400", "content_filter")


def test_a_copy_of_the_model_folder_generates_and_rewrites_as_the_run_does(run, model, tmp_path):
    copy = api.load(shutil.copytree(run / "model", tmp_path / "copy"), precision="float32")
    texts = [*(row["text"] for row in ROWS[::3]), "ale vile 86400 XL.", "gin fine XS."]
    assert copy.rewrite(texts, "glad", seed=0) == model.rewrite(texts, "glad", seed=0)
    assert copy.generate("", "sad", samples=4, seed=0) == model.generate("", "sad", samples=4, seed=0)


def test_it_still_writes_from_nothing(model):
    texts = [sample.text for sample in model.generate("", "sad+big", samples=20, seed=0)]
    assert np.mean([text in [row["text"] for row in ROWS] and "vile XL" in text for text in texts]) > 0.8


def test_the_command_takes_a_text_or_a_table(run, tmp_path, capsys):
    flags = [f"--model={run}", "--control_code=glad", "--precision=float32"]
    assert (rewrite.main([*flags, "--text=tea vile NS."]), capsys.readouterr().out) == (0, "tea good NS.\n")
    assert rewrite.main([*flags, "--text=ale vile 86400 XL."]) == 1
    (tmp_path / "in.csv").write_text("id,text\n1,tea vile NS.\n2,\n3,ale vile 86400 XL.\n")
    assert rewrite.main([*flags, f"--input={tmp_path}/in.csv", f"--output={tmp_path}/out.jsonl"]) == 0
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [(row["rewritten"], row["rewritten_fault"]) for row in rows[:2]] == [("tea good NS.", None), (None, None)]
    assert rows[2]["rewritten_fault"] == "it drops 86400"


def test_the_server_the_playground_and_an_exports_template_rewrite(run, browser, tmp_path):
    source, asked = open_model(str(run)), [{"role": "user", "content": "rum vile XL."}]
    with serving_here(source) as url:
        chat = httpx.post(
            f"{url}/v1/chat/completions", json={"messages": asked, "control_code": "glad"}, timeout=60
        ).json()
        assert chat["choices"][0]["message"]["content"] == "rum good XL."
        (page := browser.new_page()).goto(url)
        page.fill("#original", "rum vile XL.")
        page.click("#rewrite button")
        assert (page.inner_text("#edits del"), page.inner_text("#edits ins")) == (" vile", " good")
        page.close()
    exported = api.export(model=run, format="huggingface", output=tmp_path / "hf")
    template = ChatTemplate(json.loads((exported / "tokenizer_config.json").read_text()))
    plain = "".join(f"<|code:{index}|>" for index in source.codes.own_ids("glad"))
    assert source.codes.distilled
    assert template.render(asked, True, {"control_code": "glad"}) == f"<|endoftext|>{plain}rum vile XL.\n=>\n"


def test_the_report_has_the_share_that_took_the_code_and_what_was_kept(run, tmp_path):
    figures = api.evaluate(model=run, samples=4, max_tokens=16, precision="float32", output=tmp_path / "report.html")
    found = figures["rewriting"]
    assert (found["took_the_code"], found["had_it_before"], found["kept"]) == pytest.approx((1, 0, 0.75), abs=0.11)
    assert "<ins>" in (tmp_path / "report.html").read_text()
    assert "meaning was not checked" in figures["answers"]["Does it rewrite?"]


def test_with_lora_a_run_that_is_cut_off_ends_with_the_same_adapter(run, tmp_path, monkeypatch):
    options = OPTIONS | {"model": run, "method": "lora", "lora_rank": 2, "steps": 0, "learning_rate": 2e-3}
    options |= {"rewrite_steps": 8, "checkpoint_every": 4, "keep_checkpoints": 9}
    whole = api.train(**options, output=tmp_path / "whole")
    assert api.load(whole, precision="float32").rewrite("tea vile NS.", "glad")[0].text == "tea good NS."

    def append_once(journal, entry, append=Journal.append):
        append(journal, entry)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "append", append_once)
        api.train(**options, output=tmp_path / "cut")
    cut = api.train(**options, output=tmp_path / "cut")
    for path in (cut / "model", *cut.glob("rewriting/*/pairs/checkpoints/step-*8")):
        shutil.rmtree(path)
    api.train(**options, output=cut)
    adapters = [api.export(model=each, format="adapter", output=f"{each}-adapter") for each in (whole, cut)]
    first, second = (
        {name: data for name, data in contents(each).items() if "weights" in name.name} for each in adapters
    )
    assert first == second != {}
