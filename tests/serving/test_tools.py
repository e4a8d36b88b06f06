"""Tools and thoughts in a chat."""

import json
from pathlib import Path

import jsonschema
import openai
import pytest

from ctrl_ft.inference.constraints.tools import Tools
from ctrl_ft.serving import replies
from ctrl_ft.tokenizers import conversation, loading
from ctrl_ft.tokenizers.layout import Layout
from ctrl_ft.tokenizers.template import ChatTemplate
from tests import chat
from tests.serving.calling import CALLS, PUBLISHED, accepted, tokenizer_with, written
from tests.serving.servers import serving_here
from tests.support import random_model

TIDE = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "maxLength": 12, "description": "Where."},
        "unit": {"type": "string", "enum": ["m", "ft"], "description": "Of height."},
        "days": {"type": "integer", "minimum": 1, "maximum": 7, "description": "How many."},
    },
    "required": ["unit", "days"],
}
PARAMETERS = {"tide": TIDE, "tide_table": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tides.", "parameters": schema}}
    for name, schema in PARAMETERS.items()
]
ASKED = chat.turns("When is high tide?")


@pytest.mark.parametrize("manner", [*CALLS, *PUBLISHED], ids=lambda manner: Path(manner).name)
def test_calls_as_the_template_writes_them_are_allowed_and_read_and_wrong_ones_are_not(manner, tmp_path):
    tokenizer = tokenizer_with(CALLS[manner], tmp_path) if manner in CALLS else loading.load(manner)
    layout = Layout(tokenizer)
    if manner not in CALLS and not layout.calls:
        pytest.skip("its template has no place for calls")
    tools = Tools(layout.calls, PARAMETERS, is_required=True)

    right = [("tide", {"days": 2, "port": 'é "a", }\n', "unit": "ft"}), ("tide_table", {})]
    right = right if layout.calls.after_name.call else right[:1]
    assert accepted(tokenizer, tools, text := written(tokenizer, tools, *right))
    assert (tools.read(text), tools.fault(text)) == (right, None)
    assert tokenizer.decode(tokenizer.encode_markup(text, continues=True), "Hi") == text
    for wrong in ({"days": 2}, {"days": 9, "unit": "m"}, {"days": 2, "unit": "yd"}, {"days": 2, "unit": "m", "x": 1}):
        assert not accepted(tokenizer, tools, written(tokenizer, tools, ("tide", wrong)))
    assert not accepted(tokenizer, tools, written(tokenizer, tools, ("moon", {})))
    assert tools.fault(written(tokenizer, tools, ("tide", {"days": 2, "unit": "m", "port": "x" * 13})))


def test_a_streamed_reply_never_takes_back_what_it_has_sent(tmp_path):
    tools = Tools(Layout(tokenizer_with(CALLS["Python"], tmp_path)).calls, PARAMETERS)
    for prompt, opening in (("", "<think>\n"), ("assistant\n<think>\n", "")):
        text = opening + "Is 1 < 2?\n</think>\n\nI will <look>.\n<calls>tide_table()</calls>"
        whole = replies.parse(prompt, text, "stop", tools)
        assert whole == ("Is 1 < 2?", "I will <look>.", [("tide_table", {})])
        for length in range(len(text)):
            part = replies.parse(prompt, text[:length], None, tools)
            assert whole.thought.startswith(part.thought) and whole.content.startswith(part.content)


@pytest.fixture(scope="module")
def ask(calling_client):
    return lambda method="create", **body: getattr(calling_client.chat.completions, method)(
        **{"model": "random", "messages": ASKED, "tools": TOOLS, "seed": 0, "max_tokens": 200} | body
    )


def test_a_required_call_fits_its_schema_whole_and_streamed_and_its_result_goes_back(ask):
    named = {"tool_choice": {"type": "function", "function": {"name": "tide"}}}
    choices = ask(n=4, **named).choices
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "tide")
        jsonschema.validate(json.loads(call.function.arguments), TIDE)
    with ask("stream", **named) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert streamed.finish_reason == "tool_calls"
    assert streamed.message.tool_calls[0].function.arguments == choices[0].message.tool_calls[0].function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "At noon."}
    assert (
        ask(messages=[*ASKED, choice.message, result], max_tokens=3).usage.prompt_tokens
        > ask(max_tokens=3).usage.prompt_tokens + 40
    )
    assert ask(max_tokens=9, **named).choices[0].message.model_dump(include={"content", "tool_calls"}) == {
        "content": "",
        "tool_calls": None,
    }


