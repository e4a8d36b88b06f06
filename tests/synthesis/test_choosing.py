import random

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Column, Labelled
from ctrl_ft.data.records.store import Records
from ctrl_ft.storage.journal import Journal
from ctrl_ft.synthesis.choosing import Candidate, Chooser
from ctrl_ft.synthesis.quotas import Quotas, quotas
from ctrl_ft.synthesis.samples import Samples
from ctrl_ft.synthesis.table import Table
from tests.support import random_model


def test_a_fluent_row_with_new_word_pairs_wins():
    texts = ["the food was good", "the food was great", "we loved the soup", "purple monkey dish washer"]
    texts += ["the food was fine", "the food was nice", "the food was ok"]
    candidates = [Candidate(("a",), text, 9.0 if "monkey" in text else 2.0) for text in texts]
    chosen = Chooser([Labelled(("a",), "the food was tasty")], real=[]).choose(candidates, Quotas({("a",): 1}))
    assert [texts[index] for index in chosen] == ["we loved the soup"]


def test_the_likeliest_third_is_chosen_or_up_to_half_if_that_completes_the_rows():
    candidates = [Candidate((code,), f"{code}{at}", 12 - at) for code in "abc" for at in range(12)]
    chosen = Chooser([], real=[]).choose(candidates, Quotas({("a",): 7, ("b",): 6}))
    assert {candidates[index].text for index in chosen} == set("a8 a9 a10 a11 b6 b7 b8 b9 b10 b11".split())


@pytest.mark.parametrize("real_length", [6, 14])
def test_the_rows_come_near_the_mean_length_of_real_ones(real_length):
    rng = random.Random(0)
    texts = [" ".join(f"w{rng.randrange(10**6)}" for _ in range(rng.randint(2, 18))) for _ in range(200)]
    chooser = Chooser([], real=[Labelled(("a",), "word " * real_length)])
    candidates = [Candidate(("a",), text, loss=3.0 * len(text.split())) for text in texts]
    chosen = chooser.choose(candidates, Quotas({("a",): 60}))
    assert np.mean([len(texts[index].split()) for index in chosen]) == pytest.approx(real_length, rel=0.2)


@pytest.mark.parametrize("form", ["@{} {} {} {}", "{} awesome {} {} {}"])
def test_likely_rows_with_one_opening_or_word_are_chosen_about_as_often_as_their_code_has_them(form):
    rng = random.Random(0)

    def texts(form, count):
        return [form.format(*(f"w{rng.randrange(10**6)}" for _ in range(4))) for _ in range(count)]

    plain = "{} {} {} {}"
    real = [Labelled(("seldom",), text) for text in texts(form, 20) + texts(plain, 80)]
    real += [Labelled(("mostly",), text) for text in texts(form, 90) + texts(plain, 10)]
    likely = texts(form, 150)
    losses = dict.fromkeys(likely, 20.0) | dict.fromkeys(texts(plain, 150), 30.0)

    def share_under(code):
        candidates = [Candidate((code,), text, loss) for text, loss in losses.items()]
        chosen = Chooser([], real).choose(candidates, Quotas({(code,): 100}))
        return np.mean([candidates[index].text in likely for index in chosen])

    assert 0.2 <= share_under("seldom") <= 0.4
    assert share_under("mostly") >= 0.9


def test_only_the_combinations_that_exist_are_wanted_unless_another_is_named():
    columns = {"family": Column(("fruit", "tool")), "item": Column(("apple", "plum", "saw", "drill"))}
    names = [code for column in columns.values() for code in column.codes]
    codes = Codes({name: (index,) for index, name in enumerate(names)}, columns=columns)
    trained = {("fruit", "apple"), ("fruit", "plum"), ("tool", "saw"), ("tool", "drill")}
    assert quotas(codes, None, 16, names, trained) == dict.fromkeys(trained, 4)
    assert {family for family, _ in quotas(codes, None, 2, names, trained)} == {"fruit", "tool"}
    assert quotas(codes, "tool", 4, names, trained) == {("tool", "saw"): 2, ("tool", "drill"): 2}
    assert quotas(codes, "fruit+drill", 4, names, trained) == {("fruit", "drill"): 4}


def test_the_table_has_the_titles_and_the_delimiter_of_the_training_table(tmp_path):
    (tmp_path / "in.csv").write_text("id;message;topic\n1;Hello, you;A\n2;Good bye;Café\n", encoding="utf-8")
    columns = {"text_column": "message", "code_column": "topic"}
    api.build_records(input=tmp_path / "in.csv", model="scratch", output=tmp_path / "records", **columns)
    samples = Samples(Journal(tmp_path / "out.csv", {"seed": 0}))
    samples.add([(("A",), "Well, hello", None)])
    Table(tmp_path / "out.csv", random_model(), Records(tmp_path / "records").manifest["table_form"]).write(samples)
    assert (tmp_path / "out.csv").read_text().splitlines() == ["message;topic;labelled_by", "Well, hello;A;model"]
