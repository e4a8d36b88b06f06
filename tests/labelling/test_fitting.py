"""The fit, on made-up views whose right answers are known."""

import random
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model
from scipy.special import expit

from ctrl_ft.control.conditions import Labelled
from ctrl_ft.labelling import fitting
from ctrl_ft.labelling.fitting import Views
from ctrl_ft.labelling.labeller import EVEN
from ctrl_ft.labelling.novelty import Novelty
from ctrl_ft.labelling.questions import Question
from ctrl_ft.labelling.ridge import Ridge

A_OR_B = [Question(None, ("a", "b"))]


class Points:
    """A view in which the text "00012" is the twelfth of some points."""

    is_standardized = False
    novelty_slack = 1.0

    def __init__(self, points, kind="encoder"):
        self.points = points.astype(np.float32)
        self.kind = kind
        self.texts_read = 0

    def __call__(self, texts):
        self.texts_read += len(texts)
        return self.points[list(map(int, texts))]

    def can_read(self, texts):
        return True

    def ids(self, text):
        return [0] * 10


def rows_of(labels):
    return [Labelled((label,), f"{index:05}") for index, label in enumerate(labels)]


def two_clouds(count, distance, share_of_b=0.5, seed=0):
    """Gaussian clouds, each point's label, and the true probability of "b" at each point."""
    rng = np.random.default_rng(seed)
    is_b = rng.random(count) < share_of_b
    points = rng.normal(size=(count, 12))
    points[:, 0] += distance * (is_b - 0.5)
    truth = expit(distance * points[:, 0] + np.log(share_of_b / (1 - share_of_b)))
    return points, np.where(is_b, "b", "a").tolist(), truth


def probabilities_of_b(labeller, rows, odds=None):
    return np.array([belief.probabilities["b"] for belief in labeller.beliefs([row.text for row in rows], odds)])


def test_left_out_predictions_are_those_of_a_regression_without_that_row():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(20, 30)).astype("f"), rng.normal(size=(20, 2)).astype("f")
    ridge = Ridge(features, (features.T @ features).astype(float), scipy.sparse.csr_array(targets), 3.0)
    for row in range(20):
        others = sklearn.linear_model.Ridge(3.0, fit_intercept=False)
        others.fit(np.delete(features, row, 0), np.delete(targets, row, 0))
        np.testing.assert_allclose(ridge.left_out(slice(row, row + 1)), others.predict(features[[row]]), atol=1e-3)


@pytest.mark.parametrize("share_of_b", [0.5, 0.08])
def test_probabilities_are_near_the_true_ones(share_of_b):
    points, labels, truth = two_clouds(3000, distance=2, share_of_b=share_of_b)
    rows, odds = rows_of(labels), {"a": 1 - share_of_b, "b": share_of_b}
    labeller = fitting.fit(rows[:1500], A_OR_B, Views(Points(points), None), odds).labeller
    found = probabilities_of_b(labeller, rows[1500:])
    assert np.abs(found - truth[1500:]).mean() < 0.05
    assert found.mean() == pytest.approx(share_of_b, abs=0.025)


def test_labels_that_the_text_does_not_tell_get_their_prior():
    points, labels, _ = two_clouds(600, distance=0)
    rows = rows_of(labels)
    labeller = fitting.fit(rows[:400], A_OR_B, Views(Points(points), None)).labeller
    assert np.abs(probabilities_of_b(labeller, rows[400:], {"b": 3}) - 0.75).mean() < 0.04


def test_a_prior_multiplies_the_odds():
    points, labels, _ = two_clouds(200, distance=1)
    rows = rows_of(labels)
    labeller = fitting.fit(rows, A_OR_B, Views(Points(points), None), {"a": 7}).labeller
    even, leaning = (probabilities_of_b(labeller, rows[:5], odds) for odds in (EVEN, {"b": 4}))
    np.testing.assert_allclose(leaning / (1 - leaning), 4 * even / (1 - even))
    assert not probabilities_of_b(labeller, rows[:5], {"b": 0}).any()


