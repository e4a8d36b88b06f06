"""Two phases that teach a model to rewrite a text under another code, from labelled texts and no pairs.

A teacher drafts real sentences under other codes, and the model learns to turn each draft back into its sentence. The
model then samples drafts of its own, and learns the best. If the text has pairs, it learns those alone.
"""

import abc
import collections
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.windows.window import Batch
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.recovery.run import Run
from ctrl_ft.rewriting import lessons
from ctrl_ft.rewriting.lessons import Lesson
from ctrl_ft.rewriting.pairs import Pair, window_of
from ctrl_ft.rewriting.sentences import Sentences, Task, given_pairs
from ctrl_ft.storage import files
from ctrl_ft.storage.journal import Journal
from ctrl_ft.training import recipe as recipes
from ctrl_ft.training import teachers
from ctrl_ft.training.phase import Validator
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.step import Step
from ctrl_ft.training.tuning import Tuning
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained

_LORA_RATE_SHARE = 1 / 5  # Of the tuning's learning rate. At that rate, adapters learn to invent and to drop details.
_CHOICE_RATE_SHARE = 1 / 2  # Of the first phase's learning rate. The second only refines.


def _folder(prepared: Prepared, model: Pretrained) -> Path:
    return prepared.run.rewriting / f"step-{model.history['steps']}-for-{prepared.resolved.rewrite_steps}"


def _sentences_of(prepared: Prepared) -> Sentences:
    start = prepared.start
    return Sentences(prepared.records, start.codes, start.tokenizer, prepared.resolved.data.sequence_len)


def _choice_steps(prepared: Prepared) -> int:
    return recipes.refining_steps(prepared.records, prepared.resolved.rewrite_steps)


def _require_the_same_teacher(prepared: Prepared) -> None:
    """Raise if a run that has learned to rewrite is given another teacher, which it would never use."""
    run = prepared.run
    stored = run.read()["settings"].get("teacher")
    if stored and stored != prepared.resolved.settings.teacher:
        raise InputError(
            f"{run.path} has learned to rewrite from {stored}. For another teacher, start a new run with "
            f"{flag('model', str(run.path))}, {flag('steps', 0)} and another {flag('output')}."
        )


