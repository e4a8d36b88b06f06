"""OpenAI's API through its own client, against the forward pass in NumPy."""

import json
from unittest import mock

import httpx
import numpy as np
import openai
import pytest

from ctrl_ft.serving import schemas
from ctrl_ft.tokenizers import loading
from tests import chat
from tests.serving.servers import serving_here
from tests.support import log_softmax, random_model, reference_logits

SOURCE = random_model(context=96)
MESSAGES = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
]
LAID_OUT = "System: Be brief.\nUser: Hi\nAssistant:"
PLAIN = {"model": "random:A", "extra_body": {"guidance": 1}}


@pytest.fixture(scope="module")
def url():
    with serving_here(SOURCE) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def expected_logprobs(ids):
    """After each of `ids`."""
    return log_softmax(reference_logits(SOURCE, SOURCE.codes.window("A", ids)))[-len(ids) :]


def spelling(name):
    return bytes.fromhex(name[6:].replace("\\x", "")) if name.startswith("bytes:") else name.encode()


def ids_of(choice):
    return [spelling(name)[0] for name in choice.logprobs.tokens]


def test_a_response_format_holds_or_the_answer_says_that_it_was_cut(client):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }

    def ask(schema, **settings):
        form = {"type": "json_schema", "json_schema": {"name": "verdict", "strict": True, "schema": schema}}
        return client.chat.completions.create(model="random:A", messages=MESSAGES, response_format=form, **settings)

    for choice in ask(schema, n=3).choices:
        assert (json.loads(choice.message.content) in ({"ok": True}, {"ok": False}), choice.finish_reason) == (
            True,
            "stop",
        )
    assert ask(schema, max_tokens=4).choices[0].finish_reason == "length"
    for wrong in ({"type": "nothing"}, "pyproject.toml"):
        with pytest.raises(openai.BadRequestError):
            ask(wrong)


def test_a_models_name_can_carry_a_code_and_other_names_are_refused(client):
    def text(model, **extra):
        return client.completions.create(model=model, prompt="a", seed=1, extra_body=extra).choices[0].text

    assert text("random:A") == text("random:Café", control_code="A") != text("random")
    assert text("random:A:0.5,Café:0.5") == text("random", control_code="A,Café")
    with pytest.raises(openai.NotFoundError, match="Ask for random, random:A, random:Café"):
        text("A")
    assert [client.models.retrieve(name).id for name in ("random", "random:Café")] == ["random", "random:Café"]
    with pytest.raises(openai.NotFoundError, match="Ask for random"):
        client.models.retrieve("org/other")


@pytest.mark.parametrize("guidance", [1, 3])
def test_logprobs_are_those_of_the_code_for_the_prompt_and_the_sample(client, guidance):
    asked = {"model": "random:A", "prompt": "né x", "seed": 2, "logprobs": 3, "extra_body": {"guidance": guidance}}
    asked["logit_bias"] = {"256": -100}
    (choice,) = client.completions.create(**asked, echo=True).choices
    ids, found = ids_of(choice), choice.logprobs
    expected = expected_logprobs(ids[:-1])
    assert (bytes(ids[:5]).decode(), len(ids), found.text_offset[:6]) == ("né x", 21, [0, 1, 1, 2, 3, 4])
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    assert found.token_logprobs[1:] == pytest.approx(expected[range(20), ids[1:]], abs=1e-4)
    for top, row, own in zip(found.top_logprobs[1:], expected, ids[1:], strict=True):
        assert sorted(top.values()) == pytest.approx(sorted(row[list({*np.argsort(-row)[:3], own})]), abs=1e-4)

    chunks = [chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)]
    assert [index for chunk in chunks for index in ids_of(chunk)] == ids[5:]
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == found.text_offset[5:]


def test_prompts_can_be_ids_or_null_and_a_harness_can_score_without_writing(client):
    def choices(prompt, **asked):
        return client.completions.create(**PLAIN, prompt=prompt, seed=0, **asked).choices

    assert choices([97, 98]) == choices("ab")
    assert choices(None, max_tokens=None) == choices("", max_tokens=16)
    scored = choices([[97, 98, 32], [99]], echo=True, logprobs=1, max_tokens=0)
    assert [(choice.text, choice.logprobs.tokens) for choice in scored] == [("ab ", [*"ab "]), ("c", ["c"])]
    assert scored[0].logprobs.token_logprobs[2] == pytest.approx(expected_logprobs([97, 98])[1, 32], abs=1e-4)


def test_biases_and_penalties_are_added_as_openai_describes(client):
    asked = {"logit_bias": {"65": 3, "256": -100}, "frequency_penalty": 0.4, "presence_penalty": 0.7, "temperature": 0}
    (choice,) = client.completions.create(**PLAIN, **asked, prompt="AA", max_tokens=30, logprobs=0).choices
    ids = [65, 65]
    for _ in range(30):
        counts = np.bincount(np.int32(ids[2:]), minlength=257)
        logits = expected_logprobs(ids)[-1] + 3 * (np.arange(257) == 65) - 0.4 * counts - 0.7 * (counts > 0)
        ids.append(int(logits[:256].argmax()))
    assert ids_of(choice) == ids[2:]
    assert client.completions.create(model="random:A", prompt="", logit_bias={"66": 100}).choices[0].text == "B" * 16