@pytest.mark.parametrize(("distances", "views"), [((1, 3), 2), ((3, 0), 1)])
def test_the_middle_layer_is_used_only_where_it_helps(distances, views):
    first, labels, _ = two_clouds(800, distances[0])
    second = np.random.default_rng(1).normal(size=first.shape)
    second[:, 0] += distances[1] * np.equal(labels, "b")
    fit = fitting.fit(rows_of(labels), A_OR_B, Views(Points(first), Points(second, "middle_layer")))
    assert len(fit.labeller.probes) == views
    assert fit.qualities[0] > 0.9


def test_the_middle_layer_reads_only_its_tokens():
    points, labels, _ = two_clouds(800, distance=1)
    middle_layer = Points(points, "middle_layer")
    fitting.fit(rows_of(labels), A_OR_B, Views(Points(points), middle_layer, middle_layer_tokens=1000))
    assert middle_layer.texts_read == 100


def test_a_wrong_label_shows_when_its_row_is_left_out_though_the_fit_has_learned_it():
    rng = np.random.default_rng(0)
    points, labels = rng.normal(size=(60, 100)), ["a", "b"] * 30
    points[1::2, :4] += 3
    labels[0] = "b"
    fit = fitting.fit(rows_of(labels), A_OR_B, Views(Points(points), None))
    doubted = {row.text: belief.probabilities[row.codes[0]] for row, belief in fit.left_out()}
    assert min(doubted, key=doubted.get) == "00000"
    assert doubted["00000"] < probabilities_of_b(fit.labeller, rows_of(labels)[:1])[0]


def test_a_number_is_estimated_from_the_rows_that_have_one():
    rng = np.random.default_rng(0)
    values = rng.choice([10.0, 20.0, 30.0], 900)
    points = rng.normal(size=(900, 12))
    points[:, 0] = (values - 20) / 8 + rng.normal(0, 0.1, 900)
    rows = [Labelled((f"n={value:.0f}",) if at % 2 else (), f"{at:05}") for at, value in enumerate(values)]
    question = Question("n", ("n=10", "n=20", "n=30"), (10.0, 20.0, 30.0))
    labeller = fitting.fit(rows[:800], [question], Views(Points(points), None)).labeller
    estimates = [belief.numbers["n"] for belief in labeller.beliefs([row.text for row in rows[800:]])]
    assert np.abs(estimates - values[800:]).mean() < 3


def test_no_centroid_is_of_a_few_rows_and_few_known_rows_are_past_the_limit():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1300, 40)).astype("f")
    conditions = [("lone",), ("pair",), ("pair",), *((f"code {at % 30}",) for at in range(297))]
    novelty = Novelty.fitted(points[:300], conditions, slack=1.0)
    assert len(novelty.centroids) == 30
    assert novelty.finds(points[300:]).mean() < 0.05
    assert novelty.finds(points[300:] + 2).all()


def test_the_commonest_code_loses_rows_to_the_cap_and_a_rare_one_keeps_all(monkeypatch):
    monkeypatch.setattr(fitting, "MOST_ROWS", 100)
    points, labels, _ = two_clouds(2000, distance=3, share_of_b=0.01)
    fitted = [row.codes[0] for row, _ in fitting.fit(rows_of(labels), A_OR_B, Views(Points(points), None)).left_out()]
    assert (len(fitted), fitted.count("b")) == (100, labels.count("b"))


@pytest.mark.slow
def test_two_thousand_codes_are_fitted_in_little_memory():
    rng = np.random.default_rng(0)
    names = [f"code {index}" for index in range(2000)]
    points = np.tile(rng.normal(size=(2000, 384)), (9, 1)) + rng.normal(size=(18_000, 384))
    rows, view = rows_of(names * 9), Points(points)
    tracemalloc.start()
    labeller = fitting.fit(rows[:16_000], [Question(None, tuple(names))], Views(view, None)).labeller
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2e9
    tested = random.Random(0).sample(rows[16_000:], 50)
    beliefs = labeller.beliefs([row.text for row in tested])
    assert [(belief.best(labeller.questions[0]),) for belief in beliefs] == [row.codes for row in tested]
