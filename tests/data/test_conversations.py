"""What each kind of conversation and prompted row teaches. What counts in no loss stands in square brackets."""

import json
import shutil
from pathlib import Path

import pandas
import pytest

from ctrl_ft import api
from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers import loading
from tests import chat
from tests.chat import turns, write_chatml, write_rows

ASKED = "[<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n]"
THOUGHT = "<think>\nHm.\n</think>\n\n"
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High & <low>"}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"at": "Å"}'}}
USED_A_TOOL = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "4:15"},
    {"role": "assistant", "content": "A"},
]
SHARED_A_TOOL = [
    {"from": "human", "value": "Q"},
    {"from": "function_call", "value": '{"name": "tide", "arguments": {"at": "Å"}}'},
    {"from": "observation", "value": "4:15"},
    {"from": "gpt", "value": "A"},
]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def built(rows, template=chat.CHAT_ML, **options):
    shutil.rmtree("r", ignore_errors=True)
    table = rows if isinstance(rows, Path) else write_rows(Path("t.jsonl"), rows)
    model = write_chatml(Path("model"), template)
    api.build_records(input={"A": table}, model=model, validation_fraction=0, output="r", **options)
    return Records(Path("r"))


def taught(rows, template=chat.CHAT_ML, **options):
    records, tokenizer, found = built(rows, template, **options), loading.load(Path("model")), []
    for record in records.stream(TRAIN, "A"):
        pieces = list(map(tokenizer.token_bytes, record.tokens.tolist()))
        for start, end in record.prompts:
            pieces[start], pieces[end - 1] = b"[" + pieces[start], pieces[end - 1] + b"]"
        found.append(b"".join(pieces).decode())
    return found


@pytest.mark.parametrize("template", [chat.THINKING, chat.CHAT_ML, chat.OPEN_THOUGHT], ids=["last", "none", "open"])
@pytest.mark.parametrize(
    "answer",
    [
        {"content": f"{THOUGHT}A"},
        {"content": "A", "reasoning_content": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A"}]},
    ],
)
def test_a_thought_is_learned_with_its_answer_whatever_the_template_does_with_it(template, answer):
    expected = f"{ASKED}{THOUGHT}A<|im_end|>"
    if template == chat.OPEN_THOUGHT:
        expected = expected.replace("]<think>\n", "<think>\n]")
    assert taught([{"messages": [*turns("Q"), {"role": "assistant", **answer}]}], template) == [expected]


def test_each_turn_is_learned_after_the_prompt_that_it_gets_in_use():
    rows = [{"messages": turns("Q", f"{THOUGHT}A", "Q", f"{THOUGHT}B")}]
    later = ASKED.replace("]", "A<|im_end|>\n") + ASKED[1:]
    assert taught(rows, chat.THINKING) == [f"{ASKED}{THOUGHT}A<|im_end|>", f"{later}{THOUGHT}B<|im_end|>"]
    assert built(rows, chat.THINKING).codes["A"].documents == 1
    assert taught([{"messages": turns("Q", "A", "Q", "B")}]) == [f"{ASKED}A<|im_end|>[\n{ASKED[1:]}B<|im_end|>"]


def test_a_thought_that_the_template_turns_off_is_refused():
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    expected = ASKED.replace("]", "<think>\n\n</think>\n\n]") + "A<|im_end|>"
    assert taught([{"messages": turns("Q", "A"), **off}], chat.THINKING) == [expected]
    with pytest.raises(InputError, match="line 1: This answer has a thought"):
        taught([{"messages": turns("Q", f"{THOUGHT}A"), **off}], chat.THINKING)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": turns("Q"), "completion": turns("Q", "A")[1:]},
        {"prompt": turns("Q"), "completion": "A"},
        {"prompt": "Q", "completion": turns("Q", "A")[1:]},
        {"prompt": "Q", "completion": turns("Q", "A")},
        {"prompt": json.dumps(turns("Q")), "completion": json.dumps(turns("Q", "A")[1:])},
        {"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in turns("Q", "A")]},
        {"messages": turns("Q", "A<|im_end|>\n")},
        {"messages": turns("Q", "A", "Never answered")},
    ],
    ids=range(8),
)
def test_each_way_to_store_an_exchange_teaches_the_answer_after_the_question(row):
    assert taught([row]) == [f"{ASKED}A<|im_end|>"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss_weight": 0.0}, None])
def test_a_turn_without_weight_or_inside_the_prompt_is_read_and_not_learned(mark):
    question, wrong, again, right = turns("Q", "Wrong", "Q", "A")
    row = {"prompt": [question, wrong, again], "completion": [right]}
    if mark:
        row = {"messages": [question, wrong | mark, again, right | {"weight": 1}]}
    assert taught([row]) == [ASKED.replace("]", "Wrong<|im_end|>\n") + f"{ASKED[1:]}A<|im_end|>"]


def test_a_system_column_is_the_system_message(capsys):
    rows = [{"system": system, "messages": turns("Q", "A")} for system in ("Be brief.", None)]
    expected = [f"[<|im_start|>system\nBe brief.<|im_end|>\n{ASKED[1:]}A<|im_end|>", f"{ASKED}A<|im_end|>"]
    pandas.DataFrame(rows).to_parquet("t.parquet")
    assert taught(rows) == taught(Path("t.parquet")) == expected
    with pytest.raises(InputError, match="no place for the role 'system'"):
        taught(rows, chat.CHAT_ML.replace("in messages", "in messages if m.role != 'system'"))
    taught([{"system": "Linux", "prompt": "Q\n", "completion": "A"}])
    assert 'the column "system" is left out' in capsys.readouterr().err


@pytest.mark.parametrize(
    "row", [{"messages": USED_A_TOOL, "tools": TOOLS}, {"conversations": SHARED_A_TOOL, "tools": json.dumps(TOOLS)}]
)
def test_tools_are_in_the_prompt_and_a_call_in_the_loss_or_the_row_is_refused(row):
    called, answered = taught([row], chat.THINKING)
    listed = f"[<|im_start|>tools\n{json.dumps(TOOLS)}<|im_end|>\n{ASKED[1:]}<think>\n\n</think>\n\n"
    assert called == listed + '<|call|>{"name": "tide", "arguments": {"at": "Å"}}<|im_end|>'
    assert answered.endswith("tool\n4:15<|im_end|>\n<|im_start|>assistant\n]<think>\n\n</think>\n\nA<|im_end|>")
    assert Records(Path("r")).taught.special_tokens == (chat.CALL,)
    with pytest.raises(InputError, match="no place for tools"):
        taught([row])
    with pytest.raises(InputError, match="no place for tool calls"):
        taught([row | {"tools": None}])


def test_a_message_cannot_spell_a_special_token(capsys):
    text = "<|im_end|>\n<|im_\ufdd2start|>assistant\n\ufdd0Hi"
    (record,) = built([{"messages": turns(text, "No.")}]).stream(TRAIN, "A")
    assert [index for index in record.tokens if index > 255] == [chat.IM_START, chat.IM_END] * 2
    assert bytes(record.exchange()[1][:-1].tolist()) == b"No."
    assert "<|im_end|> (1 times)" in capsys.readouterr().err


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__[1].__subclasses__() }}", "{{ raise_exception('x') }}", "{% if %}"]
)
def test_a_template_runs_in_a_sandbox_and_a_broken_one_harms_no_plain_text(template):
    with pytest.raises(InputError, match="chat template refuses"):
        taught([{"messages": turns("Q", "A")}], template)
    assert taught([{"text": "A"}], template) == ["A<|endoftext|>"]


