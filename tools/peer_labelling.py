"""The usual recipe for labelling a table: all-MiniLM-L6-v2 in sentence-transformers, with logistic regression.

    python tools/peer_labelling.py fit TRAINING.csv CLASSIFIERS
    python tools/peer_labelling.py label INPUT.csv CLASSIFIERS OUTPUT.csv

There is a classifier for each of two strengths of regularization, so that the better can be taken.
"""

import csv
import pickle
import sys
from pathlib import Path

from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression


def main(command: str, table: str, stored: str, output: str = "") -> None:
    with open(table, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", local_files_only=command == "label")
    embeddings = encoder.encode([row["text"] for row in rows])
    if command == "fit":
        codes = [row["code"] for row in rows]
        fitted = {c: LogisticRegression(C=c, max_iter=1000).fit(embeddings, codes) for c in (1, 10)}
        Path(stored).write_bytes(pickle.dumps(fitted))
        return
    for c, classifier in pickle.loads(Path(stored).read_bytes()).items():
        for row, shares in zip(rows, classifier.predict_proba(embeddings), strict=True):
            row |= {f"predicted_{c}": classifier.classes_[shares.argmax()], f"probability_{c}": shares.max()}
    with open(output, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
