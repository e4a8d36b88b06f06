"""/v1/responses through OpenAI's own client, against chat completions and against the client's own types."""

import json

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from ctrl_ft.inference.scheduler import Scheduler
from tests import chat

TIDE = {"name": "tide", "parameters": {"properties": {"days": {"enum": [1, 2, 3]}}, "required": ["days"]}}
TOOLS = [{"type": "function", **TIDE}]
CHAT_TOOLS = [{"type": "function", "function": TIDE}]
SAMPLING = {"seed": 0, "logit_bias": {chat.IM_END: -100, chat.CALL: -100}}
CALLING = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "tide"}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def respond(calling_client):
    """It holds each response to the client's types, which the client itself does not."""

    def respond(**body):
        body = {"model": "random", "input": "When?", "extra_body": SAMPLING} | body
        return Response.model_validate(calling_client.responses.create(**body).to_dict())

    return respond


@pytest.fixture
def complete(calling_client):
    return lambda **body: calling_client.chat.completions.create(model="random", **SAMPLING, **body)


def test_a_text_is_that_of_the_same_chat_and_says_when_it_is_cut(respond, complete):
    response = respond(instructions="Be brief.", max_output_tokens=12, store=True)
    same = complete(messages=[{"role": "system", "content": "Be brief."}, *chat.turns("When?")], max_tokens=12)
    assert response.output_text == same.choices[0].message.content != ""
    assert (response.usage.input_tokens, response.usage.output_tokens) == (same.usage.prompt_tokens, 12)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_calls_and_their_outputs_go_back_as_the_same_chat(respond, complete):
    called = respond(**CALLING, extra_body={"seed": 0})
    (call,) = called.output
    assert (called.status, call.type, call.name) == ("completed", "function_call", "tide")
    assert json.loads(call.arguments) in [{"days": days} for days in (1, 2, 3)]

    said = {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]}
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "At noon."}
    items = [*chat.turns("When?"), said, call, call, output, output]
    response = respond(input=items, tools=TOOLS, max_output_tokens=8)
    chat_call = {"id": call.call_id, "type": "function", "function": {"name": "tide", "arguments": call.arguments}}
    result = {"role": "tool", "tool_call_id": call.call_id, "content": "At noon."}
    messages = [*chat.turns("When?"), {"role": "assistant", "content": "Wait.", "tool_calls": [chat_call] * 2}]
    same = complete(messages=[*messages, result, result], tools=CHAT_TOOLS, max_tokens=8)
    assert response.usage.input_tokens == same.usage.prompt_tokens
    assert response.output_text == same.choices[0].message.content


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True, warnings=False) for item in response.output]


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        ({"max_output_tokens": 20, "extra_body": SAMPLING}, ["message"]),
        ({"max_output_tokens": 20, "extra_body": SAMPLING, "reasoning": {"effort": "max"}}, ["reasoning"]),
        (CALLING | {"extra_body": {"seed": 0}}, ["function_call"]),
    ],
)
def test_a_stream_adds_up_to_the_whole_response(calling_client, respond, body, kinds):
    events = list(calling_client.responses.create(model="random", input="When?", stream=True, **body))
    events = [EVENT.validate_python(event.to_dict()) for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    whole = respond(**body)
    assert [item.type for item in whole.output] == kinds
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    assert without_ids(events[-1].response) == without_ids(whole)
    (item,) = whole.output
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == (item.arguments if item.type == "function_call" else item.content[0].text)


def test_the_clients_helper_parses_a_streamed_answer_that_has_a_schema(calling_client):
    class Verdict(pydantic.BaseModel):
        is_high: bool

    with calling_client.responses.stream(model="random", input="High?", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


def test_a_failure_ends_the_stream_with_a_failed_response(calling_client, monkeypatch):
    monkeypatch.setattr(Scheduler, "step", lambda *_: 1 / 0)
    events = []
    body = {"input": "When?", "stream": True}
    url = f"{calling_client.base_url}responses"
    with pytest.raises(httpx.RemoteProtocolError), httpx.stream("POST", url, json=body) as stream:
        for line in stream.iter_lines():
            if line.startswith("data: "):
                events.append(EVENT.validate_json(line.removeprefix("data: ")))
    assert (events[-1].type, events[-1].response.error.code) == ("response.failed", "server_error")


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no state.*whole conversation in input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "keeps no state"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "not text"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input", "no call_id"),
        ({"input": []}, "input", "no message"),
        ({"input": "a" * 500}, "input", "Shorten it"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search.*only functions"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "at most"),
    ],
)
def test_what_cannot_be_done_is_refused_by_its_own_field(respond, body, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        respond(**body)
    assert refusal.value.param == param
