import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.data.reading import plain_text
from tests.data.reading import documents, write


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("One.\n<|endoftext|>\nTwo,\nlong.\n<|endoftext|>\n", {}, ["One.", "Two,\nlong."]),
        ("<|startoftext|>One<|endoftext|>\n<|startoftext|>Two<|endoftext|>\n", {}, ["One", "Two"]),
        ("One<|endoftext|>Two\n", {"document_separator": ""}, ["One<|endoftext|>Two\n"]),
        ("One\n.*\nTwo .* three", {"document_separator": r"\n.*\n"}, ["One", "Two .* three"]),
        ("One\r\n\r\nTwo\r\nThree", {"documents": "lines"}, ["One", "Two", "Three"]),
        ("One\n \n\nTwo\nThree\n", {"documents": "paragraphs"}, ["One", "Two\nThree"]),
    ],
    ids=range(6),
)
def test_a_file_is_split_into_documents(content, options, expected, tmp_path, capsys):
    assert documents({"A": write(tmp_path / "a.txt", content)}, **options) == {"A": expected}
    assert ("is split at" in capsys.readouterr().err) == (not options)


@given(
    st.lists(st.sampled_from(["a", "\n", "x" * 150, "<|end", "oftext|>", "<|endoftext|>"])).map("".join),
    st.integers(1, 200),
)
def test_a_mark_is_found_wherever_the_blocks_end(monkeypatch, text, size):
    monkeypatch.setattr(plain_text, "_BLOCK", size)
    found = ["".join(parts) for parts in plain_text.split(io.StringIO(text), "file", plain_text.END_MARK)]
    assert found == text.split(plain_text.END_MARK)
