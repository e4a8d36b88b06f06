"""Do the codes steer? A judge that knows only the real text says which code each sample has, column by column."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ctrl_ft.evaluation.advice import Advice, Remedy
from ctrl_ft.evaluation.answers import Answer, Verdict, news_of
from ctrl_ft.evaluation.combinations import SEEN, UNSEEN, Joint
from ctrl_ft.evaluation.judge import Judge, Score, TextsByCode
from ctrl_ft.evaluation.rates import Rate
from ctrl_ft.evaluation.samples import Sample, texts_by_code
from ctrl_ft.evaluation.trial import Trial

QUESTION = "Do the codes steer?"

_STEERS = 0.8  # The score at which codes count as steering, unless real text is shown to score less.
_FEWEST_SAMPLES = 5  # For each code, to say anything.
_FEW_TOKENS = 10_000  # A code with less training text needs more text sooner than more steps.
_RETESTED_TEXTS = 2000  # Of a column, where held-out texts are too few to show that its codes differ.
_ENOUGH_REAL_TEXTS = 200  # To say that a judge which finds no difference had the chance to.
_NO_DIFFERENCE = 0.1  # Real text that scores less than this over chance does not differ by its codes.


@dataclass(frozen=True)
class CodeSteering:
    right: Rate
    mistaken_for: str  # The competing code that the judge saw most often in its samples.
    is_like_that_code: bool  # Whether the judge often confuses their real texts too.
    has_little_text: bool


@dataclass(frozen=True)
class Column:
    name: str | None  # None for codes that come from no column of a table with several.
    codes: list[str]
    is_numeric: bool
    samples: Score
    real: Score  # Of real texts that the judge did not learn from.
    empty: int  # Samples without any text, which are not judged.
    by_code: dict[str, CodeSteering]  # Empty for a column of numbers.
    twins: dict[str, str]  # The codes that have mostly the same text as another, with that other.

    @property
    def bar(self) -> float:
        """The score that samples must reach. Real text lowers it only if the judge is shown to beat chance on it."""
        if self.real.low <= self.real.chance:
            return _STEERS
        return min(_STEERS, self.real.high)

    @property
    def is_absent_from_real_text(self) -> bool:
        """Whether real texts hardly differ by this column. Samples that seem to follow it repeat memorized noise."""
        # Samples that score high are believed unless real text is shown beyond doubt to be near chance.
        real = self.real.high if self.samples.share >= _STEERS else self.real.share
        return self.real.texts >= _ENOUGH_REAL_TEXTS and real < self.real.chance + _NO_DIFFERENCE

    @property
    def weak_codes(self) -> list[str]:
        """The codes that are shown to be under the bar."""
        return [name for name, code in self.by_code.items() if code.right.interval[1] < self.bar]

    @property
    def verdict(self) -> Verdict:
        if self.is_absent_from_real_text:
            return "No"
        if self.samples.texts < _FEWEST_SAMPLES * len(self.codes):
            return "Cannot tell"
        if self.samples.low <= self.samples.chance:
            return "Cannot tell" if self.samples.high >= _STEERS else "No"
        return "Partly" if self.samples.share < self.bar or self.weak_codes else "Yes"


def _real_score(judge: Judge, trial: Trial, names: Sequence[str]) -> Score:
    """The judge's score on held-out text. If that may be chance, a judge of half the real texts scores the rest."""
    held_out = judge.score({name: trial.held_texts[name] for name in names})
    most = _RETESTED_TEXTS // len(names)
    distinct = {name: list(dict.fromkeys(trial.for_the_judge[name]))[:most] for name in names}
    if held_out.low > held_out.chance + _NO_DIFFERENCE or sum(map(len, distinct.values())) < 2 * _ENOUGH_REAL_TEXTS:
        return held_out
    learned = {name: texts[::2] for name, texts in distinct.items()}
    known = {text for texts in learned.values() for text in texts}
    unseen = {name: [text for text in texts[1::2] if text not in known] for name, texts in distinct.items()}
    return judge.refitted(learned).score(unseen)


def _twins(real: TextsByCode) -> dict[str, str]:
    distinct = {name: set(texts) for name, texts in real.items()}
    return {
        name: other
        for name, own in distinct.items()
        for other, theirs in distinct.items()
        if other != name and 2 * len(own & theirs) > len(own)
    }


def _of_code(judge: Judge, trial: Trial, name: str, texts: Sequence[str]) -> CodeSteering:
    seen = judge.seen_as(name, texts)
    rival = max(trial.others(name), key=seen.count)
    seen_in_real = judge.seen_as(name, trial.held_texts[name])
    training = trial.text.training.get(name)
    return CodeSteering(
        right=Rate(seen.count(name), len(seen)),
        mistaken_for=rival,
        is_like_that_code=2 * seen_in_real.count(rival) > seen_in_real.count(name),
        has_little_text=training is not None and training.codes[name].tokens < _FEW_TOKENS,
    )


