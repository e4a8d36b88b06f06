import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage.text import read_text

TEXT = "Le café coûte 3 € — “c’est cher”, dit Zoë.\nIl était déjà tard, et la fenêtre était fermée.\n"
RUSSIAN = "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n" * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline, pack):
    (tmp_path / "a").write_bytes(pack(TEXT.replace("\n", newline).encode(encoding)))
    assert read_text(tmp_path / "a") == TEXT


@pytest.mark.parametrize(
    "text",
    ["café", "It’s “fine” – really.", "Größe: 5 µm, Straße", "¿Qué pasó, señor?", "£5", "x" * 2**21 + " é"],
    ids=range(6),
)
def test_a_little_windows_1252_is_enough(tmp_path, text):
    (tmp_path / "a").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "cp1251"),
        ("吾輩は猫である。名前はまだ無い。" * 5, "shift_jis"),
        ("吾輩は猫である。", "iso2022_jp"),
        ("Žąsys ėjo į ežerą, o vėjas pūtė iš šiaurės. Močiutė kepė duoną.", "cp1257"),
        ("Zażółć gęślą jaźń, będzie łatwo.", "cp1250"),
        ("A kertben sok fa van, és a tető alatt fecskék laknak. Este hűvös lett.", "cp1250"),
    ],
    ids=range(6),
)
def test_an_older_encoding_is_detected_and_named(tmp_path, text, encoding, capsys):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a") == read_text(tmp_path / "a", encoding) == text
    log = capsys.readouterr().err
    assert log.count("is read as") == 1
    assert f': "{text[:8]}' in log


def test_a_guess_quotes_the_first_line_that_is_not_ascii_and_the_flag_settles_it(tmp_path, capsys):
    (tmp_path / "a").write_bytes("Recipe\n½ cup\nDone".encode("cp1252"))
    assert f'"{read_text(tmp_path / "a").splitlines()[1]}"' in capsys.readouterr().err
    assert read_text(tmp_path / "a", "windows-1252") == "Recipe\n½ cup\nDone"


def test_utf_16_needs_no_mark_and_the_flag_leaves_unicode_alone(tmp_path):
    for encoding in ("utf-16-le", "utf-8"):
        (tmp_path / "a").write_bytes(TEXT.encode(encoding))
        assert read_text(tmp_path / "a") == read_text(tmp_path / "a", "cp1251") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"one\ntwo\n\x00\x01", "binary file .line 3"),
        (b"\x89PNG\r\n\x1a\n\x00\x00", "binary file"),
        (gzip.compress(TEXT.encode())[:-12], "cut-off"),
        (TEXT.encode() + b"\xff", "line 3, is not UTF-8"),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, data, message):
    (tmp_path / "broken").write_bytes(data)
    with pytest.raises(InputError, match=f"broken.*{message}"):
        read_text(tmp_path / "broken")


@given(st.binary(max_size=60), st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b", b"\xef\xbb\xbf"]))
def test_any_bytes_give_clean_text_or_a_clear_error(tmp_path, data, mark):
    (tmp_path / "a").write_bytes(mark + data)
    try:
        assert not {"\r", "\0"}.intersection(read_text(tmp_path / "a"))
    except InputError as error:
        assert str(tmp_path) in str(error)
