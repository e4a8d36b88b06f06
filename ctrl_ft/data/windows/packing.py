"""Records to batches. Row r of step n is a pure function of the seed, n and r, so nothing needs to be replayed."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.records.details import Withholder
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Reader, Record, Records
from ctrl_ft.data.windows.augmentation import Augmenter
from ctrl_ft.data.windows.crossover import Crossover
from ctrl_ft.data.windows.window import Batch, Window
from ctrl_ft.settings.spec import DataSpec, Recipe
from ctrl_ft.tokenizers.base import Ids, Tokenizer

_GOLDEN = (math.sqrt(5) - 1) / 2
_FAINT = 1e-3
_WINDOWS_IN_A_SHORT_DOCUMENT = 16
_CONTEXT = 24  # Tokens on either side of a window, which tell whether a word at its edge is a name.
_TRIAL_WINDOWS = 128  # Over all codes, to find how much text a window holds.


class Placed(NamedTuple):
    """The part of a record that is in a window."""

    codes: Condition
    text: Ids
    scored: np.ndarray
    places: np.ndarray  # At which each token is predicted.
    start: int  # In its record.


class Packed(NamedTuple):
    row: Batch
    texts: list[Placed]
    end: int  # The position in the stream after the last of them.


@functools.cache
def _coprime_stride(count: int) -> int:
    """Stepping by this, modulo `count`, visits every slot once and keeps neighbours far apart."""
    return next(
        stride for stride in range(max(1, round(count * _GOLDEN)), 2 * count + 1) if math.gcd(stride, count) == 1
    )


class Windows:
    def __init__(self, records: Records, codes: Codes, tokenizer: Tokenizer, spec: DataSpec, recipe: Recipe) -> None:
        self.records, self.codes, self.tokenizer, self._spec = records, codes, tokenizer, spec
        self.augmenter, self.length, self.seed = (
            Augmenter(records, tokenizer, spec, recipe),
            spec.sequence_len,
            spec.seed,
        )
        self.withholder = Withholder(records.lexicon, tokenizer) if records.lexicon else None
        self._shares = recipe.shares_codes
        self._sizes = {name: size for name, counts in records.streams.items() if (size := counts.tokens_in(TRAIN))}
        self._names, self._slot_size = list(self._sizes), functools.cache(self._text_in_a_window)
        # One round of draws, repeated for ever. It spaces each code's turns evenly, so that every batch is a fair
        # mix, and it tells in constant time how often a code has been drawn before any given row.
        weights = np.array(list(self._sizes.values())) ** (1.0 - spec.balance)
        is_replayed = np.isin(self._names, list(records.replayed))
        if is_replayed.any():
            for part, share in ((is_replayed, spec.replay), (~is_replayed, 1 - spec.replay)):
                weights[part] *= share / weights[part].sum()
        self._turns = np.maximum(1, np.rint(weights / weights.mean() * 32)).astype(int)
        phases = np.random.default_rng(spec.seed).random(len(weights))
        self._round = sorted(
            ((turn + phase) / turns, code, turn)
            for code, (turns, phase) in enumerate(zip(self._turns.tolist(), phases.tolist(), strict=True))
            for turn in range(turns)
        )

    # Where a row is read from.

    def _room(self, name: str) -> int:
        """For one text after its codes."""
        if name not in self.codes.prefixes:
            return self.length + 1 - len(self.codes.no_code)
        others = round((self.records.overlap - 1) * len(self.codes.own_ids(name)))
        return max(1, self.length + 1 - len(self.codes.prefixes[name]) - others)

    def _has_short_texts(self, name: str) -> bool:
        return self._sizes[name] < self.records.streams[name].train_records * self._room(name)

    def _text_in_a_window(self, name: str) -> float:
        """Short texts are packed whole, so for those it takes some windows to tell."""
        if not self._has_short_texts(name):
            return self._room(name)
        count, total = max(1, _TRIAL_WINDOWS // len(self._names)), self._sizes[name]
        with self.records.reading() as reader:
            trials = [self.pack(reader, TRAIN, name, total * index // count) for index in range(count)]
        return statistics.fmean(sum(len(placed.text) for placed in trial.texts) for trial in trials)

    def _slots(self, name: str) -> float:
        slots = self._sizes[name] / self._slot_size(name)
        return slots if self._has_short_texts(name) else math.ceil(slots)

    @property
    def rows_in_an_epoch(self) -> int:
        """As many as hold the run's own text once, with the replayed rows that come between."""
        slots = sum(self._slots(name) for name in self._names if name not in self.records.replayed)
        return math.ceil(slots / self.records.overlap / (1 - self._spec.replay * bool(self.records.replayed)))

    def passes(self, rows: int) -> dict[str, float]:
        """How many times `rows` rows go through each code's text."""
        shares = dict(zip(self._names, (self._turns / self._turns.sum() * self.records.overlap).tolist(), strict=True))
        return {name: rows * shares[name] / self._slots(name) for name in shares if name in self.records.codes}

    def place_of(self, number: int) -> tuple[str, int]:
        """The stream that a training row is read from, and the position in it."""
        rounds, place = divmod(number, len(self._round))
        _, code, turn = self._round[place]
        name = self._names[code]
        size, total, slots = math.ceil(self._slot_size(name)), self._sizes[name], max(1, round(self._slots(name)))
        epoch, draw = divmod(rounds * int(self._turns[code]) + turn, slots)
        first, shift = np.random.default_rng([self.seed, 1, code, epoch]).integers([slots, size]).tolist()
        slot = (first + draw * _coprime_stride(slots)) % slots
        if self._has_short_texts(name):
            return name, (slot * total // slots + shift) % total
        return name, min(slot * size + (shift if epoch and slot else 0), total - 1)

    # What it holds.

    def new_window(self) -> Window:
        return Window(self.length, self._shares)

    @functools.cached_property
    def _crossover(self) -> Crossover:
        return Crossover(self.records, self.tokenizer, self.augmenter.frequencies)

    def _records_from(self, reader: Reader, split: str, name: str, position: int) -> Iterator[Record]:
        """To train on, short texts go round to the start of their stream, so that its last window is full too."""
        yield from reader.stream(split, name, position)
        if split == TRAIN and self._has_short_texts(name):
            again = reader.stream(split, name, 0)
            yield from itertools.takewhile(lambda record: record.position + len(record.tokens) <= position, again)

    def pack(
        self,
        reader: Reader,
        split: str,
        name: str,
        position: int,
        choose: Callable[[Condition], Condition] = lambda own: own,
        cross: Callable[[Condition, Ids, bool, int], tuple[Ids, Ids]] | None = None,
    ) -> Packed:
        """Documents from `position` on, under the codes that are chosen for their own. One that fits is never cut."""
        window, texts, end, choose = self.new_window(), list[Placed](), position, functools.cache(choose)
        for record in self._records_from(reader, split, name, position):
            own = self.codes.ordered(record.codes)
            prefix, most = self.codes.window(choose(own)), self.length + 1 - len(self.codes.window(own))
            start = 0 if texts or len(record.tokens) <= most else position - record.position
            if record.prompts and start < most:
                start = 0  # Keep a prompt with its completion.
            text, scored = record.tokens[start:], record.scored()[start:]
            if cross and own and not record.prompts:
                beginning, rest = cross(own, text, not start, most)
                text, scored = (
                    np.concatenate([beginning, rest]),
                    np.arange(len(beginning) + len(rest)) >= len(beginning),
                )
            room = window.room(prefix, text, scored)
            if room < 1 or (texts and room < len(text) <= most):
                break
            places = window.add(prefix, text, scored)
            if self.withholder and self.records.withholds_names(name) and not self.withholder.teaches_facts(record):
                before = record.tokens[max(0, start - _CONTEXT) : start]
                withheld = self.withholder.mask(text[: room + _CONTEXT], scored[: room + _CONTEXT], before)
                window.row.withheld[places[withheld[:room]]] = True
            texts.append(Placed(choose(own), text[:room], scored[:room], places, start))
            end = record.position + start + len(text[:room])
        return Packed(window.row, texts, end)

    def training_rows(self, numbers: Iterable[int]) -> list[Batch]:
        with self.records.reading() as reader:
            return [self._training_row(reader, number) for number in numbers]

    def _training_row(self, reader: Reader, number: int) -> Batch:
        random, (name, position) = np.random.default_rng([self.seed, 2, number]), self.place_of(number)
        has_codes, seed = random.random() >= self._spec.no_code_share, random.integers(2**32)

        def some_of(own: Condition) -> Condition:
            """What was rejected stays marked, or "no code" would learn to write it."""
            rejected = set(own).intersection(self.codes.opposites.values())
            return self.codes.ordered([*(self.augmenter.some_of(own, random) if has_codes else ()), *rejected])

        def cross(own: Condition, text: Ids, is_start: bool, room: int) -> tuple[Ids, Ids]:
            """Rows are crossed under "no code" too. Or guidance would take going on for a mark of every code."""
            if (has_codes or self._has_short_texts(name)) and random.random() < self._spec.crossover:
                return self._crossover.crossed(reader, own, text, is_start, room, random)
            return text[:0], text

        row, texts, _ = self.pack(reader, TRAIN, name, position, some_of, cross)
        counts = self.records.streams[name]
        begins_often = counts.tokens <= counts.documents * self.length * _WINDOWS_IN_A_SHORT_DOCUMENT
        for codes, text, scored, places, start in texts:
            row.weights[places[scored]] = self.augmenter.contrast(codes, text)[scored]
            if start and begins_often:  # Then only real beginnings teach what follows the code.
                row.weights[places[0]] *= _FAINT
        return row._replace(seeds=np.array(seed, np.uint32))

    def held_out(self, name: str, limit: int | None, split: str = VALIDATION) -> list[Packed]:
        """Up to `limit` windows from all along a code's held-out text, or with None all of it."""
        total, windows, position = self.records.streams[name].tokens_in(split), list[Packed](), 0
        with self.records.reading() as reader:
            while position < total and len(windows) != limit:
                windows.append(self.pack(reader, split, name, position))
                position = max(windows[-1].end, position + (total // limit if limit else 1))
        return windows
