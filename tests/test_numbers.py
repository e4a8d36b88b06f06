import io
import random
import sys

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Column
from ctrl_ft.data.reading import numbers
from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.data.windows.augmentation import Augmenter
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.settings import config
from ctrl_ft.training import recipe
from tests.support import TINY, random_model, resolved_run, with_codes

STARS = Column(("stars=1", "stars=2.5", "stars=10"), span=(1, 10))
CODES = Codes({name: (0, at) for at, name in enumerate(["yelp", *STARS.codes], 1)}, (0,))
CODES = CODES.with_columns({"site": Column(("yelp",)), "stars": STARS})


def rows(count):
    rng = random.Random(0)
    return [{"text": "".join(rng.choices("ab", k=n)), "size": n} for n in rng.choices(range(2, 27), k=count)]


def test_a_value_between_two_codes_is_their_blend():
    assert CODES.weights("stars=4") == pytest.approx({("stars=2.5",): 0.8, ("stars=10",): 0.2})
    assert CODES.weights("stars=2+yelp:3") == pytest.approx({("yelp", "stars=1"): 1, ("yelp", "stars=2.5"): 2})
    assert [CODES.weights(f"stars={value}") for value in ("2.50", 1)] == [{("stars=2.5",): 1}, {("stars=1",): 1}]
    for value in ("13", "many", "nan"):
        with pytest.raises(api.InputError, match="a number from 1 to 10"):
            CODES.weights(f"stars={value}")


def test_nine_values_become_codes_and_rounding_keeps_each_values_mean(tmp_path, monkeypatch):
    lines = ["text;size", *(f"{row['text']};{row['size']},0" for row in rows(3000)), "none;"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    api.build_records(input="-", model="scratch", number_column="size", output=tmp_path / "records")
    records = Records(tmp_path / "records")
    assert records.columns["size"] == Column(tuple(f"size={n}" for n in range(2, 27, 3)), span=(2, 26))
    pairs = np.array([(len(r.tokens) - 1, float(r.codes[0][5:])) for r in records.each(TRAIN) if r.codes])
    assert all(pairs[pairs[:, 0] == size, 1].mean() == pytest.approx(size, abs=0.9) for size in (3, 12, 19))
    assert np.abs(pairs[:, 0] - pairs[:, 1]).max() < 3


def test_the_codes_of_a_number_start_in_order(tmp_path):
    table = [{"text": "a" * n + "b" * (n > 12) * 4 + ".", "size": n} for n in range(2, 20) for _ in range(9)]
    api.build_records(input=table, model="scratch", number_column="size", output=tmp_path / "records")
    records, base = Records(tmp_path / "records"), random_model(context=64, with_codes=False)
    model = with_codes(base, records, 2)
    ids = np.array([model.codes.own_ids(code) for code in model.codes.numbers["size"].values()])
    starts = model.weights["code_embedding"][ids - len(model.tokenizer)].reshape(len(ids), -1)
    assert (np.diff(np.linalg.norm(starts - starts[0], axis=1)) > 0).all()


@pytest.mark.parametrize(("column", "weight"), [("size", 5), ("stars", 1)])
def test_the_ending_of_a_text_weighs_more_only_where_a_number_tells_its_length(tmp_path, column, weight):
    table = [row | {"stars": at % 5} for at, row in enumerate(rows(1000))]
    api.build_records(input=table, model="scratch", number_column=column, output=tmp_path / "records")
    tokenizer, spec = random_model().tokenizer, resolved_run(sequence_len=64).data
    records = Records(tmp_path / "records")
    augmenter = Augmenter(records, tokenizer, spec, recipe.work_out(records, random_model(), Frequencies(records)))
    text = np.array([*b"ab.", *tokenizer.ends])
    assert augmenter.contrast((), text) == pytest.approx([1, 1, weight, weight], abs=0.2)
    assert augmenter.contrast((), text[:-1]) == pytest.approx([1, 1, 1])  # The window cut it, so it has no ending.


def test_neither_a_long_tail_nor_a_crowd_of_values_is_left_to_one_code(tmp_path):
    prices = np.array([round(1.01**at) for at in range(700)])
    table = [{"text": "a", "price": int(price)} for price in prices]
    api.build_records(input=table, model="scratch", number_column="price", output=tmp_path / "records")
    codes = np.array([int(code[6:]) for code in Records(tmp_path / "records").columns["price"].codes])
    assert np.diff(codes).max() <= np.ptp(codes) / 4  # Of nine quantiles, the last two lie half the range apart.
    assert np.histogram(prices, codes)[0].max() <= len(prices) / 4  # Of nine even steps, the first holds two thirds.


def codes_of(cells, tmp_path):
    table = [{"text": f"row {at}", "price": cell} for at, cell in enumerate(cells)]
    api.build_records(input=table, model="scratch", number_column="price", output=tmp_path / "r")
    return Records(tmp_path / "r").columns["price"].codes


def test_numbers_are_read_as_people_write_them():
    for cell in ("-1,200.5", "-1.200,5", "-1\xa0200,5", "-1'200.50", "\u22121200,5", "-۱٬۲۰۰٫۵"):
        assert list(numbers.readings(cell).values()) == [-1200.5]
    assert not any(map(numbers.readings, ["1,200,5", "1.2.3", "12 34", "inf"]))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["950", "1.200", "31.999,50"], "950 1200 31999.5"),
        (["1.200", "1.250.000"], "1200 1250000"),
        (["1,200", "2.5"], "2.5 1200"),
        (["1.200", "0.125"], "0.125 1.2"),
        ([1.234, 5.678], "1.234 5.678"),
    ],
)
def test_a_column_has_one_decimal_mark(cells, values, tmp_path):
    assert set(codes_of(cells, tmp_path)) == {f"price={value}" for value in values.split()}