def test_the_model_chooses_whether_to_call(ask):
    calling = ask(logit_bias={chat.CALL: 100}, parallel_tool_calls=False).choices[0]
    assert (calling.finish_reason, len(calling.message.tool_calls)) == ("tool_calls", 1)
    answering = ask(logit_bias={chat.CALL: -100}, max_tokens=5).choices[0]
    assert answering.message.content and not answering.message.tool_calls
    form = {"type": "json_schema", "json_schema": {"name": "sure", "schema": {"const": True}}}
    held = ask(response_format=form, logit_bias={chat.CALL: -100}, parallel_tool_calls=False).choices[0]
    assert held.message.content == "true"


def test_a_thought_is_not_in_the_content(ask):
    asked = {"tool_choice": "none", "max_tokens": 6, "logit_bias": {chat.IM_END: -100}}
    thinking, plain = (ask(reasoning_effort=effort, **asked).choices[0].message for effort in ("high", "none"))
    assert thinking.reasoning_content and not thinking.content
    assert plain.content and not hasattr(plain, "reasoning_content")
    end_of_thought = {"logit_bias": {chat.CALL + 2: 100}, "parallel_tool_calls": False, "reasoning_effort": "low"}
    assert (
        ask(tool_choice={"type": "function", "function": {"name": "tide_table"}}, **end_of_thought)
        .choices[0]
        .message.tool_calls
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "moon"}}}, "not among the tools"),
        ({"tools": [{"type": "function", "function": {"name": "a", "parameters": {"type": 3}}}]}, "tool a"),
        ({"extra_body": {"regex": "a"}}, "beside tools"),
    ],
)
def test_what_cannot_be_done_is_refused(ask, body, words):
    with pytest.raises(openai.BadRequestError, match=words):
        ask(**body)


def test_a_model_with_no_place_for_tools_answers_without_them_unless_one_is_required():
    with serving_here(random_model(layers=1, context=64)) as url:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0).chat.completions.create
        body = {"model": "random", "messages": ASKED, "seed": 0, "max_tokens": 8}
        assert create(**body, tools=TOOLS).choices == create(**body).choices
        with pytest.raises(openai.BadRequestError, match="no place for tools"):
            create(**body, tools=TOOLS, tool_choice="required")


def test_a_cut_off_call_in_the_history_and_the_greatest_effort_are_taken(ask):
    def prompt_tokens(arguments):
        call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": arguments}}
        history = [*ASKED, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "No."}]
        return ask(messages=history, max_tokens=1, reasoning_effort="max").usage.prompt_tokens

    assert prompt_tokens('{"port": "Cro') == prompt_tokens('{"port": "') + len("Cro")


@pytest.mark.parametrize("manner", [*CALLS, *PUBLISHED], ids=lambda manner: Path(manner).name)
def test_every_template_shows_arguments_that_are_no_object_and_every_system_message(manner, tmp_path):
    layout = Layout(tokenizer_with(CALLS[manner], tmp_path) if manner in CALLS else loading.load(manner))
    if not layout.calls:
        pytest.skip("its template has no place for calls")
    for arguments in ('{"port": "Cromer', '["Cromer"]', '"Cromer"'):
        messages = [
            {"role": "system", "content": "FIRST"},
            {"role": "developer", "content": "SECOND"},
            *ASKED,
            {"role": "assistant", "tool_calls": [{"id": "a1b2c3d4e", "name": "tide", "arguments": arguments}]},
            {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": "RESULT"},
            {"role": "developer", "content": "THIRD"},
        ]
        variables = {"tools": TOOLS} | layout.template.thinking_variables("max")
        prompt = layout.prompt(conversation.read(messages, variables=variables, keeps_broken_calls=True)).text
        assert [prompt.count(word) for word in ("FIRST", "SECOND", "THIRD", "Cromer", "RESULT")] == [1] * 5


def test_system_messages_are_merged_only_for_a_template_that_takes_one():
    messages = [{"role": "system", "content": "A"}, *chat.turns("B"), {"role": "system", "content": "C"}]
    each = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    refusing = each.replace("[", "{{ raise_exception('No') if m.role == 'system' and not loop.first }}[")
    dropping = "[{{ messages[0].content }}]" + each.replace("in messages", "in messages[1:] if m.role != 'system'")
    rendered = [ChatTemplate({}, source).render(messages, True) for source in (each, refusing, dropping)]
    assert rendered == ["[A][B][C]", "[A\n\nC][B]", "[A\n\nC][B]"]


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes():
    source = "{{ raise_exception('No') if reasoning_effort not in ('low', 'high') }}{{ messages[0].content }}"
    efforts = [ChatTemplate({}, source).thinking_variables(asked) for asked in ("max", "minimal", "high")]
    assert [variables["reasoning_effort"] for variables in efforts] == ["high", "low", "high"]
