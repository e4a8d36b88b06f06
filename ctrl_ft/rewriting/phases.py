"""Two phases that teach a model to rewrite a text under another code, from labelled texts and no pairs.

First it learns to fill the blanks in a sentence under the sentence's own codes. Filling them under other codes then
gives pairs, and it learns the best of those, both ways round.
"""

import abc
import collections
import dataclasses
import functools
import gc
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.windows.window import Batch
from ctrl_ft.inference.loading import Use, load_engine
from ctrl_ft.labelling import fitting
from ctrl_ft.labelling.encoder_files import open_encoder
from ctrl_ft.labelling.labeller import Labeller
from ctrl_ft.labelling.middle_layer import MiddleLayer
from ctrl_ft.labelling.questions import questions_of
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.recovery import signals
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.recovery.run import Run
from ctrl_ft.rewriting import pairing
from ctrl_ft.rewriting.pairs import Pair, window_of
from ctrl_ft.rewriting.sentences import Sentences
from ctrl_ft.runtime import process
from ctrl_ft.settings import config
from ctrl_ft.storage import files, journal
from ctrl_ft.training.phase import Validator
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.step import Step
from ctrl_ft.training.tuning import Tuning
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained

_MOST_TRIES = 4  # Of one sentence.
_ROUND = 64  # Sentences, after which the pairs so far are saved.


def _folder(prepared: Prepared, model: Pretrained) -> Path:
    return prepared.run.rewriting / f"step-{model.history['steps']}-for-{prepared.resolved.rewrite_steps}"


def _sentences_of(prepared: Prepared) -> Sentences:
    start = prepared.start
    length = prepared.resolved.data.sequence_len
    return Sentences(prepared.records, start.codes, start.tokenizer, length, lambda: start.weights["embedding"])


