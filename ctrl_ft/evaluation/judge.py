"""A classifier that has seen only real text, and knows nothing of the model that it judges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scipy.stats import binomtest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.pipeline import make_pipeline, make_union

TextsByCode = Mapping[str, Sequence[str]]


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
    low, high = binomtest(right, total).proportion_ci(method="wilson")
    return float(low), float(high)


def _labelled(texts: TextsByCode) -> tuple[list[str], list[str]]:
    return [text for of_code in texts.values() for text in of_code], [
        code for code, of_code in texts.items() for _ in of_code
    ]


def classifier(texts: Sequence[str], labels: Sequence[str], words_only: bool = False) -> Any:
    """Runs of characters let it judge verse, code, and languages that are written without spaces."""
    features = [TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+" if words_only else r"\w+|\S")]
    if not words_only:
        features.append(TfidfVectorizer(sublinear_tf=True, analyzer="char", ngram_range=(1, 3), lowercase=False))
    pipeline = make_pipeline(make_union(*features), LogisticRegression(class_weight="balanced", max_iter=500))
    # A tenth of the default regularization, given as weights because its own argument differs between versions.
    return pipeline.fit(texts, labels, logisticregression__sample_weight=[10.0] * len(labels))


class Judge:
    def __init__(self, real: TextsByCode, rivals: Sequence[Sequence[str]] = (), words_only: bool = False) -> None:
        """It has a classifier for each group of `rivals`. Without any, all the codes are one group."""
        self._codes, self._classifiers = list(real), dict[str, Any]()
        for names in rivals or [self._codes]:
            fitted = classifier(*_labelled({name: real[name] for name in names}), words_only)
            self._classifiers |= dict.fromkeys(names, fitted)

    def seen_as(self, code: str, texts: Sequence[str]) -> list[str]:
        """For each text, this code or one of its rivals."""
        return list(map(str, self._classifiers[code].predict(texts))) if texts else []

    def verdict(self, texts: TextsByCode) -> Verdict | None:
        _, asked = _labelled(texts)
        if not asked:
            return None
        seen = [name for code, of_code in texts.items() for name in self.seen_as(code, of_code)]
        confusion = confusion_matrix(asked, seen, labels=self._codes)
        right = int(confusion.trace())
        return Verdict(right / len(asked), *wilson_interval(right, len(asked)), confusion.tolist())