def test_the_tokens_of_a_stop_string_are_never_streamed(client):
    asked = {
        "prompt": "a",
        "logit_bias": {"66": 100},
        "stop": "B" * 20,
        "max_tokens": 30,
        "logprobs": 0,
        "stream": True,
    }
    chunks = [chunk.choices[0] for chunk in client.completions.create(**PLAIN, **asked)]
    assert [(chunk.text, chunk.logprobs.tokens) for chunk in chunks] == [("", [])] * 3


def test_chat_is_the_completion_of_the_laid_out_conversation_whole_and_streamed(client):
    asked = PLAIN | {"n": 2, "seed": 3, "messages": MESSAGES, "max_completion_tokens": 9, "logprobs": True}
    whole = client.chat.completions.create(**asked, top_logprobs=2)
    expected = client.completions.create(**PLAIN, prompt=LAID_OUT, n=2, seed=3, max_tokens=9, logprobs=0)
    assert [choice.message.content for choice in whole.choices] == [choice.text for choice in expected.choices]
    first, row = whole.choices[1].logprobs.content[0], expected_logprobs(list(LAID_OUT.encode()))[-1]
    assert first.logprob == pytest.approx(row[first.bytes[0]], abs=1e-4)
    assert [top.bytes[0] for top in first.top_logprobs] == np.argsort(-row)[:2].tolist()

    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == 1]
    assert "".join(choice.delta.content or "" for choice in own) == whole.choices[1].message.content
    assert (own[0].delta.role, own[-1].finish_reason, last.choices, last.usage) == (
        "assistant",
        "length",
        [],
        whole.usage,
    )
    assert all(chunk.to_dict()["usage"] is None for chunk in chunks)
    for answer in (whole, *chunks, last, expected):
        type(answer).model_validate_json(answer.to_json(), strict=True)


def test_a_prompt_that_is_too_long_is_refused_and_is_tokenized_once(url):
    with mock.patch.object(SOURCE.tokenizer, "encode", wraps=SOURCE.tokenizer.encode) as encode:
        body = json.dumps({"prompt": "ab" * 400_000, "n": 64, "max_tokens": 2})
        error = httpx.post(f"{url}/v1/completions", content=body, timeout=60).json()["error"]
    assert (encode.call_count, error["code"]) == (1, "context_length_exceeded")


@pytest.mark.parametrize(("forced", "stop", "last"), [(256, None, "<|endoftext|>"), (66, "B", "B")])
def test_an_echo_lists_the_position_that_ended_the_text(client, forced, stop, last):
    asked = {"prompt": "ab.", "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {forced: 100}, "stop": stop}
    (choice,) = client.completions.create(**PLAIN, **asked).choices
    assert (choice.text, choice.logprobs.tokens) == ("ab.", [*"ab.", last])
    expected = expected_logprobs(list(b"ab."))[range(3), [*b"b.", forced]]
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)


def test_the_fields_of_other_servers_are_taken(url):
    def text(**fields):
        body = {"prompt": "aaaa", "seed": 0, "max_tokens": 30, "temperature": 3, **fields}
        return httpx.post(f"{url}/v1/completions", json=body, timeout=60).json()["choices"][0]["text"]

    assert text() == text(top_k=0) == text(top_k=-1, n=None, tools=None, anything=None) != text(top_k=40)
    assert text(repetition_penalty=9) == text(penalty=9) != text()
    assert text(logit_bias={"256": 100, "66": 50}, min_tokens=5) == "BBBBB"


def test_max_tokens_goes_up_to_a_long_context():
    (request,) = schemas.Completion(max_tokens=8000).requests(random_model("llama", context=8192))
    assert request.settings.max_tokens == 8000


def test_a_final_message_is_continued_and_a_template_gets_its_variables(client, tmp_path):
    begun = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    asked, extra = {"seed": 1, "max_tokens": 9}, {"guidance": 1, "chat_template_kwargs": {"control_code": "A"}}
    extra |= {"continue_final_message": True, "add_generation_prompt": False}
    (choice,) = client.chat.completions.create(model="random", messages=begun, extra_body=extra, **asked).choices
    (expected,) = client.completions.create(**PLAIN, prompt=f"{LAID_OUT} It is", **asked).choices
    assert choice.message.content == expected.text

    source = random_model("llama", loading.load(chat.write_chatml(tmp_path, chat.THINKING)), context=96)
    body = schemas.ChatCompletion(messages=chat.turns("Hi"), chat_template_kwargs={"enable_thinking": False})
    assert body.requests(source)[0].prompt.endswith("assistant\n<think>\n\n</think>\n\n")
