"""Tools and thoughts in a chat. Each template here writes a call in the manner of one family."""

import json
import os
from pathlib import Path

import jsonschema
import openai
import pytest

from ctrl_ft.inference.constraints.constraint import Constraint
from ctrl_ft.inference.constraints.tools import Tools
from ctrl_ft.serving import replies
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import conversation, loading
from ctrl_ft.tokenizers.layout import Layout
from tests import chat
from tests.serving.servers import serving_here
from tests.support import random_model

_EACH = "{% for key, value in f.arguments.items() %}"
CALLS = {
    "JSON": "<|call|>{{ f | tojson }}",
    "XML": "<call>\n<function={{ f.name }}>\n"
    + _EACH
    + "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</call>",
    "own quotes": "<|call|>{{ f.name }}{{ '{' }}"
    + _EACH
    + "{{ key }}:{{ '<q>' + value + '<q>' if value is string else value | tojson }}"
    "{{ ',' if not loop.last }}{% endfor %}}",
    "Python": "{{ '<calls>' if loop.first else ', ' }}{{ f.name }}("
    + _EACH
    + "{{ key }}={{ value | pprint }}{{ ', ' if not loop.last }}{% endfor %}){{ '</calls>' if loop.last }}",
}
PUBLISHED = sorted(Path(os.environ["CTRL_FT_TOKENIZERS"]).iterdir()) if os.environ.get("CTRL_FT_TOKENIZERS") else []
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


def tokenizer_with(call, path, reply=chat.REPLY):
    template = (
        "{{ tools | map(attribute='function.name') | join(' ') if tools }}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}"
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + call + "{% endfor %}"
        "{{ '<|im_end|>\\n' }}{% endfor %}" + reply
    )
    return loading.load(chat.write_chatml(path, template, "<|im_end|>", merges=[("Ġ", "w"), ("Ġ", "s")]))


def accepted(tokenizer, tools, text):
    constraint = Constraint(tokenizer, config.Sampling(), "Hi", False, tools)
    for token in [*tokenizer.encode_markup(text, continues=True), tokenizer.ends[0]]:
        if not constraint.accept([token], lambda _: ""):
            return False
    return True


@pytest.mark.parametrize("manner", [*CALLS, *PUBLISHED], ids=lambda manner: Path(manner).name)
def test_calls_as_the_template_writes_them_are_allowed_and_read_and_wrong_ones_are_not(manner, tmp_path):
    tokenizer = tokenizer_with(CALLS[manner], tmp_path) if manner in CALLS else loading.load(manner)
    layout = Layout(tokenizer)
    if manner not in CALLS and not layout.calls:
        pytest.skip("its template has no place for calls")
    tools = Tools(layout.calls, PARAMETERS, is_required=True)

    def written(*calls):
        listed = [{"id": "a1b2c3d4e", "name": name, "arguments": arguments} for name, arguments in calls]
        said = conversation.read([*ASKED, {"role": "assistant", "tool_calls": listed}], variables={"tools": TOOLS})
        text = layout.template.exchange(said, 1)[1].rpartition("</think>")[2]
        for end in tokenizer.ends:
            text = text.partition(tokenizer.pieces[end])[0]
        return text.strip()

    right = [("tide", {"days": 2, "port": 'é "a", }\n', "unit": "ft"}), ("tide_table", {})]
    right = right if layout.calls.after_name.call else right[:1]
    assert accepted(tokenizer, tools, text := written(*right))
    assert (tools.read(text), tools.fault(text)) == (right, None)
    assert tokenizer.decode(tokenizer.encode_markup(text, continues=True), "Hi") == text
    for wrong in ({"days": 2}, {"days": 9, "unit": "m"}, {"days": 2, "unit": "yd"}, {"days": 2, "unit": "m", "x": 1}):
        assert not accepted(tokenizer, tools, written(("tide", wrong)))
    assert not accepted(tokenizer, tools, written(("moon", {})))
    assert tools.fault(written(("tide", {"days": 2, "unit": "m", "port": "x" * 13})))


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
def ask(tmp_path_factory):
    """Its template opens a thought only when it is asked to."""
    reply = chat.REPLY + "{{ '<think>\\n' if add_generation_prompt and enable_thinking }}"
    tokenizer = tokenizer_with(CALLS["JSON"], tmp_path_factory.mktemp("tokenizer"), reply)
    with serving_here(random_model(tokenizer=tokenizer, layers=1, context=400)) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        yield lambda method="create", **body: getattr(client.chat.completions, method)(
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
