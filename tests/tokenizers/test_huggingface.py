import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer, encode_and_decode
from tests import chat
from tests.support import write_tokenizer

BYTES = HuggingFaceTokenizer.of_bytes()


@given(st.text())
def test_the_byte_tokenizer_gives_utf8_and_back(text):
    assert BYTES.encode(text).tolist() == list(text.encode())
    assert BYTES.decode(BYTES.encode(text)) == text


def test_text_that_spells_a_special_token_stays_text(distilgpt2):
    tokenizer, text = distilgpt2.tokenizer, "Hello world<|endoftext|><|code:50257|>"
    ids = tokenizer.encode(text)
    assert ids[:2].tolist() == [15496, 995]
    assert ids.max() < tokenizer.end_of_text
    assert tokenizer.decode(ids) == text


def pieces(tokenizer, text):
    return [tokenizer.pieces[index] for index in tokenizer.encode(text)]


def test_the_normalizer_added_tokens_and_both_ends_are_those_described(tmp_path):
    tokenizer = loading.load(write_tokenizer(tmp_path, "llama3"))
    assert pieces(tokenizer, "e\u0301<think> whale</s>") == ["Ã", "©", "<think>", "Ġwhale", *"</s>"]
    assert [tokenizer.pieces[index] for index in (*tokenizer.start, tokenizer.end_of_text)] == ["<s>", "</s>"]
    assert tokenizer.banned == list(tokenizer.beginning)


def test_sentencepiece_keeps_the_space_of_a_continuation_and_is_not_taken_for_ctrl(tmp_path):
    tokenizer = loading.load(write_tokenizer(tmp_path, "sentencepiece"))
    assert pieces(tokenizer, "whale\n") == ["▁whale", "<0x0A>"]
    assert [tokenizer.decode(tokenizer.encode("whale"), after) for after in ("", "a")] == ["whale", " whale"]


@pytest.mark.parametrize("kind", ["llama3", "sentencepiece"])
def test_records_hold_the_tokens_of_the_whole_text_and_the_tokenizer(kind, tmp_path):
    text, model = "whale ship whale.\n\n" * 300, write_tokenizer(tmp_path / "model", kind)
    (tmp_path / "a").write_text(text)
    api.build_records(input={"A": tmp_path / "a"}, model=model, validation_fraction=0, output=tmp_path / "r")
    stored = [index for record in Records(tmp_path / "r").stream("train", "A") for index in record.tokens]
    assert stored[:-1] == loading.load(model).encode(text).tolist()
    assert json.loads((tmp_path / "r/tokenizer.json").read_bytes()) == json.loads(
        (model / "tokenizer.json").read_bytes()
    )


def test_a_prefix_space_is_honoured_and_makes_another_tokenizer(tmp_path):
    Tokenizer.save(BYTES, tmp_path)
    (tmp_path / "a").write_text("text")
    api.build_records(input={"A": tmp_path / "a"}, model=tmp_path, output=tmp_path / "r")
    (tmp_path / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    assert pieces(loading.load(tmp_path), "a") == ["Ġ", "a"]
    with pytest.raises(api.InputError, match="another tokenizer"):
        Records(tmp_path / "r").require_tokenizer(loading.load(tmp_path), "it")

    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    with pytest.raises(api.InputError, match=r"no tokenizer\.json"):
        loading.load(tmp_path)


def test_gpt2_has_the_fingerprint_that_stored_records_name(distilgpt2):
    assert (distilgpt2.tokenizer.fingerprint, distilgpt2.tokenizer.rules) == ("f70e150852383a89", "")
    assert distilgpt2.as_fingerprinted("13e8c6f70e8d2735").fingerprint == "13e8c6f70e8d2735"


def test_half_a_surrogate_pair_and_a_million_spaces_are_taken():
    assert BYTES.decode(BYTES.encode("a\udce9")) == "a\ufffd"
    assert len(BYTES.encode(" " * 10**6)) == 10**6


@pytest.mark.parametrize("name", ["distilgpt2", "smollm2"])
def test_words_that_are_looked_up_give_the_ids_of_the_whole_text(name, request):
    tokenizer = request.getfixturevalue(name).tokenizer
    whole, _ = encode_and_decode(tokenizer.description)

    @given(st.lists(st.sampled_from([*" \n\t\x1c\xa0\u3000'.7é東", "  ", "the", "'s", "42"]), max_size=30).map("".join))
    def check(text):
        assert tokenizer.encode(text).tolist() == whole(text, add_special_tokens=False).ids

    check()


def test_a_role_and_its_message_are_shown_apart_where_only_a_special_token_parts_them(tmp_path):
    tokenizer = loading.load(chat.write_chatml(tmp_path))
    ids = tokenizer.encode_markup("<|im_start|>user<|call|>Hi<|im_end|>\n<|im_start|>assistant<|call|>")
    assert tokenizer.decode_prompt(ids) == "user\nHi\nassistant"