def measure(judge: Judge, trial: Trial, samples: Sequence[Sample], values: Mapping[str, float]) -> list[Column]:
    """Score the samples of each column. `values` has the number of each code that is one."""
    columns = []
    for column, names in trial.competing.items():
        texts = texts_by_code(samples, names)
        is_numeric = names[0] in values
        score = judge.score(texts)
        columns.append(
            Column(
                name=column,
                codes=names,
                is_numeric=is_numeric,
                samples=score,
                real=_real_score(judge, trial, names),
                empty=sum(sample.code in names for sample in samples) - score.texts,
                by_code={} if is_numeric else {name: _of_code(judge, trial, name, texts[name]) for name in names},
                twins={} if is_numeric else _twins({name: trial.for_the_judge[name] for name in names}),
            )
        )
    return columns


def _text(column: Column) -> str:
    score = column.samples
    if column.is_numeric:
        sentences = [f"Among {score.texts:,} samples, {score} of the pairs are in the order that was asked for."]
    else:
        sentences = [f"{score} of {score.texts:,} samples match their code."]
    if column.real.texts:
        sentences.append(f"Chance is {score.chance:.0%}, and real text gets {column.real.share:.0%}.")
    else:
        sentences.append(f"Chance is {score.chance:.0%}.")
    if column.empty:
        sentences.append(f"{column.empty:,} more samples were empty, and are not judged.")
    return " ".join(sentences)


def _advice_on_a_code(name: str, code: CodeSteering) -> Advice:
    finding = f"Only {code.right} samples of {name} match it"
    if code.is_like_that_code:
        return Advice(f"{finding}, and even its real text often passes for {code.mistaken_for}.", Remedy.CHECK_LABELS)
    if code.has_little_text:
        return Advice(f"{finding}, and it has little text.", Remedy.MORE_TEXT)
    return Advice(f"{finding}, and others pass for {code.mistaken_for}.", Remedy.MORE_STEPS)


def _advice(column: Column, gist: str) -> Iterator[Advice]:
    for name, other in column.twins.items():
        yield Advice(f"{name} has the same text as {other}, so no model can tell them apart.", Remedy.CHECK_LABELS)
    if column.twins or column.verdict == "Yes":
        return
    if column.is_absent_from_real_text:
        yield Advice(f"{gist} Even real texts hardly differ by their codes.", Remedy.CHECK_LABELS)
    elif column.verdict == "Cannot tell":
        yield Advice(gist, Remedy.MORE_SAMPLES)
    elif column.weak_codes:
        yield from (_advice_on_a_code(name, column.by_code[name]) for name in column.weak_codes)
    else:
        yield Advice(gist, Remedy.MORE_STEPS)


def _gist(verdict: Verdict, column: str | None) -> str:
    if column is None:
        subject, steer, do = "The codes", "steer", "do"
    else:
        subject, steer, do = f"The column {column}", "steers", "does"
    return {
        "Yes": f"{subject} {steer}.",
        "Partly": f"{subject} {steer} only in part.",
        "No": f"{subject} {do} not steer.",
        "Cannot tell": f"{subject} had too few samples to judge.",
    }[verdict]


def _answer_on(column: Column, is_alone: bool, overused: Sequence[str]) -> Answer:
    verdict = column.verdict
    gist = _gist(verdict, column.name)
    advice = tuple(_advice(column, gist))
    is_inflated = column.samples.share > column.real.share and not set(column.codes).isdisjoint(overused)
    if verdict == "Yes" and is_inflated:
        verdict = "Partly"
        gist = f"{gist.removesuffix('.')}, but by overusing some words."
    own_question = f"Does {column.name} steer?" if column.name else "Do the other codes steer?"
    question = QUESTION if is_alone else own_question
    return Answer(question, verdict, news_of(verdict), f"{gist} {_text(column)}", gist, advice)


def _advice_on_combinations(joints: Mapping[str, Joint]) -> Iterator[Advice]:
    seen, unseen = joints.get(SEEN), joints.get(UNSEEN)
    if seen and unseen and unseen.high < seen.low:
        problem = (
            f"Combinations that training never held steer less well: {unseen.all_correct:.0%} have every code right, "
            f"against {seen.all_correct:.0%}."
        )
        yield Advice(problem, Remedy.MORE_GUIDANCE)


def answers(columns: Sequence[Column], joints: Mapping[str, Joint], overused: Sequence[str]) -> list[Answer]:
    """The answer for all codes, and then one for each of several columns. `overused` codes repeat a few words."""
    if not columns:
        text = "There is only one code, and so nothing to tell it from. Train with two codes or more to test this."
        return [Answer(QUESTION, "Not tested", "unknown", text)]
    each = [_answer_on(column, len(columns) == 1, overused) for column in columns]
    if len(each) == 1:
        return each
    verdicts = {answer.verdict for answer in each}
    verdict: Verdict = "Partly"
    if verdicts <= {"Yes", "Cannot tell"}:
        verdict = "Yes" if verdicts == {"Yes"} else "Cannot tell"
    elif verdicts == {"No"}:
        verdict = "No"
    text = " ".join(answer.gist for answer in each)
    advice = tuple(_advice_on_combinations(joints))
    if advice and verdict == "Yes":
        return [Answer(QUESTION, "Partly", "mixed", f"{text} {advice[0].problem}", advice[0].problem, advice), *each]
    return [Answer(QUESTION, verdict, news_of(verdict), text, advice=advice), *each]