@dataclass(frozen=True)
class _OnPairs(Tuning):
    """A phase that trains on pairs of texts. It goes on from the latest weights or adapters, with a new optimizer."""

    estimated_as = "rewriting"

    before: Pretrained

    @classmethod
    def _of(cls, prepared: Prepared, before: Pretrained, name: str, steps: int) -> Self:
        resolved = prepared.resolved.with_options(steps=steps, warmup_steps=steps // 12, schedule="linear")
        return cls(prepared, Run(_folder(prepared, before) / name), resolved, prepared.start.with_rewriting(), before)

    @functools.cached_property
    def _sentences(self) -> Sentences:
        return _sentences_of(self.prepared)

    @property
    def first_weights(self) -> Path | None:
        is_own = Path(self.before.name).is_relative_to(self.prepared.run.path.resolve())
        return Path(self.before.name) if is_own else None

    @abc.abstractmethod
    def _pairs(self, random: np.random.Generator) -> Iterator[Pair]:
        """Endless random pairs for one window. They have one condition, so that they share its tokens."""

    def rows(self, numbers: range, progress: Progress) -> list[Batch]:
        """Windows of pairs, with a plain one at regular intervals, so that the codes alone are not forgotten."""
        recipe = self.resolved.recipe
        rows: list[Batch] = []
        for number in numbers:
            random = np.random.default_rng([self.resolved.data.seed, 5, self.resolved.steps, number])
            if number % round(1 / recipe.plain_share):
                row = window_of(self.windows, self.start.layout, self._pairs(random), recipe.edit_weight)
                rows.append(row._replace(seeds=np.array(random.integers(2**32), np.uint32)))
            else:
                rows += self.windows.training_rows([int(random.integers(2**24))])
        return rows

    def validator(self, step: Step) -> Validator:
        return Validator()

    def is_over(self, progress: Progress) -> bool:
        return progress.step == self.resolved.steps

    def steps_to_keep(self) -> set[int]:
        return {self.resolved.steps}

    def result(self) -> Pretrained:
        path = checkpoint.path_of(self.run.path, self.resolved.steps)
        made = {"rewrite_steps": self.resolved.steps, "checkpoint": path.relative_to(self.prepared.run.path).as_posix()}
        model = checkpoint.read(path, lambda _: self.prepared.base)
        return dataclasses.replace(model, history={**self.before.history, **made})


class FillingBlanks(_OnPairs):
    """The phase that trains the model to restore a sentence's distinctive words under the sentence's own codes."""

    title = "Filling blanks"

    @classmethod
    def check(cls, prepared: Prepared) -> None:
        if prepared.resolved.rewrite_steps:
            console.say(f"{len(_sentences_of(prepared).rows):,} sentences will teach rewriting.")

    @classmethod
    def after(cls, prepared: Prepared, before: Pretrained) -> Self | None:
        if not prepared.resolved.rewrite_steps or Run(_folder(prepared, before) / "pairs").latest:
            return None
        steps = math.ceil(prepared.resolved.rewrite_steps * prepared.resolved.recipe.blank_steps_share)
        return cls._of(prepared, before, "blanks", steps)

    def announce(self) -> None:
        console.say(f"Learning to rewrite, part 1 of 3: {self.resolved.steps:,} steps of filling blanks.")

    def _pairs(self, random: np.random.Generator) -> Iterator[Pair]:
        sentences = self._sentences
        codes = sentences.rows[random.integers(len(sentences.rows))].codes
        alike = [row for row in sentences.rows if row.codes == codes]
        while True:
            row = alike[random.integers(len(alike))]
            yield Pair(sentences.blanked(row, sentences.to_change(row, random), random), codes, row.text)


class LearningPairs(_OnPairs):
    """The phase that generates pairs, by filling blanks under other codes, and then trains on the best of them."""

    title = "Learning pairs"

    @classmethod
    def after(cls, prepared: Prepared, before: Pretrained) -> Self | None:
        steps = prepared.resolved.rewrite_steps
        return cls._of(prepared, before, "pairs", steps) if steps else None

    @property
    def _made(self) -> journal.Journal:
        """The pairs that are saved so far, with one entry for each round."""
        return journal.Journal(self.run.path / "made", {"seed": self.resolved.data.seed})

    def _labeller(self) -> Labeller:
        """Fit a labeller to the sentences, to choose among their drafts."""
        settings = self.resolved.settings
        encoder = open_encoder(settings.encoder, base_is_pretrained=self.prepared.base.name != config.SCRATCH)
        views = fitting.Views(encoder, MiddleLayer(self.before, settings))
        return fitting.fit(self._sentences.rows, questions_of(self.before), views).labeller

    def _make_pairs(self, rounds: Sequence[range], total: int) -> None:
        """Generate the pairs of these rounds. It uses floats, because int8 prefill on a CPU is not batched."""
        console.say(f"Learning to rewrite, part 2 of 3: filling the blanks of {total:,} sentences under other codes.")
        made = self._made
        with console.progress("Making pairs", total, rounds[0].start) as show:
            labeller = self._labeller()
            engine = load_engine(self.before, self.resolved.settings, Use.SCORING)
            each_round = pairing.pairs(engine, labeller, self._sentences, rounds, self.resolved.data.seed)
            for numbers, pairs in zip(rounds, each_round, strict=True):
                made.append(pairs)
                show(numbers.stop, f"{numbers.stop:,} of {total:,} sentences")
                signals.beat(self.plan.placement.kind)

    def get_ready(self) -> None:
        resolved = self.resolved
        made = self._made
        tried = math.ceil(resolved.steps * resolved.data.batch_size * resolved.recipe.sentences_for_a_window)
        tried = min(tried, _MOST_TRIES * len(self._sentences.rows))
        rounds = [range(first, min(first + _ROUND, tried)) for first in range(0, tried, _ROUND)]
        left = rounds[len(list(made)) :]
        if left:
            self._make_pairs(left, tried)
            gc.collect()  # Training needs the memory that the model took.
            process.keep_freed_memory(False)
        if not any(made):
            raise InputError(
                f"None of {tried:,} sentences could be given another code and still keep its words. Train for more "
                f"{flag('steps')} or {flag('rewrite_steps')}, or pass {flag('rewrite', False)} to finish the run "
                "without rewriting."
            )

    @functools.cached_property
    def _by_condition(self) -> Sequence[list[Pair]]:
        groups = collections.defaultdict[Condition, list[Pair]](list)
        for source, codes, rewrite in itertools.chain.from_iterable(self._made):
            groups[tuple(codes)].append(Pair(source, tuple(codes), rewrite))
        return list(groups.values())

    def announce(self) -> None:
        count = sum(map(len, self._by_condition)) // 2
        console.say(
            f"Learning to rewrite, part 3 of 3: {self.resolved.steps:,} steps on the {count:,} pairs that were kept."
        )

    def _pairs(self, random: np.random.Generator) -> Iterator[Pair]:
        sizes = np.array(list(map(len, self._by_condition)))
        group = self._by_condition[random.choice(len(sizes), p=sizes / sizes.sum())]
        codes = group[0].codes
        real = [row.text for row in self._sentences.rows if {*codes} <= {*row.codes}]
        while True:
            if real and random.random() < self.prepared.resolved.recipe.unchanged_share:
                text = real[random.integers(len(real))]
                yield Pair(text, codes, text)
            else:
                yield group[random.integers(len(group))]

    def tidy(self) -> None:
        blanks = self.run.path.with_name("blanks")
        if blanks.exists():
            files.remove_folder(blanks)
