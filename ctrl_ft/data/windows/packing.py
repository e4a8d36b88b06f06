"""Records to batches. Row r of step n is a pure function of the seed, n and r, so nothing needs to be replayed."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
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
_MEAN_TURNS = 32  # Of a stream, in one round of the schedule.
_FAINT = 1e-3  # The weight of a window's first token, where that is in the middle of a short document.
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
    """One filled window: its row, and the texts in it."""

    row: Batch
    texts: list[Placed]
    end: int  # The position in the stream after the last of them.


@functools.cache
def _coprime_stride(count: int) -> int:
    """A stride that visits each of `count` slots once, modulo `count`, and keeps successive ones far apart."""
    stride = max(1, round(count * _GOLDEN))
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride


def _turns(sizes: Mapping[str, int], replayed: Collection[str], spec: DataSpec) -> np.ndarray:
    """How many rows each stream gets in one round, from its size in tokens and the `balance` and `replay` options."""
    weights = np.array(list(sizes.values())) ** (1.0 - spec.balance)
    is_replayed = np.isin(list(sizes), list(replayed))
    if is_replayed.any():
        for part, share in ((is_replayed, spec.replay), (~is_replayed, 1 - spec.replay)):
            weights[part] *= share / weights[part].sum()
    turns: np.ndarray = np.maximum(1, np.rint(weights / weights.mean() * _MEAN_TURNS)).astype(int)
    return turns


def _one_round(turns: np.ndarray, seed: int) -> list[tuple[int, int]]:
    """For each row of a round, the index of its stream, and how many turns that stream has had before it.

    The round is repeated for ever. It spaces each stream's turns evenly, so that every batch is a fair mix, and it
    tells in constant time how often a stream has been read before any given row.
    """
    offsets = np.random.default_rng(seed).random(len(turns)).tolist()
    timed = []
    for stream, count in enumerate(turns.tolist()):
        timed += [((turn + offsets[stream]) / count, stream, turn) for turn in range(count)]
    return [(stream, turn) for _, stream, turn in sorted(timed)]


class Windows:
    """Packs records into windows of `length` tokens, with each text after its codes, to train or validate on.

    Each stream of records is divided into slots of one window's text. An epoch visits them all, in a seeded order.
    """

    def __init__(self, records: Records, codes: Codes, tokenizer: Tokenizer, spec: DataSpec, recipe: Recipe) -> None:
        self.records = records
        self.codes = codes
        self.tokenizer = tokenizer
        self.length = spec.sequence_len
        self.seed = spec.seed
        self.augmenter = Augmenter(records, tokenizer, spec, recipe)
        self.withholder = Withholder(records.lexicon, tokenizer) if records.lexicon else None
        self._spec = spec
        self._shares_codes = recipe.shares_codes
        sizes = {name: counts.tokens_in(TRAIN) for name, counts in records.streams.items()}
        self._sizes = {name: size for name, size in sizes.items() if size}
        self._names = list(self._sizes)
        self._slot_size = functools.cache(self._text_in_a_window)
        self._turns = _turns(self._sizes, records.replayed, spec)
        self._round = _one_round(self._turns, spec.seed)

    # Where a row is read from.

    def _room(self, name: str) -> int:
        """How many tokens of one text of this stream fit in a window, after the codes that it has on average."""
        if name not in self.codes.prefixes:
            return self.length + 1 - len(self.codes.no_code)
        other_codes = round((self.records.overlap - 1) * len(self.codes.own_ids(name)))
        return max(1, self.length + 1 - len(self.codes.prefixes[name]) - other_codes)

    def _has_short_texts(self, name: str) -> bool:
        """Whether the stream's average record is shorter than a window."""
        return self._sizes[name] < self.records.streams[name].train_records * self._room(name)

    def _text_in_a_window(self, name: str) -> float:
        """How many tokens of a stream a window holds on average. Short texts are packed whole, so that takes trials."""
        if not self._has_short_texts(name):
            return self._room(name)
        count = max(1, _TRIAL_WINDOWS // len(self._names))
        total = self._sizes[name]
        with self.records.reading() as reader:
            trials = [self.pack(reader, TRAIN, name, total * index // count) for index in range(count)]
        return statistics.fmean(sum(len(placed.text) for placed in trial.texts) for trial in trials)

    def _slots(self, name: str) -> float:
        """How many windows hold a stream's training text once."""
        slots = self._sizes[name] / self._slot_size(name)
        return slots if self._has_short_texts(name) else math.ceil(slots)

    @property
    def rows_in_an_epoch(self) -> int:
        """How many rows hold the run's own text once, counting the replayed rows that come between them."""
        slots = sum(self._slots(name) for name in self._names if name not in self.records.replayed)
        own_share = 1 - self._spec.replay if self.records.replayed else 1
        return math.ceil(slots / self.records.overlap / own_share)

    def passes(self, rows: int) -> dict[str, float]:
        """How many times `rows` rows go through each code's text."""
        shares = self._turns / self._turns.sum() * self.records.overlap
        return {
            name: rows * share / self._slots(name)
            for name, share in zip(self._names, shares.tolist(), strict=True)
            if name in self.records.codes
        }

    def place_of(self, number: int) -> tuple[str, int]:
        """The name of the stream that training row `number` is read from, and the position in it."""
        rounds, place = divmod(number, len(self._round))
        stream, turn = self._round[place]
        name = self._names[stream]
        total = self._sizes[name]
        slot_size = math.ceil(self._slot_size(name))
        slots = max(1, round(self._slots(name)))
        earlier_turns = rounds * int(self._turns[stream]) + turn
        epoch, turn_in_epoch = divmod(earlier_turns, slots)
        random = np.random.default_rng([self.seed, 1, stream, epoch])
        first_slot, shift = random.integers([slots, slot_size]).tolist()
        slot = (first_slot + turn_in_epoch * _coprime_stride(slots)) % slots
        if self._has_short_texts(name):
            return name, (slot * total // slots + shift) % total
        position = slot * slot_size
        if epoch and slot:  # Later epochs cut the text in other places, but keep its beginning.
            position += shift
        return name, min(position, total - 1)

    # What it holds.

    def new_window(self) -> Window:
        return Window(self.length, self._shares_codes)

    @functools.cached_property
    def _crossover(self) -> Crossover:
        return Crossover(self.records, self.tokenizer, self.augmenter.frequencies)

    def _records_from(self, reader: Reader, split: str, name: str, position: int) -> Iterator[Record]:
        """A stream's records from `position` on. Short training texts wrap round, so the last window is full too."""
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
        """Fill one window with the records of stream `name`, from `position` on. One that fits a window is never cut.

        `choose` maps a record's own codes to those that it is put under. `cross` may put a distractor before it.
        """
        choose = functools.cache(choose)  # Records with the same codes get the same choice, and so share a prefix.
        window = self.new_window()
        texts: list[Placed] = []
        end = position
        for record in self._records_from(reader, split, name, position):
            own = self.codes.ordered(record.codes)
            chosen = choose(own)
            prefix = self.codes.window(chosen)
            most = self.length + 1 - len(self.codes.window(own))  # What an empty window would hold of it.
            start = 0 if texts or len(record.tokens) <= most else position - record.position
            if record.prompts and start < most:
                start = 0  # Keep a prompt with its completion.
            text = record.tokens[start:]
            scored = record.scored()[start:]
            if cross and own and not record.prompts:
                distractor, rest = cross(own, text, not start, most)
                text = np.concatenate([distractor, rest])
                scored = np.arange(len(text)) >= len(distractor)
            room = window.room(prefix, text, scored)
            would_be_cut_needlessly = texts and room < len(text) <= most
            if room < 1 or would_be_cut_needlessly:
                break
            places = window.add(prefix, text, scored)
            if self.withholder and self.records.withholds_names(name) and not self.withholder.teaches_facts(record):
                before = record.tokens[max(0, start - _CONTEXT) : start]
                withheld = self.withholder.mask(text[: room + _CONTEXT], scored[: room + _CONTEXT], before)
                window.row.withheld[places[withheld[:room]]] = True
            texts.append(Placed(chosen, text[:room], scored[:room], places, start))
            end = record.position + start + len(text[:room])
        return Packed(window.row, texts, end)

    def training_rows(self, numbers: Iterable[int]) -> list[Batch]:
        """The training rows with these numbers. Each depends only on the seed and its number."""
        with self.records.reading() as reader:
            return [self._training_row(reader, number) for number in numbers]

    def _training_row(self, reader: Reader, number: int) -> Batch:
        name, position = self.place_of(number)
        random = np.random.default_rng([self.seed, 2, number])
        has_codes = random.random() >= self._spec.no_code_share
        dropout_seed = random.integers(2**32)

        def some_of(own: Condition) -> Condition:
            """The codes that a text keeps. `rejected` always stays, or "no code" would learn to generate such text."""
            kept = self.augmenter.some_of(own, random) if has_codes else ()
            rejected = set(own).intersection(self.codes.opposites.values())
            return self.codes.ordered([*kept, *rejected])

        def cross(own: Condition, text: Ids, is_start: bool, room: int) -> tuple[Ids, Ids]:
            """By chance a distractor sentence, and the text that follows it.

            Short rows also get one under "no code". Otherwise guidance would take going on for a mark of every code.
            """
            if (has_codes or self._has_short_texts(name)) and random.random() < self._spec.crossover:
                return self._crossover.crossed(reader, own, text, is_start, room, random)
            return text[:0], text

        row, texts, _ = self.pack(reader, TRAIN, name, position, some_of, cross)
        counts = self.records.streams[name]
        begins_often = counts.tokens <= counts.documents * self.length * _WINDOWS_IN_A_SHORT_DOCUMENT
        has_prompts = bool(self.records.manifest["prompted_lengths"])
        has_crossed_rows = self._spec.crossover and self._has_short_texts(name) and not has_prompts
        for codes, text, scored, places, start in texts:
            row.weights[places[scored]] = self.augmenter.contrast(codes, text)[scored]
            if codes and has_crossed_rows:
                row.weights[places[self.augmenter.boundaries(text, scored)]] = self.augmenter.boundary_weight
            if start and begins_often:  # Then only real beginnings teach what follows the code.
                row.weights[places[0]] *= _FAINT
        return row._replace(seeds=np.array(dropout_seed, np.uint32))

    def held_out(self, name: str, limit: int | None, split: str = VALIDATION) -> list[Packed]:
        """Up to `limit` windows from all along a code's held-out text, or with None all of it."""
        total = self.records.streams[name].tokens_in(split)
        least_advance = total // limit if limit else 1
        windows: list[Packed] = []
        position = 0
        with self.records.reading() as reader:
            while position < total and len(windows) != limit:
                packed = self.pack(reader, split, name, position)
                windows.append(packed)
                position = max(packed.end, position + least_advance)
        return windows
