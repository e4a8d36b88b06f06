import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.evaluation import naming, terminal
from ctrl_ft.evaluation.charts import Axis
from ctrl_ft.evaluation.trial import natural_order


@pytest.mark.parametrize(
    ("models", "names"),
    [
        (["/home/ann/monday/run", "/home/ann/tuesday/run"], ["monday/run", "tuesday/run"]),
        (["/home/ann/a/run/model", "/home/ann/b/run/model", "/home/ann/c"], ["a/run/model", "b/run/model", "c"]),
        (["/home/ann/run", "/home/ann/run", "owner/name"], ["run", "run (2)", "owner/name"]),
    ],
)
def test_models_get_distinct_names_that_show_no_more_of_their_paths(models, names):
    assert naming.distinct_names(models) == names


def test_number_codes_sort_as_numbers():
    codes = ["t=-10", "t=-2", "t=0.25", "t=0.5", "t=9", "t=10"]
    as_text = sorted(codes)
    assert sorted(as_text, key=natural_order) == codes != as_text


def test_an_axis_has_round_ticks():
    assert [label for _, label in Axis.around([0.03962, 0.9713]).labels] == ["0", "0.2", "0.4", "0.6", "0.8", "1"]


@given(st.lists(st.integers(-(10**9), 10**9).map(lambda number: number / 1000), min_size=1))
def test_an_axis_holds_its_values(values):
    axis = Axis.around(values)
    assert all(0 <= axis.percent(value) <= 100 for value in values)
    assert 2 <= len(axis.ticks) <= 8


def test_in_a_terminal_a_good_yes_and_a_bad_one_differ(capsys):
    answers = {"Does it steer?": "Yes.", "Does it copy?": "Yes. \x1b[2J"}
    news = {"Does it steer?": "good", "Does it copy?": "bad"}
    terminal.show({"answers": answers, "news": news, "advice": [], "tables": []})
    lines = capsys.readouterr().out.strip().splitlines()
    assert lines == ["[good]  Does it steer? Yes.", "[BAD]   Does it copy? Yes. \ufffd[2J"]
