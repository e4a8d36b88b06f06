import pytest

from ctrl_ft import api
from ctrl_ft.messages.errors import InputError
from ctrl_ft.privacy import excerpts
from ctrl_ft.storage.text import read_text


def test_an_identifier_is_masked_even_where_the_excerpt_cuts_it():
    text = "Ask ada.lee@sea.org or 212-555-0187 now"
    assert excerpts.masked(text) == "Ask ***.***@***.*rg or ***-***-**87 now"
    assert excerpts.masked(text, 22, start=8) == "***@***.*rg or ***-***..."


def test_the_note_on_an_encoding_shows_the_accents_and_masks_the_address(tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes("Déjà réglé, écrivez à ada@sea.org très vite\n".encode("windows-1252"))
    read_text(tmp_path / "a.txt")
    assert "Déjà réglé, écrivez à ***@***.*rg" in capsys.readouterr().err


def test_a_line_above_the_header_is_masked(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Sent by ada@sea.org\ntext,code\nHello there,a\nGood day,a\nSo long,a\n")
    api.build_records(input=tmp_path / "a.csv", model="scratch", output=tmp_path / "r")
    assert "Sent by ***@***.*rg" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"text": "Hi", "code": "a", "size": "ada@sea.org"}, {"number_column": ["size"]}),
        ({"text": "Hi", "code": "ada@sea.org " + "word " * 60}, {}),
        ({"ada@sea.org": "a", "body": "Hi there, how are you today?"}, {"text_column": "words"}),
    ],
)
def test_an_error_masks_the_cell_that_it_quotes(row, options, tmp_path):
    with pytest.raises(InputError, match=r"\*{3}@\*{3}\.\*rg"):
        api.build_records(input=[row], model="scratch", output=tmp_path / "r", **options)