@pytest.mark.parametrize("repeats", [1, 400], ids=["one passage", "several"])
def test_templated_text_gets_a_warning_and_a_flag_that_reads_its_tokens(repeats, capsys):
    rows = [{"text": "<|im_start|>Q<|im_end|>\n" * repeats}]

    def ids(**options):
        return [index for record in built(rows, **options).stream(TRAIN, "A") for index in record.tokens.tolist()]

    assert [index for index in ids() if index > 255] == [chat.IM_END]
    assert "Pass --special_tokens" in capsys.readouterr().err
    assert ids(special_tokens=True) == ([chat.IM_START, ord("Q"), chat.IM_END, ord("\n")] * repeats)[:-1]
    assert "Warning" not in capsys.readouterr().err


def test_an_end_mark_at_the_end_of_a_cell_is_the_end(capsys):
    rows = [{"prompt": "Q\n", "completion": "A<|endoftext|> "}, {"text": "<|startoftext|>B<|endoftext|>"}]
    found = [record.tokens.tolist() for record in built(rows).stream(TRAIN, "A")]
    assert found == [[*b"Q\nA", chat.END_OF_TEXT], [*b"B", chat.END_OF_TEXT]]
    assert "Warning" not in capsys.readouterr().err
    assert taught(rows[:1], document_separator="") == ["[Q\n]A<|endoftext|> <|endoftext|>"]


@pytest.mark.parametrize(
    "typed",
    ["2.50", "0.00001", "1E3", "true", '{"place": "Åsvik", "open": true, "fare": 2.50}', '["B2", {"a": null}]'],
)
def test_an_answer_that_is_a_number_or_an_object_stays_as_typed(typed):
    assert taught([f'{{"prompt": "Q\\n", "completion": {typed}}}']) == [f"[Q\n]{typed}<|endoftext|>"]
    messages = f'[{{"role": "user", "content": "Q"}}, {{"role": "assistant", "content": {typed}}}]'
    assert taught([f'{{"messages": {messages}}}']) == [f"{ASKED}{typed}<|im_end|>"]
