"""Records to batches. Row r of step n is a pure function of the seed, n and r, so nothing needs to be replayed."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Reader, Records
from ctrl_ft.data.windows.augmentation import Augmenter
from ctrl_ft.settings.spec import DataSpec, Recipe
from ctrl_ft.tokenizers.base import Tokenizer

_GOLDEN = (math.sqrt(5) - 1) / 2
_FAINT = 1e-3
_WINDOWS_IN_A_SHORT_DOCUMENT = 16


class Batch(NamedTuple):
    """`[rows, length]` each, but `seeds`, which is `[rows]`. Without the first axis it is one row."""

    ids: np.ndarray
    positions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray  # Of each target in the gradient. 0 for codes, prompts and padding, which count in no loss.
    seeds: np.ndarray


def blank_row(length: int) -> Batch:
    ids, targets = np.zeros((2, length), np.int32)
    return Batch(ids, np.arange(length, dtype=np.int32), targets, np.zeros(length, np.float32), np.zeros((), np.uint32))


@functools.cache
def _coprime_stride(count: int) -> int:
    """Stepping by this, modulo `count`, visits every slot once and keeps neighbours far apart."""
    return next(
        stride for stride in range(max(1, round(count * _GOLDEN)), 2 * count + 1) if math.gcd(stride, count) == 1
    )


class Windows:
    def __init__(self, records: Records, codes: Codes, tokenizer: Tokenizer, spec: DataSpec, recipe: Recipe) -> None:
        self.records, self.codes, self.length, self._spec = records, codes, spec.sequence_len, spec
        self.augmenter, self.seed = Augmenter(records, tokenizer, spec, recipe), spec.seed
        self._recipe, self._overlap = recipe, records.overlap
        self._sizes = {name: size for name, counts in records.streams.items() if (size := counts.tokens_in(TRAIN))}
        self._names = list(self._sizes)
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

    def _slot_size(self, name: str, split: str) -> int:
        """The text in a full row. Short documents hold less, since each repeats the code."""
        counts, prefix = self.records.streams[name], len(self.codes.window((name,) if name else ()))
        prefix += round((self._overlap - 1) * len(self.codes.own_ids(name))) if name else 0
        tokens = counts.tokens_in(split)
        records = counts.validation_records if split == VALIDATION else counts.train_records
        room = self.length + 1 - prefix
        return room if tokens >= records * room else max(1, self.length * tokens // (tokens + records * (prefix - 1)))

    def _learns_beginnings(self, name: str) -> bool:
        """Whether windows start documents often enough for those alone to teach what follows the code."""
        counts = self.records.streams[name]
        return (
            self._recipe.learns_beginnings
            and counts.tokens <= counts.documents * self.length * _WINDOWS_IN_A_SHORT_DOCUMENT
        )

    def _slots(self, name: str) -> int:
        return math.ceil(self._sizes[name] / self._slot_size(name, TRAIN))

    @property
    def rows_in_an_epoch(self) -> int:
        """As many as hold the run's own text once, with the replayed rows that come between."""
        slots = sum(self._slots(name) for name in self._names if name not in self.records.replayed)
        return math.ceil(slots / self._overlap / (1 - self._spec.replay * bool(self.records.replayed)))

    def passes(self, rows: int) -> dict[str, float]:
        """How many times `rows` rows go through each code's text."""
        shares = self._turns / self._turns.sum() * self._overlap
        return {
            name: rows * share / self._slots(name)
            for name, share in zip(self._names, shares.tolist(), strict=True)
            if name
        }

    def training_rows(self, numbers: Iterable[int]) -> list[Batch]:
        with self.records.reading() as reader:
            return [self._training_row(reader, number) for number in numbers]

    def place_of(self, number: int) -> tuple[str, int]:
        """The stream that a training row is read from, and the position in it."""
        rounds, place = divmod(number, len(self._round))
        _, code, turn = self._round[place]
        name = self._names[code]
        size, total = self._slot_size(name, TRAIN), self._sizes[name]
        slots = math.ceil(total / size)
        epoch, draw = divmod(rounds * int(self._turns[code]) + turn, slots)
        first, shift = np.random.default_rng([self._spec.seed, 1, code, epoch]).integers([slots, size]).tolist()
        slot = (first + draw * _coprime_stride(slots)) % slots
        return name, min(slot * size + (shift if epoch and slot else 0), total - 1)

    def _training_row(self, reader: Reader, number: int) -> Batch:
        random = np.random.default_rng([self._spec.seed, 2, number])
        has_codes, seed = random.random() >= self._spec.no_code_share, random.integers(2**32)
        row, _ = self._row(reader, TRAIN, *self.place_of(number), random, has_codes)
        return row._replace(seeds=np.array(seed, np.uint32))

    def validation_rows(self, name: str, limit: int) -> list[Batch]:
        """Up to `limit` rows from all along a code's held-out text, or all of it if the user chose that text."""
        total = self.records.codes[name].validation_tokens
        stride = max(self._slot_size(name, VALIDATION), total // limit)
        with self.records.reading() as reader:
            if not self.records.manifest.get("validates_whole"):
                return [self._row(reader, VALIDATION, name, at)[0] for at in range(0, total, stride)[:limit]]
            rows, position = [], 0
            while position < total:
                row, position = self._row(reader, VALIDATION, name, position)
                rows.append(row)
            return rows

    def _row(
        self,
        reader: Reader,
        split: str,
        name: str,
        position: int,
        random: np.random.Generator | None = None,
        has_codes: bool = True,
    ) -> tuple[Batch, int]:
        """Pack documents from `position` on, each after its own codes, and tell where they end.

        One that fits in a row is never cut. With `random`, the row is one to learn from.
        """
        row, used, end = blank_row(self.length), 0, position
        for record in reader.stream(split, name, position):
            whole = self.codes.ordered(record.codes)
            codes = () if not has_codes else self.augmenter.some_of(whole, random) if random else whole
            if random and self.codes.opposites:  # Or "no code" would learn to write what was rejected.
                codes = self.codes.ordered([*codes, *set(whole).intersection(self.codes.opposites.values())])
            prefix = len(self.codes.window(codes))
            room = self.length + 1 - used - prefix
            fits_a_row = len(record.tokens) <= self.length + 1 - len(self.codes.window(whole))
            if room < 1 or (used and fits_a_row and len(record.tokens) > room):
                break
            start = 0 if fits_a_row else max(0, position - record.position)
            if record.prompts and start < room:
                start = 0  # Keep a prompt with its completion.
            text, scored = record.tokens[start : start + room], record.scored()[start : start + room]
            end = record.position + start + len(text)
            if random and not record.prompts:
                beginning, text = self.augmenter.crossed(reader, codes, text, not start, room, random)
                text = np.concatenate([beginning, text])[:room]
                scored = np.arange(len(text)) >= len(beginning)

            window = self.codes.window(codes, text.tolist())
            span = slice(used, used + len(window) - 1)
            row.ids[span], row.targets[span] = window[:-1], window[1:]
            row.positions[used:] = np.arange(self.length - used)  # Padding is the tail of the last document.
            weights = row.weights[span][prefix - 1 :]
            weights[:] = scored * self.augmenter.contrast(codes, text) if random else scored
            if random and start and self._learns_beginnings(name):
                weights[0] *= _FAINT
            used = span.stop
        row.targets[row.weights == 0] = 0
        return row, end