@dataclass(frozen=True)
class _OnPairs(Tuning):
    """A phase that trains on pairs of texts. It goes on from the latest weights or adapters, with a new optimizer."""

    folder_name: ClassVar[str]

    before: Pretrained

    @classmethod
    def _of(cls, prepared: Prepared, before: Pretrained, steps: int, rate_share: float = 1) -> Self:
        rate = rate_share * prepared.resolved.optimization.learning_rate
        if prepared.resolved.settings.method == "lora":
            rate *= _LORA_RATE_SHARE
        options = {"steps": steps, "warmup_steps": steps // 12, "schedule": "linear", "learning_rate": rate}
        run = Run(_folder(prepared, before) / cls.folder_name)
        return cls(prepared, run, prepared.resolved.with_options(**options), prepared.start.with_rewriting(), before)

    @functools.cached_property
    def _sentences(self) -> Sentences:
        return _sentences_of(self.prepared)

    @property
    def first_weights(self) -> Path | None:
        is_own = Path(self.before.name).is_relative_to(self.prepared.run.path.resolve())
        return Path(self.before.name) if is_own else None

    @property
    def _lesson_file(self) -> Path:
        return self.run.path.with_suffix(".json")

    @functools.cached_property
    def _lesson(self) -> Lesson:
        return Lesson.read(self._lesson_file)

    def _tasks(self, tokens: int) -> list[Task]:
        return self._sentences.tasks(tokens, np.random.default_rng([self.resolved.data.seed, 6, tokens]))

    @abc.abstractmethod
    def _make_lesson(self) -> Lesson: ...

    def get_ready(self) -> None:
        if not self._lesson_file.exists() and not self.run.latest:
            self._make_lesson().write(self._lesson_file)
            lessons.free_memory()

    @functools.cached_property
    def _by_condition(self) -> list[list[Pair]]:
        groups = collections.defaultdict[Condition, list[Pair]](list)
        for pair in self._lesson.pairs:
            groups[pair.codes].append(pair)
        return list(groups.values())

    def _pairs(self, random: np.random.Generator) -> Iterator[Pair]:
        """Endless random pairs for one window. They have one condition, so that they share its tokens."""
        sizes = np.array(list(map(len, self._by_condition)))
        group = self._by_condition[random.choice(len(sizes), p=sizes / sizes.sum())]
        while True:
            pair = group[random.integers(len(group))]
            if random.random() < self.resolved.recipe.unchanged_share:
                pair = pair._replace(source=pair.rewrite)
            yield pair

    def rows(self, numbers: range, progress: Progress) -> list[Batch]:
        """Windows of pairs, with a plain one at regular intervals, so that the codes alone are not forgotten."""
        recipe = self.resolved.recipe
        rows: list[Batch] = []
        for number in numbers:
            random = np.random.default_rng([self.resolved.data.seed, 5, self.resolved.steps, number])
            if number % round(1 / recipe.plain_share):
                row = window_of(self.windows, self.start.layout, self._pairs(random))
                rows.append(row._replace(seeds=np.array(random.integers(2**32), np.uint32)))
            else:
                rows += self.windows.training_rows([int(random.integers(2**24))])
        return rows

    def validator(self, step: Step) -> Validator:
        return Validator()

    def is_over(self, progress: Progress) -> bool:
        return progress.step >= self.resolved.steps

    def steps_to_keep(self) -> set[int]:
        return set(checkpoint.steps_in(self.run.path)[-1:])

    def result(self) -> Pretrained:
        path = self.last_checkpoint()
        model = checkpoint.read(path, lambda _: self.prepared.base)
        history = {
            **self.before.history,
            "rewrite_steps": self.prepared.resolved.rewrite_steps,
            "checkpoint": path.relative_to(self.prepared.run.path).as_posix(),
        }
        taught = self._lesson.taught if self._lesson_file.exists() else model.taught
        return dataclasses.replace(model, history=history, taught=taught)


class LearningDrafts(_OnPairs):
    """The phase that trains on the teacher's drafts, or on the pairs that the text has."""

    title = "Learning to rewrite"
    estimated_as = "rewriting"
    folder_name = "drafts"

    @classmethod
    def check(cls, prepared: Prepared) -> None:
        if not prepared.resolved.rewrite_steps:
            return
        if not prepared.start.tokenizer.ends or prepared.records.taught.form == "conversations":
            raise InputError(
                f"{flag('rewrite')} needs a model with an end token, and texts that are no conversations. Drop it."
            )
        if prepared.run.model_history().get("rewrite_steps") == prepared.resolved.rewrite_steps:
            _require_the_same_teacher(prepared)
        elif not prepared.records.has_pairs:
            count = len(_sentences_of(prepared).rows)
            teacher = teachers.open_teacher(prepared.resolved.settings)
            console.say(f"{count:,} sentences will teach rewriting, as {teacher.name} drafts them under other codes.")

    @classmethod
    def after(cls, prepared: Prepared, before: Pretrained) -> Self | None:
        steps = prepared.resolved.rewrite_steps
        if not steps or Run(_folder(prepared, before) / LearningChoices.folder_name).latest:
            return None
        return cls._of(prepared, before, steps - _choice_steps(prepared))

    def _make_lesson(self) -> Lesson:
        prepared = self.prepared
        if prepared.records.has_pairs:
            pairs = given_pairs(prepared.records, self.start.codes, self.start.tokenizer)
            return lessons.from_pairs(prepared, self.before, pairs)
        settings = prepared.resolved.settings
        tasks = self._tasks(recipes.drafted_tokens(settings, prepared.resolved.rewrite_steps))
        journal = Journal(self.run.path / "drafted", {"seed": settings.seed, "teacher": settings.teacher})
        teacher = teachers.open_teacher(settings)
        drafts = lessons.drafted(
            prepared, journal, tasks, lambda: lessons.by_the_teacher(prepared, teacher, self._sentences)
        )
        lesson = lessons.from_drafts(prepared, self.before, self._sentences, drafts, earlier=None)
        if not lesson.pairs:
            journal.path.unlink()
            raise InputError(
                f"None of the {len(tasks):,} drafts of {teacher.name} took another code and kept its content. Pass a "
                f"larger {flag('teacher')}, or {flag('rewrite', False)} to finish the run without rewriting."
            )
        return lesson

    def announce(self) -> None:
        lesson = self._lesson
        console.say(f"Learning to rewrite: {self.resolved.steps:,} steps on {len(lesson.pairs):,} pairs.")
        if lesson.taught.style_codes:
            codes = console.listing(lesson.taught.style_codes, 6)
            console.say(f"These codes are about style, so a rewrite must keep the meaning: {codes}.")
        else:
            console.say("The codes are about meaning, so a rewrite must keep the subject and most of the words.")


class LearningChoices(_OnPairs):
    """The phase that trains on the best of the model's own drafts, so that one greedy pass gains what choosing does."""

    title = "Learning its best rewrites"
    estimated_as = "refining"
    folder_name = "pairs"

    @classmethod
    def after(cls, prepared: Prepared, before: Pretrained) -> Self | None:
        steps = _choice_steps(prepared)
        return cls._of(prepared, before, steps, _CHOICE_RATE_SHARE) if steps else None

    @property
    def _first_phase(self) -> Path:
        return self.run.path.with_name(LearningDrafts.folder_name)

    def _make_lesson(self) -> Lesson:
        prepared = self.prepared
        settings = prepared.resolved.settings
        earlier = Lesson.read(self._first_phase.with_suffix(".json"))
        tasks = self._tasks(recipes.redrafted_tokens(settings, prepared.resolved.rewrite_steps))
        journal = Journal(self.run.path / "drafted", {"seed": settings.seed})
        drafts = lessons.drafted(prepared, journal, tasks, lambda: lessons.by_the_student(prepared, self.before))
        lesson = lessons.from_drafts(prepared, self.before, self._sentences, drafts, earlier)
        return lesson if lesson.pairs else earlier

    def announce(self) -> None:
        console.say(
            f"{self.resolved.steps:,} more steps, on {len(self._lesson.pairs):,} pairs from its own best rewrites."
        )

    def tidy(self) -> None:
        if self._first_phase.exists():
            files.remove_folder(self._first_phase)
