"""Linear models of words and characters, which are fitted in seconds and know nothing of any language model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from ctrl_ft.text import words


def _character_tf_idf() -> TfidfVectorizer:
    return TfidfVectorizer(sublinear_tf=True, analyzer="char", ngram_range=(1, 3), lowercase=False)


def _tf_idf(tokenizer: Callable[[str], list[str]]) -> TfidfVectorizer:
    return TfidfVectorizer(sublinear_tf=True, preprocessor=words.folded, tokenizer=tokenizer, token_pattern=None)


def classifier(texts: Sequence[str], labels: Sequence[str], words_only: bool = False) -> Any:
    """Fit a logistic regression on TF-IDF features that predicts a text's label, and return the pipeline.

    Unless `words_only`, it also reads punctuation and character n-grams. Those let it judge verse, code, and
    languages that are written without spaces.
    """
    features = [_tf_idf(words.split)] if words_only else [_tf_idf(words.tokens), _character_tf_idf()]
    pipeline = make_pipeline(make_union(*features), LogisticRegression(class_weight="balanced", max_iter=500))
    # A tenth of the default regularization, given as weights because its own argument differs between versions.
    return pipeline.fit(texts, labels, logisticregression__sample_weight=[10.0] * len(labels))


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


def regressor(texts: Sequence[str], values: Sequence[float]) -> Any:
    """Fit a ridge regression that predicts a number from a text's words and length, and return the pipeline."""
    features = make_union(_tf_idf(words.tokens), FunctionTransformer(_lengths))
    return make_pipeline(features, Ridge(3.0, tol=1e-8)).fit(texts, values)
