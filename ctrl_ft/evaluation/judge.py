"""A classifier that has seen only real text, and knows nothing of the model that it judges."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.pipeline import make_pipeline, make_union

Texts = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Verdict:
    accuracy: float
    low: float
    high: float
    confusion: list[list[int]]  # Rows are the codes asked for, and columns those that the judge saw.

    def of_code(self, index: int) -> float | None:
        row = self.confusion[index]
        return row[index] / sum(row) if sum(row) else None


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% confidence interval of a share, which holds near 0 and 1 too."""
    z = 1.959964
    centre, spread = right + z * z / 2, z * math.sqrt(right * (total - right) / total + z * z / 4)
    return max(0.0, (centre - spread) / (total + z * z)), min(1.0, (centre + spread) / (total + z * z))


def _labelled(texts: Texts) -> tuple[list[str], list[str]]:
    return [text for own in texts.values() for text in own], [code for code, own in texts.items() for _ in own]


class Judge:
    def __init__(self, real: Texts, words_only: bool = False) -> None:
        """Runs of characters let it judge verse, code, and languages that are written without spaces."""
        self._codes = list(real)
        features = [TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+" if words_only else r"\w+|\S")]
        if not words_only:
            features.append(TfidfVectorizer(sublinear_tf=True, analyzer="char", ngram_range=(1, 3), lowercase=False))
        samples, labels = _labelled(real)
        regression = LogisticRegression(class_weight="balanced", max_iter=500)
        self._classifier = make_pipeline(make_union(*features), regression)
        # A tenth of the default regularization, given as weights because its own argument differs between versions.
        self._classifier.fit(samples, labels, logisticregression__sample_weight=[10.0] * len(labels))

    def verdict(self, texts: Texts) -> Verdict | None:
        samples, asked = _labelled(texts)
        if not samples:
            return None
        confusion = confusion_matrix(asked, self._classifier.predict(samples), labels=self._codes)
        right = int(confusion.trace())
        return Verdict(right / len(asked), *wilson_interval(right, len(asked)), confusion.tolist())
