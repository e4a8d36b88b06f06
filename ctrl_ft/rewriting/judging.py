"""Judge candidate rewrites: whether each has taken its codes, and has kept what it must of its source."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition
from ctrl_ft.labelling.encoder import Encoder
from ctrl_ft.labelling.entailment import Entailment
from ctrl_ft.labelling.labeller import EVEN, Belief, Labeller
from ctrl_ft.labelling.questions import ABSENT
from ctrl_ft.rewriting import content, edits
from ctrl_ft.text import words
from ctrl_ft.tokenizers.taught import Taught

TAKEN = 0.5  # The least probability of its codes in a rewrite.
SURE = 0.8  # A text with this probability surely has the codes. More counts for no more.
_LEAST_SIMILARITY = 0.6  # Of the encoder's embeddings, for a change of style.
_SAME_MEANING = 0.85  # A similarity that counts as much as any higher one, which a timid rewrite would have.
FOLLOWS = 0.5  # The least probability of entailment.
_FEW_WORDS = 4  # A rewrite may always change this many, however short the sentence.


class Candidate(NamedTuple):
    """A sentence, the codes that it is rewritten under, and one attempt at that."""

    source: str
    codes: Condition
    text: str

    def forwards(self) -> tuple[str, str]:
        """The premise and the hypothesis of an entailment that fails if the rewrite adds something."""
        return self.source, self.text

    def backwards(self) -> tuple[str, str]:
        """The premise and the hypothesis of an entailment that fails if the rewrite omits something."""
        return self.text, self.source


class Verdict(NamedTuple):
    """How good a candidate is."""

    probability: float  # Of the codes that were asked for.
    closeness: float  # To the source, from 0 to 1: in meaning for a change of style, and else in words.
    fault: str | None  # How it fails to keep the content.

    @property
    def is_good(self) -> bool:
        return not self.fault and self.probability >= TAKEN

    @property
    def rank(self) -> tuple[float, ...]:
        """A sort key, under which the better candidate is the greater."""
        return not self.fault, self.is_good, min(self.probability, SURE) * self.closeness**2


def similarities(encoder: Encoder | None, candidates: Sequence[Candidate]) -> list[float | None]:
    """The cosine between the embeddings of each candidate and its source, or None without an encoder."""
    if encoder is None or not candidates:
        return [None] * len(candidates)
    texts = list(dict.fromkeys(text for each in candidates for text in (each.source, each.text)))
    embedding_of = dict(zip(texts, encoder(texts), strict=True))
    return [float(embedding_of[each.source] @ embedding_of[each.text]) for each in candidates]


def _keeps_too_few_words(source: str, text: str) -> bool:
    length = max(len(words.split(source)), len(words.split(text)))
    changed = length * (1 - edits.share_kept(source, text))
    return changed > max(_FEW_WORDS, length / 2)


def _changed_column(columns: Mapping[str | None, Sequence[str]], before: Belief, after: Belief) -> str | None:
    """A fault that names the first of `columns` whose likeliest code a rewrite has lost, if there is one."""
    for column, names in columns.items():
        likeliest = max(names, key=before.probabilities.__getitem__)
        if after.probabilities[likeliest] < before.probabilities[likeliest] - TAKEN:
            return f"it changes the {column} too"
    return None


class Judge:
    """Judges by a labeller and its sentence encoder, and remembers what it has found of each text.

    A change to a code of style must keep the meaning, as far as `taught` says. Any other changes it, and must keep most
    of the words.
    """

    def __init__(self, labeller: Labeller, taught: Taught, entailment: Entailment | None) -> None:
        self._labeller = labeller
        self.taught = taught
        self._entailment = entailment
        self._beliefs: dict[str, Belief] = {}

    def _believed(self, texts: Sequence[str]) -> list[Belief]:
        new = [text for text in dict.fromkeys(texts) if text not in self._beliefs]
        self._beliefs.update(zip(new, self._labeller.beliefs(new, EVEN), strict=True))
        return [self._beliefs[text] for text in texts]

    def probabilities(self, asked: Sequence[tuple[str, Condition]]) -> list[float]:
        """The probability that each text has its codes."""
        beliefs = self._believed([text for text, _ in asked])
        return [self._labeller.probability(belief, codes) for belief, (_, codes) in zip(beliefs, asked, strict=True)]

    def _open_columns(self, codes: Condition) -> dict[str | None, list[str]]:
        """The codes of each column, other than one of numbers, that these codes say nothing about."""
        columns: dict[str | None, list[str]] = {}
        for question in self._labeller.questions:
            if not question.values:
                columns.setdefault(question.column, []).extend(code for code in question.options if code != ABSENT)
        return {column: names for column, names in columns.items() if set(names).isdisjoint(codes)}

    def _closeness_and_fault(self, candidate: Candidate, similarity: float | None) -> tuple[float, str | None]:
        source, codes, text = candidate
        is_style = set(codes).issubset(self.taught.style_codes or ())
        fault = content.changed_detail(source, text)
        if is_style:
            fault = fault or content.changed_negation(source, text) or content.changed_persons(source, text)
        if is_style and similarity is not None:
            if similarity < _LEAST_SIMILARITY:
                fault = fault or "it means something else"
            return min(max(similarity, 0), _SAME_MEANING), fault
        if _keeps_too_few_words(source, text) or not words.letters(text):
            fault = fault or "it keeps too little of the text"
        return edits.share_kept(source, text), fault

    def _entailed(self, candidates: Sequence[Candidate], verdicts: Sequence[Verdict]) -> list[Verdict]:
        """The verdicts after the checks of entailment. Those are slow, so only faultless candidates get them."""
        checked = list(verdicts)
        if not self._entailment:
            return checked
        checks = (
            (self.taught.adds_nothing, Candidate.forwards, "it says something that the text does not"),
            (self.taught.omits_nothing, Candidate.backwards, "it leaves out something that the text says"),
        )
        for codes, pair_of, fault in checks:
            asked = [
                at for at, each in enumerate(candidates) if set(each.codes) <= set(codes) and not checked[at].fault
            ]
            probabilities = self._entailment([pair_of(candidates[at]) for at in asked])
            for at, probability in zip(asked, probabilities, strict=True):
                closeness = checked[at].closeness * probability
                checked[at] = Verdict(checked[at].probability, closeness, None if probability >= FOLLOWS else fault)
        return checked

    def __call__(self, candidates: Sequence[Candidate]) -> list[Verdict]:
        """Judge each candidate. In each column that its codes leave open, it must keep the code of its source."""
        probabilities = self.probabilities([(each.text, each.codes) for each in candidates])
        self._believed([each.source for each in candidates if self._open_columns(each.codes)])
        cosines = similarities(self._labeller.encoder if self.taught.style_codes else None, candidates)
        verdicts = []
        for each, probability, similarity in zip(candidates, probabilities, cosines, strict=True):
            closeness, fault = self._closeness_and_fault(each, similarity)
            columns = self._open_columns(each.codes)
            if columns and not fault:
                fault = _changed_column(columns, self._beliefs[each.source], self._beliefs[each.text])
            verdicts.append(Verdict(probability, closeness, fault))
        return self._entailed(candidates, verdicts)
