"""A tiny model learns to rewrite from rows alone. Each has a dish, a verdict and a size."""

import json
import shutil

import httpx
import numpy as np
import pytest

from ctrl_ft import api, rewrite
from ctrl_ft.storage.journal import Journal
from ctrl_ft.tokenizers.template import ChatTemplate
from ctrl_ft.weights.opening import open_model
from tests.rewriting.dishes import ROWS, SIZES_OF_A_MODEL
from tests.serving.servers import serving_here
from tests.support import TINY, contents

pytestmark = pytest.mark.slow
OPTIONS = TINY | SIZES_OF_A_MODEL | {"input": ROWS, "code_column": ["mood", "size"]}
OPTIONS |= {"sequence_len": 64, "steps": 100, "learning_rate": 3e-3, "validation_input": ROWS[::7]}


@pytest.fixture(scope="module")
def run(tmp_path_factory, teacher):
    """Rewriting is added once the run has finished."""
    output = api.train(**OPTIONS, output=tmp_path_factory.mktemp("rewriting") / "run")
    with pytest.raises(api.InputError, match="has not learned to rewrite"):
        api.load(output).rewrite("jam good XL.", "sad")
    return api.train(
        **OPTIONS | {"distill_steps": 2, "labeller": True}, output=output, teacher=teacher, rewrite_steps=300
    )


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
    assert (found["took_the_code"], found["had_it_before"], found["kept"]) == pytest.approx((1, 0, 2 / 3), abs=0.11)
    assert "<ins>" in (tmp_path / "report.html").read_text()
    assert figures["answers"]["Does it rewrite?"].startswith("Yes")


def test_a_table_with_pairs_needs_no_teacher_and_no_prompt_template(tmp_path, capsys):
    rows = [{"source": row["text"], "target": row["text"].replace("vile", "good")} for row in ROWS]
    options = (
        TINY | SIZES_OF_A_MODEL | {"sequence_len": 64, "steps": 20, "learning_rate": 5e-3, "validation_fraction": 0}
    )
    run = api.train(
        **options, input=rows, prompt_column="source", text_column="target", rewrite_steps=200, output=tmp_path / "run"
    )
    assert "run straight into" not in capsys.readouterr().err
    api.build_records(input=rows, prompt_column="source", text_column="target", model=run, output=tmp_path / "records")
    assert "run straight into" in capsys.readouterr().err
    rewritten = api.rewrite(model=run, input=[{"source": "tea vile NS."}], precision="float32")
    assert rewritten == [{"source": "tea vile NS.", "rewritten": "tea good NS.", "rewritten_fault": None}]


def test_a_teacher_must_be_a_chat_model_and_cannot_be_changed_afterwards(run, tuned, tmp_path):
    with pytest.raises(api.InputError, match=r"is no chat model\. Rewriting needs a chat model as its teacher"):
        api.train(**OPTIONS, teacher=tuned, output=tmp_path / "run")
    with pytest.raises(api.InputError, match="has learned to rewrite from"):
        api.train(**OPTIONS, teacher=tuned, output=run)


def test_with_lora_a_run_that_is_cut_off_ends_with_the_same_adapter(run, teacher, tmp_path, monkeypatch):
    options = OPTIONS | {"model": run, "method": "lora", "lora_rank": 2, "steps": 0, "learning_rate": 2e-3}
    options |= {"teacher": teacher, "rewrite_steps": 16, "checkpoint_every": 2, "keep_checkpoints": 9}
    whole = api.train(**options, output=tmp_path / "whole")
    assert api.load(whole, precision="float32").rewrite("tea vile NS.", "glad")[0].text == "tea good NS."

    def append_once(journal, entry, append=Journal.append):
        append(journal, entry)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "append", append_once)
        api.train(**options, output=tmp_path / "cut")
    cut = api.train(**options, output=tmp_path / "cut")
    for path in (cut / "model", *cut.glob("rewriting/*/pairs/checkpoints/step-*4")):
        shutil.rmtree(path)
    api.train(**options, output=cut)
    adapters = [api.export(model=each, format="adapter", output=f"{each}-adapter") for each in (whole, cut)]
    first, second = (
        {name: data for name, data in contents(each).items() if "weights" in name.name} for each in adapters
    )
    assert first == second != {}
