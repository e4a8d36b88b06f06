import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.rewriting import edits

TEXTS = st.text(" \n.!aB。字")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Who came. It cost 3.50! (Really.) ok", ["Dr. Who came.", "It cost 3.50!", "(Really.)", "ok"]),
        ("A line that\nwraps\n\nA heading\n- an item", ["A line that\nwraps", "A heading", "- an item"]),
        ("很好。不好！", ["很好。", "不好！"]),
        ("अच्छा है। बुरा है।", ["अच्छा है।", "बुरा है।"]),
    ],
)
def test_sentences(text, expected):
    assert list(filter(None, edits.sentences(text)[::2])) == expected


@given(TEXTS, TEXTS)
def test_no_character_is_lost_in_splitting_or_in_the_changes(before, after):
    assert "".join(edits.sentences(before)) == before
    for text, other in ((before, "added"), (after, "removed")):
        assert "".join(piece for kind, piece in edits.changes(before, after) if kind != other) == text


@pytest.mark.parametrize(
    ("after", "fault"),
    [
        ("We met kind Maria at 7:30 in the hotel bar.", None),
        ("We met kind Mario at 7:30 in the hotel bar.", "it drops Maria"),
        ("We met kind Maria at 7:00 in the hotel bar.", "it drops 7:30"),
        ("We met kind Maria at 7:30 in the 5 star bar.", "it adds the number 5"),
        ("Maria, 7:30.", "it keeps too little of the text"),
    ],
)
def test_what_a_rewrite_must_keep(after, fault):
    assert edits.lost("We met rude Maria at 7:30 in the hotel bar.", after) == fault
