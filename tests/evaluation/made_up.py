"""Made-up records, samples and base models, on which the report's logic is tested without training."""

import dataclasses
from pathlib import Path

import numpy as np

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.evaluation.samples import Sample
from ctrl_ft.evaluation.texts import RealText
from ctrl_ft.evaluation.trial import NO_CUE
from ctrl_ft.recovery.lineage import Lineage
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from tests.support import random_model

BYTES = HuggingFaceTokenizer.of_bytes()


def real_text(folder: Path, input, **options) -> RealText:
    if isinstance(input, list) and isinstance(input[0], str):
        input = {"A": api.Texts(input)}
    api.build_records(input=input, model="scratch", output=folder, **options)
    records = Records(folder)
    by_code = dict.fromkeys(records.codes, records)
    return RealText(by_code, by_code, Lineage([records]))


def as_samples(texts, code="A"):
    return [Sample(code, NO_CUE, text) for text in texts]


@dataclasses.dataclass
class Reciter:
    """In place of an engine. It continues the `known` texts, and their letters cost it nothing. Others cost 2 nats."""

    known: tuple[str, ...] = ()
    source = random_model(context=512)

    def score(self, asked):
        texts = [BYTES.decode(ids) for _, ids in asked]
        for phrase in self.known:
            texts = [text.replace(phrase, "") for text in texts]
        return np.array([-2.0 * len(text) for text in texts])

    def finish(self, requests, title=None):
        for request in requests:
            rests = [text.removeprefix(request.prompt) for text in self.known if text.startswith(request.prompt)]
            request.finish([*rests, "someone"][0][: request.settings.max_tokens], "stop")
