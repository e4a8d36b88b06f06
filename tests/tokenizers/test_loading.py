"""The tokens that begin and end a text, wherever a model's files state them."""

import dataclasses
import json

import pytest

from ctrl_ft import api
from ctrl_ft.tokenizers import conversation, loading
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model
from tests import chat
from tests.support import random_model


def pieces_of_a_chat(model):
    ids = model.codes.window("A", model.layout.prompt(conversation.of("It")).ids)
    return [model.tokenizer.pieces[index] if index < len(model.tokenizer) else "code" for index in ids]


@pytest.mark.parametrize("template", [chat.GEMMA_TURNS, chat.GEMMA_TURNS.replace("{{ bos_token }}", "<s>")])
def test_a_bos_that_only_the_template_adds_comes_once_and_before_the_codes(template, tmp_path):
    folder.write(random_model("llama", loading.load(chat.write_gemma(tmp_path, template))), tmp_path / "model")
    assert pieces_of_a_chat(open_model(str(tmp_path / "model")))[:4] == ["<s>", "code", "code", "<|turn>"]
    out = api.export(model=tmp_path / "model", format="huggingface", output=tmp_path / "out")
    frame = json.loads((out / "tokenizer.json").read_text())["post_processor"]["single"]  # What transformers follows.
    assert frame[0]["SpecialToken"]["id"] == "<s>"


@pytest.mark.parametrize(
    "settings",
    [
        {"bos_token": "<|turn>", "chat_template": chat.GEMMA_TURNS.removeprefix("{{ bos_token }}")},  # As SmolLM2's.
        {"bos_token": "</s>"},  # As OLMo 2's.
        {"chat_template": chat.GEMMA_TURNS.removeprefix("{{ bos_token }}")},
        {"chat_template": "{{ bos_token }}{% if %}"},
    ],
)
def test_no_other_bos_token_is_put_before_a_text(settings, tmp_path):
    assert loading.load(chat.write_gemma(tmp_path, **settings)).beginning == ()


def test_a_model_that_was_tuned_with_no_bos_before_its_codes_keeps_its_layout(tmp_path):
    tokenizer = loading.load(chat.write_gemma(tmp_path))
    tuned = random_model("llama", tokenizer.without_beginning())
    folder.write(dataclasses.replace(tuned, open_tokenizer=lambda: tokenizer), tmp_path / "model")
    assert pieces_of_a_chat(open_model(str(tmp_path / "model")))[:5] == ["</s>", "code", "code", "<s>", "<|turn>"]


@pytest.mark.parametrize("outer", [None, [], chat.IM_END])
def test_an_end_token_in_the_text_config_ends_a_text(outer, tmp_path):
    config = {"eos_token_id": outer, "text_config": {"eos_token_id": chat.END_OF_TEXT}}
    (chat.write_chatml(tmp_path, eos="<|im_end|>") / "config.json").write_text(json.dumps(config))
    tokenizer = loading.load(tmp_path)
    assert (tokenizer.ends, tokenizer.banned) == ((chat.IM_END, chat.END_OF_TEXT), [chat.IM_START, chat.CALL])
