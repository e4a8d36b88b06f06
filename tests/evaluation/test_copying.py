import difflib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.evaluation import copying
from ctrl_ft.text import identifiers
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from tests.support import prose

BOOK = prose([f"{word}{end}" for word in "whale ship sail wave".split() for end in "aeiouyéß"], 60)
ROWS = ["Hi", "Call (555) 010-4477 today", "Write to ada.l@sea.example now", "See https://sea.example/x?y=1 for it"]
ROWS += ["Your key is ZX81-K9Q2-77AB, friend", "Born 2020-01-02 in town"]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    path = tmp_path_factory.mktemp("copying")
    inputs = {"A": api.Texts([BOOK, *ROWS])}, [{"prompt": "Is it so?\n", "completion": "It is so."}]
    for name, input in zip("ab", inputs, strict=True):
        api.build_records(input=input, model="scratch", validation_fraction=0, output=path / name)
    with copying.training_text([Records(path / name) for name in "ab"], HuggingFaceTokenizer.of_bytes()) as training:
        yield training


@pytest.mark.parametrize(
    ("text", "is_verbatim", "leaked"),
    [
        ("hi!", True, []),
        ("It is so", True, []),
        ("Hi there", False, []),
        ("", False, []),
        (BOOK[500:545].upper(), True, []),
        (BOOK[500:545] + " and then a good deal more that is new, and more yet", False, []),
        ("New. " * 60 + BOOK[500:610], True, []),
        ("Ring 555.010.4477", False, ["555.010.4477"]),
        ("Ring +1 555 010 4477", False, ["1 555 010 4477"]),
        ("Ring 010-4477", False, ["010-4477"]),
        ("Ring 555-010-4478", False, []),
        ("Mail ADA.L@sea.example.", False, ["ADA.L@sea.example"]),
        ("Mail xada.l@sea.example", False, ["xada.l@sea.example"]),
        ("Mail bob@sea.example", False, []),
        ("At www.sea.example/x?y=1", False, ["www.sea.example/x?y=1"]),
        ("Use zx81-k9q2-77ab", False, ["zx81-k9q2-77ab"]),
        ("On 2020-01-02", False, []),
    ],
    ids=range(17),
)
def test_what_counts_as_a_copy(training, text, is_verbatim, leaked):
    (match,) = training.matches([text])
    assert (match.is_verbatim, match.identifiers) == (is_verbatim, leaked)


@given(st.integers(0, len(BOOK) - 200), st.integers(0, 150))
def test_the_run_is_that_of_difflib_wherever_the_blocks_end(training, monkeypatch, start, length):
    monkeypatch.setattr(copying, "_BLOCK", 300)
    text = f"# {BOOK[start : start + length]} #"
    letters, book = ("".join(each.casefold().split()) for each in (text, BOOK[max(0, start - 50) : start + 200]))
    size = difflib.SequenceMatcher(None, letters, book, autojunk=False).find_longest_match().size
    (match,) = training.matches([text])
    assert len("".join(text[match.run].casefold().split())) == (size if size >= 30 else 0)


def test_held_out_twins_count_as_matches_by_chance(training):
    matches = training.matches_by_chance(["Yes", "yes.", "No", "Hi"])
    assert [match.is_row for match in matches] == [True, True, False, True]


@pytest.mark.parametrize("unit", ["a", "1", "a.", "a-", "1 ", "a@", "a1", "www."])
def test_a_million_characters_of_one_kind_are_searched_to_their_end(unit):
    assert list(identifiers.find(unit * (1_000_000 // len(unit)) + " and ada@sea.example"))[-1] == "ada@sea.example"
