import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.rewriting import segments

LONG = "This line is long enough that an editor would have wrapped"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Who came. It cost 3.50! (Really.) ok", ["Dr. Who came.", "It cost 3.50!", "(Really.)", "ok"]),
        (f"{LONG}\nit here\n\nA heading\n- an item", [f"{LONG} it here", "A heading", "an item"]),
        ("the soup was cold\nthe waiter was rude", ["the soup was cold", "the waiter was rude"]),
        ("1. The soup was cold.\r\n2. The tea was weak.", ["The soup was cold.", "The tea was weak."]),
        ("It was stale.<br /><br />It was <b>bad</b>.", ["It was stale.", "It was <b>bad</b>."]),
        (
            "Soup, salad, etc. were bad. Tea, etc. It was late.",
            ["Soup, salad, etc. were bad.", "Tea, etc.", "It was late."],
        ),
        ("很好。不好！", ["很好。", "不好！"]),
        ("अच्छा है। बुरा है।", ["अच्छा है।", "बुरा है।"]),
    ],
)
def test_sentences(text, expected):
    assert segments.sentences(text) == expected


@given(st.lists(st.sampled_from([*" \n.!aB。字-", "<br>", "1. "])).map("".join))
def test_no_character_is_lost_in_splitting(text):
    assert "".join(segments.split(text)) == text


def test_runs_of_spaces_and_marks_are_split_as_short_ones_are():
    """A pattern that is quadratic in such a run would take minutes."""
    for run in (" " * 200_000, "." * 200_000, ')"' * 100_000, "<p " * 70_000):
        assert segments.sentences(f"It is cold{run}now. It is late.")[-1] == "It is late."


def test_a_rewrite_is_wrapped_where_its_source_was():
    assert segments.wrapped_like("one two\r\n  three four", "a b c d e f") == "a b c\r\n  d e f"
