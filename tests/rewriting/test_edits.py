from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.rewriting import edits

TEXTS = st.text(" \n.!aB。字")


@given(TEXTS, TEXTS)
def test_no_character_is_lost_in_the_changes(before, after):
    for text, other in ((before, "added"), (after, "removed")):
        assert "".join(piece for kind, piece in edits.changes(before, after) if kind != other) == text


def test_case_and_punctuation_are_no_change_of_words():
    assert edits.share_kept("The soup was cold.", "the soup was cold !") == 1
    assert edits.share_kept("The soup was cold.", "The soup was hot.") == 0.75
