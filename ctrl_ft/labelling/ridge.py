"""Ridge regression, with the prediction for each training row as if that row had been left out."""

import numpy as np
import scipy.linalg
import scipy.sparse


class Ridge:
    """The ridge regression of sparse `[rows, outputs]` targets on `[rows, features]`, at one penalty."""

    def __init__(self, features: np.ndarray, gram: np.ndarray, targets: scipy.sparse.csr_array, penalty: float) -> None:
        """`gram` is `features.T @ features`, which the regressions at all penalties share."""
        self._features = features
        self._targets = targets
        cholesky = scipy.linalg.cholesky(gram + penalty * np.eye(len(gram)), lower=True)
        correlations = (targets.T @ features).T
        self.weights = scipy.linalg.cho_solve((cholesky, True), correlations).astype(np.float32)
        whitened = scipy.linalg.solve_triangular(cholesky.astype(np.float32), features.T, lower=True)
        self._leverages = np.einsum("fr,fr->r", whitened, whitened)

    def left_out(self, rows: slice) -> np.ndarray:
        """The `[rows, outputs]` predictions for these training rows, each by the regression on all the others.

        A row's fitted value is its leverage times its own target, plus the rest times this prediction.
        """
        leverages = self._leverages[rows, None]
        fitted = self._features[rows] @ self.weights
        return np.asarray((fitted - leverages * self._targets[rows].toarray()) / (1 - leverages))
