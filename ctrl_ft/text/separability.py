"""How easily two sets of texts are told apart by their characters and their lengths."""

from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from ctrl_ft.text import words


def _character_tf_idf() -> TfidfVectorizer:
    return TfidfVectorizer(sublinear_tf=True, analyzer="char", ngram_range=(1, 3), lowercase=False)


def _lengths(texts: Sequence[str]) -> np.ndarray:
    """Features of shape `[texts, 4]`: each text's length in words and in characters, and their scaled logarithms."""
    counts = np.array([[len(words.split(text)), len(text)] for text in texts], float)
    return np.hstack([counts, 10 * np.log1p(counts)])


def separability(texts: Sequence[str], others: Sequence[str]) -> float:
    """How well a classifier of character n-grams and length tells two sets of texts apart, as a cross-validated AUC.

    At 0.5 it cannot tell them apart, and at 1 it always can.
    """
    lengths = make_pipeline(FunctionTransformer(_lengths), StandardScaler())
    pipeline = make_pipeline(make_union(_character_tf_idf(), lengths), LogisticRegression(max_iter=500))
    inputs = [f" {text}" for text in (*texts, *others)]
    labels = [1] * len(texts) + [0] * len(others)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return float(cross_val_score(pipeline, inputs, labels, scoring="roc_auc", cv=folds).mean())