@pytest.mark.parametrize("others", [["950"], ["1,5", "2.5"]])
def test_a_decimal_mark_that_no_cell_settles_is_refused(others, tmp_path):
    with pytest.raises(api.InputError, match=r'row 1, has "1.200" as its "price", which is 1.2 or 1200'):
        codes_of(["1.200", *others], tmp_path)


def test_a_value_past_the_last_code_is_refused_with_the_range_that_steers(tmp_path):
    greatest = codes_of([*np.linspace(2, 3.6, 198).round(2), 4.6, 4.8], tmp_path)[-1].removeprefix("price=")
    model = with_codes(random_model(with_codes=False), Records(tmp_path / "r"), 1)
    assert float(greatest) < 3.7
    with pytest.raises(api.InputError, match=f"to {greatest}, not '4.8'"):
        model.codes.weights("price=4.8")


def test_a_gap_as_r_or_pandas_writes_it_leaves_the_column_open(tmp_path):
    table = [{"text": f"row {at}", "size": cell} for at, cell in enumerate(["1", "2", "NA", "NaN", " n/a"])]
    api.build_records(input=table, model="scratch", number_column="size", validation_fraction=0, output=tmp_path / "r")
    assert sorted(row.codes for row in Records(tmp_path / "r").each(TRAIN)) == [(), (), (), ("size=1",), ("size=2",)]


def test_a_column_of_lengths_is_refused_as_codes_and_numbered_classes_are_not(tmp_path):
    with pytest.raises(api.InputError, match="Pass number_column='size'"):
        api.build_records(input=rows(300), model="scratch", code_column="size", output=tmp_path / "a")
    labelled = [{"text": row["text"], "label": row["size"], "size": row["size"]} for row in rows(300)]
    for name, flags in {"label": {}, "size": {"numbers_as_codes": True}}.items():
        built = api.build_records(input=labelled, model="scratch", code_column=name, output=tmp_path / name, **flags)
        assert len(built["codes"]) == 25


@pytest.mark.parametrize(("column", "least"), [("size", 16), ("stars", 0)])
def test_a_text_may_not_end_early_only_where_a_number_tells_its_length(tmp_path, column, least):
    table = [row | {"stars": 20 + at % 5} for at, row in enumerate(rows(1000))]
    api.build_records(input=table, model="scratch", number_column=column, output=tmp_path / "records")
    model = with_codes(random_model(context=64, with_codes=False), Records(tmp_path / "records"), 2)
    asked = [("", f"{column}=20"), ("abab", f"{column}=20"), ("", "")]
    found = [request.least_tokens for request in make_requests(model, asked, config.Sampling())]
    assert found == pytest.approx([least, max(least - 4, 0), 0], abs=0.5)


@pytest.mark.slow
def test_a_length_that_no_row_had_is_written_and_the_report_plots_it(tmp_path):
    options = TINY | {"steps": 400, "batch_size": 16, "learning_rate": 1e-2}
    run = api.train(**options, input=rows(2000), number_column="size", output=tmp_path / "run")
    model = api.load(run)
    medians = [
        np.median([len(s.text) for s in model.generate("", f"size={n}", samples=16, seed=0)]) for n in (5.5, 11.5, 22.5)
    ]
    assert medians == pytest.approx([5.5, 11.5, 22.5], abs=3.5)
    assert min(len(s.token_ids) for s in model.generate("", "size=20", samples=64, temperature=3, seed=0)) >= 16
    assert api.evaluate(model=run, max_tokens=30)["scales"]["size"]["spearman"] > 0.8
    assert (run / "report.html").read_text().count('r="2.5" fill="#3b82f6"') == 48
    api.attribute(model=run, input=[{"text": "ab" * 10}], output=tmp_path / "sizes.csv")
    assert float((tmp_path / "sizes.csv").read_text().split(",")[-2]) == pytest.approx(20, abs=4)
