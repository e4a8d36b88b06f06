import collections
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Column, combinations, name_codes, tied_columns
from ctrl_ft.messages.errors import InputError

COLUMNS = {
    "language": Column(("C", "C++", "language=none")),
    "mood": Column(("glad", "sad", "mood=none")),
    "tags": Column(("a", "b", "c"), most=2),
}
NAMES = ["Old", *(code for column in COLUMNS.values() for code in column.codes)]
CODES = Codes().with_new_codes(NAMES, start=(9,), first_id=10, count=1).with_columns(COLUMNS)


@pytest.mark.parametrize(
    ("spelling", "weights"),
    [
        ("sad+C", {("C", "sad"): 1}),
        ("C++", {("C++",): 1}),
        ("C+++sad", {("C++", "sad"): 1}),
        ("sad + C++", {("C++", "sad"): 1}),
        ("mood=sad+language=none", {("language=none", "sad"): 1}),
        ("b+a+glad", {("glad", "a", "b"): 1}),
        ("C+++sad:0.7,Old:0.3", {("C++", "sad"): 0.7, ("Old",): 0.3}),
        ({"C+sad": 1, "sad+C": 2}, {("C", "sad"): 3}),
    ],
    ids=str,
)
def test_plus_joins_and_comma_blends(spelling, weights):
    assert CODES.weights(spelling) == weights


@pytest.mark.parametrize(
    ("spelling", "hint"),
    [
        ("glad+sad", "To blend them, write glad,sad"),
        ("a+b+c", "3 codes of tags"),
        ("Old+sad", "never trained beside"),
        ("none", "language=none or mood=none"),
        ("C+sda", "Did you mean sad"),
        ("+" * 100_000, "no control code"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_condition_is_explained(spelling, hint):
    with pytest.raises(InputError, match=hint):
        CODES.weights(spelling)


def test_a_condition_has_one_start_and_its_codes_in_the_order_of_the_columns():
    assert CODES.window("sad+C", [1]) == [9, 12, 16, 1]
    assert CODES.longest == len(CODES.window("C+sad+a+b"))


def test_a_value_names_its_column_only_where_it_would_be_ambiguous():
    names = name_codes({"a": ["x", "yes", "b=yes"], "b": ["yes"]})
    assert names == {"a": {"x": "x", "yes": "a=yes", "b=yes": "a=b=yes"}, "b": {"yes": "b=yes"}}


@given(st.lists(st.integers(1, 6), max_size=4))
def test_combinations_are_all_there_and_every_beginning_is_even(sizes):
    choices = [[f"{column}.{value}" for value in range(size)] for column, size in enumerate(sizes)]
    ordered = list(combinations(choices))
    assert sorted(ordered) == sorted(itertools.product(*choices))
    counts = collections.Counter()
    for condition in ordered:
        counts.update(condition)
        assert all(max(map(counts.__getitem__, own)) - min(map(counts.__getitem__, own)) <= 1 for own in choices)


def test_columns_are_tied_only_if_no_row_parts_them():
    agreeing = [("C", "glad"), ("C++", "sad"), ("C",)]
    assert tied_columns(COLUMNS, agreeing) == [("language", "mood"), ("mood", "language")]
    assert tied_columns(COLUMNS, [*agreeing, ("C", "sad")]) == []
