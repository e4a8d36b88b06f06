"""Weigh the left-out scores of several regressions, so that together they give calibrated answers to a question."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, nnls
from scipy.special import log_softmax, softmax


class Calibration(NamedTuple):
    """The answer to a question is `scores @ mixture + bias`: logits under an even prior, or a number."""

    mixture: np.ndarray  # [regressions]
    bias: np.ndarray  # [outputs]
    quality: float  # On the left-out rows: the accuracy, or for a number the share of its variance that is explained.
    typical: Sequence[float] = ()  # For each option, its median probability in its own rows, under an even prior.


def for_a_choice(scores: np.ndarray, answers: np.ndarray, shares: np.ndarray) -> Calibration:
    """Calibrate `[rows, options, regressions]` scores by the likelihood of the rows' answers.

    `shares` are those that the options had among the regressions' rows. Least squares shrinks a rare option's scores,
    so their logarithms get a weight of their own.
    """
    rows, options, _ = scores.shape
    log_shares = np.log(shares)
    inputs = np.concatenate([scores, np.broadcast_to(log_shares[:, None], (rows, options, 1))], axis=2, dtype="f")
    # Platt's smoothing. Without it, the weights of rows that are all classified rightly would grow without end.
    smoothing = 2 / (rows + 2)
    of_answers = inputs[np.arange(rows), answers].sum(axis=0)
    wanted = (1 - smoothing) * of_answers + smoothing * inputs.mean(axis=1).sum(axis=0)
    flat = inputs.reshape(rows * options, -1)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (flat @ weights.astype("f")).reshape(rows, options)
        log_probabilities = log_softmax(logits, axis=1)
        log_partition = (logits[:, 0] - log_probabilities[:, 0]).sum(dtype=float)
        expected = np.exp(log_probabilities).ravel() @ flat
        return (log_partition - wanted @ weights) / rows, (expected - wanted).astype(float) / rows

    count = inputs.shape[2]
    weights = minimize(loss_and_gradient, np.ones(count), jac=True, bounds=[(0, None)] * count).x
    logits = inputs @ weights
    accuracy = np.mean(logits.argmax(axis=1) == answers)
    of_own_options = softmax(logits - log_shares, axis=1)[np.arange(rows), answers]
    by_option = [of_own_options[answers == option] for option in range(options)]
    typical = [float(np.median(own if len(own) else of_own_options)) for own in by_option]
    return Calibration(weights[:-1], (weights[-1] - 1) * log_shares, float(accuracy), typical)


def for_a_number(scores: np.ndarray, values: np.ndarray) -> Calibration:
    """Calibrate `[rows, regressions]` scores by non-negative least squares against the rows' values."""
    centres = scores.mean(axis=0)
    deviations = values - values.mean()
    mixture, residual = nnls(scores - centres, deviations)
    explained = 1 - residual**2 / max(deviations @ deviations, 1e-12)
    return Calibration(mixture, np.array([values.mean() - centres @ mixture]), float(explained))
