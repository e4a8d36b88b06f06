import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers import ctrl, loading
from tests.support import shared

WHOLE_FILES = {
    "austen": (139_859, "946fab35de8e209a"),
    "federalist": (217_481, "4d8c523e2df8d5a3"),
    "moby": (258_327, "096045f5451fca1b"),
    "shakespeare": (273_639, "cc0bf053844fc2ca"),
}


@pytest.mark.parametrize("with_fastbpe", [False, True])
def test_ids_are_those_of_the_original(real_ctrl_tokenizer, with_fastbpe, monkeypatch, capfd):
    if with_fastbpe:
        pytest.importorskip("fastBPE")
    monkeypatch.setattr(ctrl, "_WORDS_WORTH_FASTBPE", 0 if with_fastbpe else 10**9)
    tokenizer = ctrl.CtrlTokenizer(real_ctrl_tokenizer.vocabulary, real_ctrl_tokenizer.merges)
    assert len(tokenizer) == 246_534
    for case in map(json.loads, (shared("ctrl-vocab") / "expected.jsonl").read_bytes().splitlines()):
        assert tokenizer.encode(case["text"]).tolist() == case["ids"]
    for name, expected in WHOLE_FILES.items():
        ids = tokenizer.encode((shared("corpora") / f"{name}.txt").read_text(encoding="utf-8"))
        assert (len(ids), hashlib.sha256(ids.astype("<i4")).hexdigest()[:16]) == expected
    assert ("_fastbpe" in vars(tokenizer)) == with_fastbpe
    assert not capfd.readouterr().err


@given(st.text(st.sampled_from("aaehlswép1@ \n\t\0\u2028🐋")))
def test_fastbpe_changes_no_id(ctrl_tokenizer, monkeypatch, text):
    pytest.importorskip("fastBPE")
    results = []
    for threshold in (-1, 10**9):
        monkeypatch.setattr(ctrl, "_WORDS_WORTH_FASTBPE", threshold)
        results.append(ctrl.CtrlTokenizer(ctrl_tokenizer.vocabulary, ctrl_tokenizer.merges).encode(text).tolist())
    assert results[0] == results[1]


def test_the_spaces_of_unicode_split_no_word_as_in_fastbpe(real_ctrl_tokenizer):
    pytest.importorskip("fastBPE")
    tokenizer = ctrl.CtrlTokenizer(real_ctrl_tokenizer.vocabulary, real_ctrl_tokenizer.merges)
    text = "Mr.\xa0Smith paid 5\u202f000 \u3000東京\u2028now"
    pieces = tokenizer._fastbpe.apply([text])[0].split(" ")
    assert tokenizer.encode(text).tolist() == [tokenizer.vocabulary.get(piece, tokenizer.unknown) for piece in pieces]


def test_decoding_spaces_a_continuation_after_its_prompt(ctrl_tokenizer):
    ids = ctrl_tokenizer.encode("whale shipsail\nwave")
    assert ctrl_tokenizer.decode(ids) == "whale shipsail\nwave"
    assert ctrl_tokenizer.decode(ids, after="the") == " whale shipsail\nwave"
    assert ctrl_tokenizer.decode(ids, after="the\n") == "whale shipsail\nwave"


def test_an_endless_word_is_refused(ctrl_tokenizer):
    with pytest.raises(InputError, match="without a space"):
        ctrl_tokenizer.encode("a" * (ctrl.MAX_WORD_LENGTH + 1))


def test_saving_keeps_pieces_that_look_like_line_ends(real_ctrl_tokenizer, tmp_path):
    real_ctrl_tokenizer.save(tmp_path)
    assert loading.load(tmp_path).fingerprint == real_ctrl_tokenizer.fingerprint
