"""Which sentences are rewritten, which drafts become pairs, and which codes are about style."""

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.labelling.labeller import EVEN, Labeller
from ctrl_ft.labelling.questions import Question
from ctrl_ft.rewriting import pairing
from ctrl_ft.rewriting.judging import Candidate, Judge, Verdict
from ctrl_ft.rewriting.pairs import Pair
from ctrl_ft.rewriting.rewriter import Choice, _assembled, _to_rewrite
from ctrl_ft.rewriting.sentences import Task
from ctrl_ft.tokenizers.taught import Taught

OLD, NEW = ("old",), ("new",)
STYLES = Taught(style_codes=("old", "new"))


class ByOneWord(Labeller):
    """A text is old if it has "shall"."""

    questions, training_odds, typical = [Question(None, ("old", "new"))], EVEN, EVEN

    def scores(self, texts):
        return np.array([[3, 0] if "shall" in text else [0, 3] for text in texts], float), np.zeros(len(texts), bool)


def test_a_lost_negation_is_a_fault_only_in_a_change_of_style():
    candidate = Candidate("I won't marry yet", OLD, "I shall marry thee")
    assert Judge(ByOneWord(), STYLES, None)([candidate])[0].fault == "it drops a negation"
    assert Judge(ByOneWord(), Taught(), None)([candidate])[0].is_good


def test_the_best_draft_is_the_source_of_the_real_sentence():
    task = Task("I will go to Rome.", NEW, OLD)
    drafts = ["I will go to Rome!", "I shall go to Paris.", "Thither shall I go, Rome.", "I shall go to Rome."]
    timid = Task("We will see it.", NEW, OLD), ["We will view it."]
    pairs = pairing.pairs_from(Judge(ByOneWord(), Taught(), None), [(task, drafts), timid])
    assert pairs == [Pair(drafts[-1], NEW, task.sentence), Pair(task.sentence, OLD, drafts[-1])]


def test_codes_are_about_style_unless_their_rewrites_often_change_a_negation():
    codes = Codes({"old": (1,), "new": (2,)})
    kept = [Candidate("I will not go.", OLD, "I shall not go.")] * 9
    turned = Candidate("It is good.", OLD, "It is not good.")
    assert pairing.style_codes(codes, [*kept, turned], None) == ["old", "new"]
    assert pairing.style_codes(codes, [*kept, turned, turned, turned], None) == []


def test_a_greeting_and_a_sentence_that_shows_no_code_stay():
    probabilities = {"We sat by the window.": 0.4, "The food was awful.": 0.02, "Kind regards,": 0.1}
    asked = {(sentence, NEW): probability for sentence, probability in probabilities.items()}
    assert _to_rewrite(list(asked), asked) == [("The food was awful.", NEW)]
    assert _to_rewrite([("Kind regards,", NEW)], asked) == [("Kind regards,", NEW)]


def test_a_rewrite_lists_every_fault_with_its_sentence():
    faults = {"It is 7.": "it drops 7", "Fine.": None, "It is 9.": "it drops 9"}
    chosen = {sentence: Choice("Alas.", Verdict(0.1, 0, fault)) for sentence, fault in faults.items()}
    rewrite = _assembled("- It is 7. Fine.<br>It is 9. Bye", ("sad",), chosen)
    assert rewrite.text == "- Alas. Alas.<br>Alas. Bye"
    assert rewrite.faults == [("It is 7.", "it drops 7"), ("It is 9.", "it drops 9"), (None, "it does not read as sad")]
    assert rewrite.fault == "it drops 7"
