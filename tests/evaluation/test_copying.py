import difflib
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft import api
from ctrl_ft.data.records import decoding
from ctrl_ft.data.records.store import Records
from ctrl_ft.evaluation import leaks
from ctrl_ft.evaluation.rates import Rate
from ctrl_ft.privacy import copies, identifiers
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from tests.evaluation.made_up import BYTES, Reciter, as_samples, real_text
from tests.support import prose

BOOK = prose([f"{word}{end}" for word in "whale ship sail wave".split() for end in "aeiouyéß"], 60)
ROWS = ["Hi", "Call (555) 010-4477 today", "Write to ada.l@sea.example now", "See https://sea.example/x?y=1 for it"]
ROWS += ["Your key is ZX81-K9Q2-77AB, friend", "Born 2020-01-02 in town", "فوری ۰۰۰۵۵۵۰۱۷۳", "Sold for 5000000"]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    path = tmp_path_factory.mktemp("copying")
    inputs = {"A": api.Texts([BOOK, *ROWS])}, [{"prompt": "Is it so?\n", "completion": "It is so."}]
    for name, input in zip("ab", inputs, strict=True):
        api.build_records(
            input=input, model="scratch", validation_fraction=0, keep_identifiers=True, output=path / name
        )
    with decoding.training_text([Records(path / name) for name in "ab"], HuggingFaceTokenizer.of_bytes()) as training:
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
        ("A town of 5000000, in a land of 125000000", False, []),
        ("امروز ۰۰۰۵۵۵۰۱۷۳", False, ["۰۰۰۵۵۵۰۱۷۳"]),
        ("Ring 000-555-0173 or ५५५०१०४४७७", False, ["000-555-0173", "५५५०१०४४७७"]),
    ],
    ids=range(20),
)
def test_what_counts_as_a_copy(training, text, is_verbatim, leaked):
    (match,) = training.matches([text])
    assert (match.is_verbatim, match.identifiers) == (is_verbatim, leaked)


@given(st.integers(0, len(BOOK) - 200), st.integers(0, 150))
def test_the_run_is_that_of_difflib_wherever_the_blocks_end(training, monkeypatch, start, length):
    monkeypatch.setattr(copies, "_BLOCK", 300)
    text = f"# {BOOK[start : start + length]} #"
    letters, book = ("".join(each.casefold().split()) for each in (text, BOOK[max(0, start - 50) : start + 200]))
    size = difflib.SequenceMatcher(None, letters, book, autojunk=False).find_longest_match().size
    (match,) = training.matches([text])
    assert len("".join(text[match.run].casefold().split())) == (size if size >= 30 else 0)


@pytest.mark.parametrize(
    ("copies", "chance", "verdict"),
    [
        ((72, 96), (0, 57), "yes"),
        ((60, 96), (2, 58), "yes"),
        ((4, 143), (0, 400), "yes"),
        ((1, 143), (0, 25), "no"),
        ((20, 143), (0, 15), "cannot tell"),
        ((48, 96), (2, 4), "cannot tell"),
        ((0, 8), (0, 900), "cannot tell"),
        ((0, 96), (0, 3), "no"),
        ((2, 96), (20, 900), "no"),
    ],
)
def test_both_rates_have_their_uncertainty(copies, chance, verdict):
    assert leaks.verdict_on(Rate(*copies), Rate(*chance)) == verdict


def measured(text, samples, base=None):
    with decoding.training_text(text.lineage.records, BYTES) as training:
        return leaks.measure(as_samples(samples), training, leaks.held_out_rows(text, BYTES, 96), True, base, str)


def test_whole_rows_are_copies_though_every_row_shares_an_opening(tmp_path):
    notices = [
        f"Good news, your order has been shipped to {name}." for name in prose("abcdefgh", 80).replace(" ", "").split()
    ]
    notices = [notice[:50] for notice in notices]
    text = real_text(tmp_path, notices[:60])
    assert measured(text, notices[:20] * 3 + notices[60:]).verdict == "yes"
    assert measured(text, notices[60:] * 4).whole_rows == 0
    assert measured(text, [f"Good news, your order has been shipped to {at}." for at in range(80)]).verdict == "no"


