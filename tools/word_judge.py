"""A judge of steering for the benchmarks, which shares no view of a text with the product's own."""

from collections.abc import Sequence

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from ctrl_ft.evaluation.judge import Judge, TextsByCode
from ctrl_ft.text import words


class WordJudge(Judge):
    """Logistic regression on the TF-IDF of words."""

    def __init__(self, real: TextsByCode) -> None:
        self._codes = list(real)
        tf_idf = TfidfVectorizer(
            sublinear_tf=True, preprocessor=words.folded, tokenizer=words.split, token_pattern=None
        )
        self._pipeline = make_pipeline(tf_idf, LogisticRegression(C=10, class_weight="balanced", max_iter=500))
        texts = [text for of_code in real.values() for text in of_code]
        self._pipeline.fit(texts, [code for code, of_code in real.items() for _ in of_code])

    def seen_as(self, code: str, texts: Sequence[str]) -> list[str]:
        return list(map(str, self._pipeline.predict(texts))) if texts else []
