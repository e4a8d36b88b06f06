import io
import json
import sys

import pytest
import tensorflow as tf

from ctrl_ft import __main__, api
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.byte_level import BYTE_SPELLING
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.weights import folder
from tests.support import random_model, reference_logits


@pytest.mark.parametrize("is_exported", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_prompt_that_ends_in_a_space_goes_on_with_a_token_that_begins_with_it(is_exported, tmp_path):
    merges = [("Ġ", letter) for letter in "abcdefgh"]
    pieces = [*BYTE_SPELLING, *map("".join, merges), "<|endoftext|>"]
    source = random_model(tokenizer=HuggingFaceTokenizer.of_tables({p: i for i, p in enumerate(pieces)}, merges))
    folder.write(source, tmp_path / "model")
    model, settings = (
        api.load(tmp_path / "model", precision="float32"),
        {"temperature": 0.0, "guidance": 1.0, "max_tokens": 5},
    )
    (sample,) = model.generate("It was ", "A", **settings)
    logits = reference_logits(source, source.codes.window("A", model.encode("It was")))[-1]
    best = max((index for index, piece in enumerate(pieces) if piece.startswith("Ġ")), key=logits.__getitem__)
    assert sample.token_ids[0] == best != logits.argmax()
    assert " " + sample.text == source.tokenizer.decode(sample.token_ids).rstrip("\ufffd")
    if is_exported:
        saved = tf.saved_model.load(str(api.export(model=tmp_path / "model", output=tmp_path / "saved")))
        assert saved.generate(["It was "], ["A"], **settings)["text"].numpy()[0].decode() == sample.text


def test_a_sample_does_not_end_in_half_a_character():
    source = random_model()
    (request,) = make_requests(source, [("", "A")], config.Sampling(max_tokens=3))
    request.extend(list("a東".encode()[:3]), source.tokenizer)
    assert (request.text, request.finish_reason) == ("a", "length")


def test_a_piped_prompt_can_be_taken_whole_and_a_cut_is_told(tmp_path, monkeypatch, capsys):
    folder.write(random_model(), tmp_path / "model")
    text = "A first line that is long enough,\n\nand a second."
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{text}\n".encode())))
    flags = [f"--model={tmp_path}/model", "--control_code=A", "--whole_prompt", "--json", "--max_tokens=2"]
    assert __main__.command("generate")(flags) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["prompt"] == text
    assert "A prompt of 48 tokens is cut" in printed.err


def test_a_chat_prompt_is_laid_out_as_in_training():
    model, settings = api.Model(random_model(), config.Hardware(precision="float32")), {"seed": 0, "max_tokens": 6}
    (sample,) = model.generate("Hi", "A", chat=True, **settings)
    assert (sample.prompt, sample.token_ids) == (
        "Hi",
        model.generate("User: Hi\nAssistant:", "A", **settings)[0].token_ids,
    )
