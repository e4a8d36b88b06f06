"""Make the pairs of a phase: have a model draft real sentences, in rounds that survive a kill, and judge the drafts."""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from ctrl_ft.inference.loading import load_for_short_texts
from ctrl_ft.labelling import fitting
from ctrl_ft.labelling.encoder import Encoder
from ctrl_ft.labelling.encoder_files import open_encoder, open_entailment
from ctrl_ft.labelling.entailment import Entailment
from ctrl_ft.labelling.labeller import Labeller
from ctrl_ft.labelling.middle_layer import MiddleLayer
from ctrl_ft.labelling.questions import questions_of
from ctrl_ft.messages import console
from ctrl_ft.recovery import signals
from ctrl_ft.rewriting import pairing, rewriter, segments
from ctrl_ft.rewriting.judging import Candidate, Judge
from ctrl_ft.rewriting.pairing import Drafted
from ctrl_ft.rewriting.pairs import Pair
from ctrl_ft.rewriting.sentences import Sentences, Task, is_for_the_report
from ctrl_ft.rewriting.teacher import Teacher
from ctrl_ft.runtime import process
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.storage.journal import Journal
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.weights.pretrained import Pretrained

_ROUND = 96  # Sentences, after which the drafts so far are saved.
_JUDGE_TOKENS = 12_000  # That the judge of drafts reads through the model, to be fitted.
_FEWEST_TO_HALVE = 200  # Sentences. With fewer, the judge of drafts needs them all.

Draft = Callable[[Sequence[Task]], list[list[str]]]  # Gives the drafts of each task.


class Lesson(NamedTuple):
    """What a phase trains on."""

    pairs: list[Pair]
    taught: Taught  # The model's, with what its rewrites must keep under each code.

    def write(self, path: Path) -> None:
        files.write_json(path, {"pairs": self.pairs, "taught": dataclasses.asdict(self.taught)})

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = files.read_json(path)
        pairs = [Pair(source, tuple(codes), rewrite) for source, codes, rewrite in stored["pairs"]]
        return cls(pairs, Taught.from_json(stored["taught"]))


def free_memory() -> None:
    """Give back the memory of a model that is no longer in use. Its graphs are in reference cycles."""
    gc.collect()
    process.keep_freed_memory(False)
    process.return_freed_memory()


def by_the_teacher(prepared: Prepared, teacher: Pretrained, sentences: Sentences) -> Draft:
    """Load the teacher, and return a function that has it draft each task once."""
    engine = load_for_short_texts(teacher, _hardware(prepared))
    return Teacher(teacher, engine.finish, prepared.start.codes, sentences.rows).drafts


def by_the_student(prepared: Prepared, student: Pretrained) -> Draft:
    """Load the model that is learning to rewrite, and return a function that samples several drafts of each task."""
    engine = load_for_short_texts(student, _hardware(prepared))
    count = prepared.resolved.recipe.student_drafts
    sampling = config.Rewording(temperature=rewriter.RETRY_TEMPERATURE, seed=prepared.resolved.data.seed % 2**31)

    def drafts(tasks: Sequence[Task]) -> list[list[str]]:
        asked = [(task.sentence, task.new) for task in tasks for _ in range(count)]
        requests = rewriter.generate_rewrites(student, engine.finish, asked, sampling)
        return [
            [segments.on_one_line(each.text) for each in requests[at : at + count] if each.finish_reason == "stop"]
            for at in range(0, len(requests), count)
        ]

    return drafts


def _hardware(prepared: Prepared) -> config.Hardware:
    return config.Hardware(**prepared.resolved.settings.only(config.Hardware))


def drafted(prepared: Prepared, journal: Journal, tasks: Sequence[Task], load: Callable[[], Draft]) -> list[Drafted]:
    """Each task with its drafts. Those that the journal lacks are generated, by the model that `load` loads."""
    done = [drafts for of_a_round in journal for drafts in of_a_round]
    if len(done) < len(tasks):
        draft = load()
        with console.progress("Drafting", len(tasks), len(done)) as show:
            while len(done) < len(tasks):
                of_a_round = draft(tasks[len(done) : len(done) + _ROUND])
                journal.append(of_a_round)
                done += of_a_round
                show(len(done), f"{len(done):,} of {len(tasks):,} sentences")
                signals.beat(prepared.resolved.plan.placement.kind)
        del draft
        free_memory()
    return list(zip(tasks, done, strict=True))


def _views(prepared: Prepared, model: Pretrained) -> fitting.Views:
    settings = prepared.resolved.settings
    encoder = open_encoder(settings.encoder, base_is_pretrained=prepared.base.name != config.SCRATCH)
    return fitting.Views(encoder, MiddleLayer(model, settings), _JUDGE_TOKENS)


def _labeller(prepared: Prepared, model: Pretrained, sentences: Sentences) -> Labeller:
    """Fit a labeller to half of the sentences. The other half is left for the report's judge."""
    rows = sentences.rows
    if len(rows) >= _FEWEST_TO_HALVE:
        rows = [row for row in rows if not is_for_the_report(row.text)]
    return fitting.fit(rows, questions_of(model), _views(prepared, model)).labeller


def _measured(
    prepared: Prepared, rewrites: Sequence[Candidate], encoder: Encoder | None, entailment: Entailment | None
) -> Taught:
    """Find from some successful rewrites which codes are about style, and which entailments hold under each."""
    start = prepared.start.with_rewriting()
    style_codes = tuple(sorted(pairing.style_codes(start.codes, rewrites, encoder)))
    taught = dataclasses.replace(start.taught, style_codes=style_codes, adds_nothing=(), omits_nothing=())
    if not entailment:
        return taught
    return dataclasses.replace(
        taught,
        adds_nothing=pairing.entailing_codes(style_codes, rewrites, entailment, Candidate.forwards),
        omits_nothing=pairing.entailing_codes(style_codes, rewrites, entailment, Candidate.backwards),
    )


def from_drafts(
    prepared: Prepared, model: Pretrained, sentences: Sentences, drafts: Sequence[Drafted], earlier: Lesson | None
) -> Lesson:
    """Judge drafts through `model`, and keep the good ones as pairs. The first lesson also measures what they keep."""
    with console.waiting("Judging the drafts"):
        labeller = _labeller(prepared, model, sentences)
        entailment = open_entailment() if labeller.encoder else None
        judge = Judge(labeller, earlier.taught if earlier else model.taught, entailment)
        if not earlier:
            judge.taught = _measured(prepared, pairing.successful(judge, drafts), labeller.encoder, entailment)
        return Lesson(pairing.pairs_from(judge, drafts), judge.taught)


def from_pairs(prepared: Prepared, model: Pretrained, pairs: list[Pair]) -> Lesson:
    """The lesson of pairs that the user has given."""
    rewrites = [Candidate(*pair) for pair in pairs]
    encoder = _views(prepared, model).encoder
    return Lesson(pairs, _measured(prepared, rewrites, encoder, open_entailment() if encoder else None))
