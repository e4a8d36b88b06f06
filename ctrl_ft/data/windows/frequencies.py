"""How often each code uses each token, from a sample of bounded size, so that more text takes no longer."""

import numpy as np

from ctrl_ft.data.records.store import TRAIN, Records

_SAMPLED_TOKENS = 2_000_000
_STRETCH = 512
_PRIOR_COUNT = 2  # Pulls the ratio of a rare token towards 1.


class Frequencies:
    """Codes are compared within their column.

    A token tells only of the column that it says most about. Otherwise, if no restaurant review were negative,
    "food" would pass for a word of praise.
    """

    def __init__(self, records: Records) -> None:
        count = max(4, min(400, _SAMPLED_TOKENS // _STRETCH // len(records.codes)))
        samples = ((name, records.sample(TRAIN, name, count, _STRETCH)) for name in records.codes)
        self.counts = {
            name: np.unique(np.concatenate([piece.tokens for piece in pieces]), return_counts=True)
            for name, pieces in samples
        }
        self._sizes = {name: counts.sum() for name, (_, counts) in self.counts.items()}
        self.rivals = {name: names for names in records.rivals for name in names}
        self._column = {name: column for column, names in enumerate(records.rivals) for name in names}
        # The last entry stays 0, and stands for every token beyond those seen.
        self._means = np.zeros((len(records.rivals), 2 + max(ids[-1] for ids, _ in self.counts.values())))
        for name, (ids, counts) in self.counts.items():
            self.mean_beside(name)[ids] += counts / self._sizes[name] / len(self.rivals[name])
        self.mean = self._means.mean(axis=0)

        information = np.zeros_like(self._means)
        for name, (ids, counts) in self.counts.items():
            share = counts / self._sizes[name]
            gain = share * np.log(share / self.mean_beside(name)[ids])
            information[self._column[name], ids] += gain / len(self.rivals[name])
        self._tells_of = information.argmax(axis=0)

    def mean_beside(self, name: str) -> np.ndarray:
        """The frequency of each token under the average code of this one's column."""
        return np.asarray(self._means[self._column[name]])

    def can_tell(self, name: str, tokens: np.ndarray) -> np.ndarray:
        return np.asarray(self._tells_of.take(tokens, mode="clip") == self._column[name])

    def ratio(self, name: str, tokens: np.ndarray, were_counted: bool = False) -> np.ndarray:
        """How many times as frequent each token is under this code as under the average one.

        If they `were_counted`, each is left out of its own count, and so stands for a token of new text.
        """
        ids, counts = self.counts[name]
        places = np.minimum(np.searchsorted(ids, tokens), len(ids) - 1)
        seen = np.where(ids[places] == tokens, counts[places], 0)
        expected = self.mean_beside(name).take(tokens, mode="clip") * self._sizes[name]
        own = np.minimum(seen, were_counted)
        seen, expected = seen - own, expected - own / len(self.rivals[name])
        return np.where(self.can_tell(name, tokens), (seen + _PRIOR_COUNT) / (expected + _PRIOR_COUNT), 1)
