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


def _tf_idf(tokenizer: Callable[[str], list[str]]) -> TfidfVectorizer:
    return TfidfVectorizer(sublinear_tf=True, preprocessor=words.folded, tokenizer=tokenizer, token_pattern=None)


def classifier(texts: Sequence[str], labels: Sequence[str], words_only: bool = False) -> Any:
    """Runs of characters let it judge verse, code, and languages that are written without spaces."""
    features = [_tf_idf(words.split if words_only else words.tokens)]
    if not words_only:
        features.append(TfidfVectorizer(sublinear_tf=True, analyzer="char", ngram_range=(1, 3), lowercase=False))
    pipeline = make_pipeline(make_union(*features), LogisticRegression(class_weight="balanced", max_iter=500))
    # A tenth of the default regularization, given as weights because its own argument differs between versions.
    return pipeline.fit(texts, labels, logisticregression__sample_weight=[10.0] * len(labels))


def _lengths(texts: Sequence[str]) -> np.ndarray:
    counts = np.array([[len(words.split(text)), len(text)] for text in texts], float)
    return np.hstack([counts, 10 * np.log1p(counts)])


def separability(texts: Sequence[str], others: Sequence[str]) -> float:
    """The cross-validated AUC of a classifier of characters and length. At 0.5 it cannot tell the two apart."""
    characters = TfidfVectorizer(sublinear_tf=True, analyzer="char", ngram_range=(1, 3), lowercase=False)
    features = make_union(characters, make_pipeline(FunctionTransformer(_lengths), StandardScaler()))
    labels, folds = [1] * len(texts) + [0] * len(others), StratifiedKFold(5, shuffle=True, random_state=0)
    pipeline = make_pipeline(features, LogisticRegression(max_iter=500))
    return float(
        cross_val_score(
            pipeline, [f" {text}" for text in (*texts, *others)], labels, scoring="roc_auc", cv=folds
        ).mean()
    )


def regressor(texts: Sequence[str], values: Sequence[float]) -> Any:
    features = make_union(_tf_idf(words.tokens), FunctionTransformer(_lengths))
    return make_pipeline(features, Ridge(3.0, tol=1e-8)).fit(texts, values)
