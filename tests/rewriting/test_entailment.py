"""The checks of a rewrite's meaning, with the real entailment model."""

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.labelling import storing
from ctrl_ft.labelling.labeller import EVEN, LinearLabeller
from ctrl_ft.rewriting import pairing
from ctrl_ft.rewriting.judging import Candidate, Judge
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights.opening import open_model
from tests.labelling.encoders import write_encoder
from tests.rewriting.test_choosing import OLD, ByOneWord
from tests.support import TINY

pytestmark = pytest.mark.slow

SOURCE = "I will sell the old boat and the red nets at the market."
SAME = "I shall sell the old boat and the red nets at the market."
ADDS = "I shall sell the old boat and the red nets at the market to a rich widow."
OMITS = "I shall sell the old boat at the market."


@pytest.mark.parametrize(
    ("demands", "passing"),
    [
        ({}, [SAME, ADDS, OMITS]),
        ({"adds_nothing": OLD}, [SAME, OMITS]),
        ({"omits_nothing": OLD}, [SAME, ADDS]),
        ({"adds_nothing": OLD, "omits_nothing": OLD}, [SAME]),
    ],
)
def test_a_rewrite_fails_by_the_entailments_that_its_code_demands(entailment, demands, passing):
    judge = Judge(ByOneWord(), Taught(style_codes=("old", "new"), **demands), entailment)
    texts = [SAME, ADDS, OMITS]
    verdicts = judge([Candidate(SOURCE, OLD, text) for text in texts])
    assert [text for text, verdict in zip(texts, verdicts, strict=True) if verdict.is_good] == passing


def test_a_style_whose_rewrites_usually_omit_something_may_do_so(entailment):
    written = {"short": [OMITS, OMITS, SAME], "long": [ADDS, ADDS, SAME], "old": [SAME, SAME, ADDS], "unseen": []}
    rewrites = [Candidate(SOURCE, (code,), text) for code, texts in written.items() for text in texts]
    assert pairing.entailing_codes(written, rewrites, entailment, Candidate.forwards) == ("short", "old")
    assert pairing.entailing_codes(written, rewrites, entailment, Candidate.backwards) == ("long", "old")


def test_the_entailment_model_travels_in_the_labellers_file(entailment):
    labeller = LinearLabeller(ByOneWord.questions, EVEN, EVEN, [], np.zeros(2), None, entailment)
    opened = storing.from_bytes(storing.to_bytes(labeller), None, "a model")
    same, adds, too_long = opened.entailment([(SOURCE, SAME), (SOURCE, ADDS), (SOURCE * 100, SAME * 100)])
    assert adds < 0.1 < 0.9 < same
    assert 0 <= too_long <= 1


@pytest.mark.parametrize("codes", [["default"], ["short", "brief"]], ids=["without a labeller", "with one"])
def test_a_run_measures_its_pairs_and_its_model_gets_the_entailment_model(entailment, codes, tmp_path):
    rows = [
        {"source": f"I sold {count} boats and a red net.", "text": f"I sold {count} boats.", "code": code}
        for count, code in enumerate(codes * 10, 2)
    ]
    encoder = write_encoder(tmp_path / "encoder", ["sold", "boats"])
    options = TINY | {"sequence_len": 64, "steps": 2, "rewrite_steps": 2, "labeller": True}
    run = api.train(**options, input=rows, prompt_column="source", encoder=encoder, output=tmp_path / "run")
    taught = open_model(str(run)).taught
    assert (taught.adds_nothing, taught.omits_nothing) == (tuple(sorted(codes)), ())
    assert api.load(run)._labeller.entailment.graph == entailment.graph
