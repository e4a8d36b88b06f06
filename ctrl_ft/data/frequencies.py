"""How often each code uses each token, from a sample of bounded size, so that more text takes no longer."""

import numpy as np

from ctrl_ft.data.records import TRAIN, Records

_SAMPLED_TOKENS = 2_000_000
_STRETCH = 512
_PRIOR_COUNT = 2  # Pulls the ratio of a rare token towards 1.


class Frequencies:
    def __init__(self, records: Records) -> None:
        count = max(4, min(400, _SAMPLED_TOKENS // _STRETCH // len(records.codes)))
        self.counts = {
            name: np.unique(np.concatenate(records.sample(TRAIN, name, count, _STRETCH)), return_counts=True)
            for name in records.codes
        }
        self._sizes = {name: counts.sum() for name, (_, counts) in self.counts.items()}
        # The last entry stays 0, and stands for every token beyond those seen.
        self.mean = np.zeros(2 + max(ids[-1] for ids, _ in self.counts.values()))
        for name, (ids, counts) in self.counts.items():
            self.mean[ids] += counts / self._sizes[name] / len(self.counts)

    def ratio(self, name: str, tokens: np.ndarray) -> np.ndarray:
        """How many times as frequent each token is under this code as under the average code."""
        ids, counts = self.counts[name]
        places = np.minimum(np.searchsorted(ids, tokens), len(ids) - 1)
        seen = np.where(ids[places] == tokens, counts[places], 0)
        expected = self.mean.take(tokens, mode="clip") * self._sizes[name]
        return np.asarray((seen + _PRIOR_COUNT) / (expected + _PRIOR_COUNT))