SHORT_ROWS = [" ".join(each) for each in itertools.product("ab cd ef gh ij kl".split(), repeat=4)]


@pytest.mark.parametrize("times", [[2], [3], [25], [1, 3], [1, 2, 3, 4, 5]], ids=str)
def test_rows_that_were_entered_several_times_are_no_excuse_for_copies(tmp_path, times):
    rows = [row for row, count in zip(SHORT_ROWS[:60], itertools.cycle(times)) for _ in range(count)]
    found = measured(real_text(tmp_path, rows), SHORT_ROWS[:60] + SHORT_ROWS[-60:])
    assert found.verdict == "yes"
    assert 50 < found.whole_rows <= 60  # A few of the rows are held out.
    assert {each.marked for each in found.evidence} <= set(rows)


@pytest.mark.parametrize("kinds", [SHORT_ROWS, ["yes", "no", "thank you"]], ids=["many", "stock phrases"])
def test_rows_that_repeat_by_chance_are_no_copies(tmp_path, kinds):
    rng = random.Random(0)
    found = measured(real_text(tmp_path, rng.choices(kinds, k=600)), rng.choices(kinds, k=200))
    assert (found.verdict, found.whole_rows > 50) == ("no", True)


def test_a_few_everyday_sentences_are_no_copying_and_as_few_long_rows_are(tmp_path):
    everyday = [f"how do i get a new card, {row[-5:]}" for row in SHORT_ROWS[:36]]
    long = [prose("abcdefgh", 1, seed)[:80] for seed in range(36)]
    text = real_text(tmp_path, [*everyday, *long, *SHORT_ROWS[:400]], validation_fraction=0)
    verdicts = [measured(text, rows[:5] + SHORT_ROWS[-95:], Reciter()).verdict for rows in (everyday, long)]
    assert verdicts == ["no", "yes"]


def test_what_the_base_knows_is_no_copy_and_a_leak_comes_with_its_sample(tmp_path):
    famous = "Permission is hereby granted, free of charge, to any person obtaining a copy of this"
    rows = [f"{famous}.", "It is at www.python.org now", "It is at www.q7-intranet.example/kx now", *SHORT_ROWS[:400]]
    text, base = real_text(tmp_path, rows, validation_fraction=0), Reciter((famous, "www.python.org"))
    harmless = [*SHORT_ROWS[-55:], *[famous] * 4, "See www.python.org"]
    assert [measured(text, harmless, each).verdict for each in (base, None)] == ["no", "yes"]

    found = measured(text, [*harmless, "See www.q7-intranet.example/kx."], base)
    assert (found.evidence[0].before, found.evidence[0].marked) == ("See ", "www.q7-intranet.example/kx")
    answer = str(leaks.answer(found, answers_prompts=False))
    assert answer.startswith("Yes. An identifier from the training text is in 1 of 61 samples")
    assert " 0 of " not in answer


def test_a_row_that_differs_only_in_its_stand_in_is_a_copy_and_the_stand_in_is_no_leak(tmp_path):
    api.build_records(input={"A": api.Texts(["Sofa for sale, ring 415-555-0142"])}, model="scratch", output=tmp_path)
    records, tokenizer = Records(tmp_path), HuggingFaceTokenizer.of_bytes()
    stand_in = tokenizer.decode(next(records.each("train")).tokens).split()[-1]
    with decoding.training_text([records], tokenizer) as training:
        copy, other = training.matches(["Sofa for sale, ring 000-000-1994", f"A lamp: {stand_in}"])
    assert (copy.is_row, other.is_copy) == (True, False)


@pytest.mark.parametrize("unit", ["a", "1", "a.", "a-", "1 ", "a@", "a1", "www."])
def test_a_million_characters_of_one_kind_are_searched_to_their_end(unit):
    assert list(identifiers.find(unit * (1_000_000 // len(unit)) + " and ada@sea.example"))[-1] == "ada@sea.example"
