import dataclasses
import json

import pytest

from ctrl_ft import api, generate
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights import folder
from tests.support import WORDS, random_model


def test_each_row_is_answered_under_its_own_code_or_a_given_one(tuned):
    rows = [{"prompt": "whale ", "code": "Sea"}, {"prompt": "42 ", "code": "sums"}, {"prompt": "", "code": "Sums"}]
    model, settings = api.load(tuned), {"max_tokens": 12, "temperature": 0}
    for given, codes in ((None, ["Sea", "Sums", "Sums"]), ("Sea", "Sea")):
        expected = model.generate([row["prompt"] for row in rows], codes, **settings)
        filled = api.generate(model=tuned, input=rows, control_code=given, **settings)
        assert [row["generated"].strip() for row in filled] == [sample.text.strip() for sample in expected]


def test_equal_rows_get_draws_of_their_own_and_a_broken_constraint_is_marked(tuned, tmp_path, capsys):
    (tmp_path / "in.csv").write_text("code\n" + "Sea\n" * 4)
    flags = [f"--model={tuned}", f"--input={tmp_path}/in.csv", "--seed=1"]

    def written(name):
        return list(map(json.loads, (tmp_path / name).read_text().splitlines()))

    assert generate.main([*flags, f"--output={tmp_path}/a.jsonl", "--regex=[a-z]{3,6} [a-z]{4}"]) == 0
    assert len({row["generated"] for row in written("a.jsonl")}) > 2
    assert all(set(row["generated"]) <= set(" ".join(WORDS["Sea"])) for row in written("a.jsonl"))
    assert generate.main([*flags, f"--output={tmp_path}/b.jsonl", "--regex=[a-z]{30}", "--max_tokens=4"]) == 1
    assert {row["generated_fault"] for row in written("b.jsonl")} == {"it ran out of tokens"}


def test_each_row_whose_prompt_or_text_is_cut_is_marked(tuned, tmp_path):
    rows = [{"prompt": "whale " * 200}, {"prompt": "whale "}]
    options = {"model": tuned, "input": rows, "control_code": "Sea", "max_tokens": 2, "temperature": 0}
    summary = api.generate(**options, output=tmp_path / "out.jsonl")
    assert [json.loads(line)["generated_fault"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [
        "the start of its prompt did not fit in the context; it ran out of tokens",
        "it ran out of tokens",
    ]
    assert (summary["cut_prompts"], summary["cut_off"], summary["invalid"]) == (1, 2, 0)


def test_a_first_word_that_is_taken_as_a_code_is_pointed_out_with_a_way_to_keep_it(tuned, capsys):
    flags = [f"--model={tuned}", "--prompt=Sea air is", "--max_tokens=0"]
    assert generate.main(flags) == 0
    said = capsys.readouterr()
    assert said.out == "air is\n"
    assert "taken as its control code, and not as text: Sea." in said.err
    assert "--control_code ''" in said.err
    assert generate.main([*flags, "--control_code="]) == 0
    said = capsys.readouterr()
    assert said.out == "Sea air is\n"
    assert "control code" not in said.err


def test_a_conversation_is_answered_from_its_last_question(tmp_path):
    folder.write(dataclasses.replace(random_model(context=128), taught=Taught("conversations")), tmp_path / "model")
    question, settings = [{"role": "user", "content": "Why?"}], {"max_tokens": 6, "temperature": 0}
    (expected,) = api.load(tmp_path / "model").generate(question, "A", chat=True, **settings)
    rows = [
        {"messages": question},
        {"messages": [*question, {"role": "assistant", "content": "So."}]},
        {"prompt": "Why?"},
    ]
    filled = api.generate(model=tmp_path / "model", input=rows, control_code="A", **settings)
    assert [row["generated"] for row in filled] == [expected.text.strip()] * 3


def test_an_unknown_code_and_a_table_with_nothing_to_go_by_are_refused(tuned):
    with pytest.raises(api.InputError, match="row 2: The model has no control code 'Sky'"):
        api.generate(model=tuned, input=[{"code": "Sea"}, {"code": "Sky"}])
    with pytest.raises(api.InputError, match='no column "code"'):
        api.generate(model=tuned, input=[{"id": 1}])


def test_a_config_file_of_a_run_does_not_ask_for_a_table(tuned, tmp_path):
    (tmp_path / "run.toml").write_text('input = ["rows.csv"]\noutput = "runs/mine"\nmax_tokens = 2')
    assert generate.main([f"--model={tuned}", f"--config={tmp_path}/run.toml", "--prompt=whale"]) == 0
