"""How often each code uses each token, from a sample of bounded size, so that more text takes no longer."""

import numpy as np

from ctrl_ft.data.records.store import TRAIN, Records

_SAMPLED_TOKENS = 2_000_000
_STRETCH = 512
_PRIOR_COUNT = 2  # Pulls the ratio of a rare token towards 1.


def _count_tokens(records: Records) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each code, the sorted token ids in a sample of its training text, and how often each occurs."""
    stretches = max(4, min(400, _SAMPLED_TOKENS // _STRETCH // len(records.codes)))
    counts = {}
    for name in records.codes:
        pieces = records.sample(TRAIN, name, stretches, _STRETCH)
        counts[name] = np.unique(np.concatenate([piece.tokens for piece in pieces]), return_counts=True)
    return counts


class Frequencies:
    """Token frequencies under each code, compared with those under the other codes of its column.

    A token is evidence only for the column that it says most about. Otherwise, if no restaurant review were negative,
    "food" would pass for a word of praise.
    """

    def __init__(self, records: Records) -> None:
        self.counts = _count_tokens(records)
        self._sizes = {name: counts.sum() for name, (_, counts) in self.counts.items()}
        self.competing = {name: names for names in records.competing for name in names}  # Its column, itself included.
        self._column = {name: column for column, names in enumerate(records.competing) for name in names}
        highest_id = max(ids[-1] for ids, _ in self.counts.values())
        # The last entry stays 0, and stands for every token beyond those seen.
        self._means = np.zeros((len(records.competing), highest_id + 2))
        for name, (ids, counts) in self.counts.items():
            self._means[self._column[name], ids] += counts / self._sizes[name] / len(self.competing[name])
        self.mean = self._means.mean(axis=0)

        information = np.zeros_like(self._means)
        for name, (ids, counts) in self.counts.items():
            share = counts / self._sizes[name]
            gain = share * np.log(share / self.column_mean(name)[ids])
            information[self._column[name], ids] += gain / len(self.competing[name])
        self._best_column = information.argmax(axis=0)

    def column_mean(self, name: str) -> np.ndarray:
        """The frequency of each token id, averaged over the codes in this code's column."""
        return np.asarray(self._means[self._column[name]])

    def is_informative(self, name: str, tokens: np.ndarray) -> np.ndarray:
        """Whether each token says more about this code's column than about any other."""
        return np.asarray(self._best_column.take(tokens, mode="clip") == self._column[name])

    def ratio(self, name: str, tokens: np.ndarray, were_counted: bool = False) -> np.ndarray:
        """How many times as frequent each token is under this code as under the average code of its column.

        If the tokens `were_counted`, each is left out of its own count, and so stands for a token of new text.
        """
        ids, counts = self.counts[name]
        places = np.minimum(np.searchsorted(ids, tokens), len(ids) - 1)
        seen = np.where(ids[places] == tokens, counts[places], 0)
        expected = self.column_mean(name).take(tokens, mode="clip") * self._sizes[name]
        if were_counted:
            own = np.minimum(seen, 1)
            seen = seen - own
            expected = expected - own / len(self.competing[name])
        return np.where(self.is_informative(name, tokens), (seen + _PRIOR_COUNT) / (expected + _PRIOR_COUNT), 1)
