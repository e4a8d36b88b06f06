"""What a model knew, to learn again beside new codes: its earlier codes' text, and its answers under no code.

Without it, a few steps would undo them.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.records import store
from ctrl_ft.data.records.store import TRAIN, UNLABELLED, VALIDATION, Reader, Record, Records
from ctrl_ft.privacy.lexicon import Lexicon
from ctrl_ft.tokenizers.base import Tokenizer

_TOKENS, _STRETCH = 8_000_000, 2048
_COLUMN = "\n"  # No code's name holds this, so every name is stored as it is.
WINDOW = 192  # That replayed answers get by default, unless their prompts need more.
ANSWERS = "\nanswers"  # Among a run's streams, the name of the replayed records that have no code.


def kept(found: Mapping[str, Records]) -> Iterator[tuple[str, Record]]:
    """Each code's training and held-out records, or stretches from all along them if they are many."""
    share = _TOKENS // max(1, len(found))
    for name, records in found.items():
        for split in (TRAIN, VALIDATION):
            is_small = records.codes[name].tokens_in(split) <= share
            pieces: Iterable[Record] = (
                records.stream(split, name)
                if is_small
                else records.sample(split, name, 1 + share // _STRETCH, _STRETCH)
            )
            for piece in pieces:  # One with several of these codes is in the stream of each, and is kept once.
                if name == next(code for code in piece.codes if found.get(code) is records):
                    yield split, piece


def write(pieces: Iterable[tuple[str, Record]], tokenizer: Tokenizer, lexicon: Lexicon | None, path: Path) -> None:
    with store.writing(path, tokenizer, [_COLUMN], model=None) as writer:
        writer.lexicon = lexicon
        for split, piece in pieces:
            writer.add(split, piece)
            for code in piece.codes or [UNLABELLED]:
                writer.counts[code].documents += piece.tokens[-1].item() in tokenizer.ends


class _EitherReader(Reader):
    def __init__(self, readers: Mapping[str, Reader]) -> None:
        self._readers = readers

    def stream(self, split: str, code: str, position: int) -> Iterator[Record]:
        return self._readers[code].stream(split, UNLABELLED if code == ANSWERS else code, position)


class WithReplay(Records):
    """A run's records and its replayed text as one set, so that the codes are taught as in a joint run."""

    def __init__(self, new: Records, earlier: Records, codes: Codes) -> None:
        vars(self).update(vars(new))
        self._new, self._earlier, self._known = new, earlier, codes.with_columns(new.columns)
        added = {name: counts for name, counts in earlier.codes.items() if name not in new.codes}
        answers = {ANSWERS: earlier.streams[UNLABELLED]} if UNLABELLED in earlier.streams else {}
        self.replayed, self.codes = frozenset(added | answers), new.codes | added
        self.streams, self.overlap = new.streams | added | answers, new.overlap
        lengths = [*new.manifest["prompted_lengths"], *earlier.manifest["prompted_lengths"]]
        self.manifest: dict[str, Any] = new.manifest | {"prompted_lengths": lengths}
        if earlier.lexicon:
            self.lexicon = new.lexicon | earlier.lexicon if new.lexicon else earlier.lexicon

    @property
    def without_replay(self) -> Records:
        return self._new

    def withholds_names(self, stream: str) -> bool:
        """Replayed text is treated as the run that it came from treated it. A model's own answers hold no secret."""
        source = self._earlier if stream in self.replayed else self._new
        return stream != ANSWERS and source.withholds_names(stream)

    @property
    def rivals(self) -> list[tuple[str, ...]]:
        columns: dict[str | None, list[str]] = {}
        for name in self.codes:
            columns.setdefault(self._known.column_of.get(name), []).append(name)
        return list(map(tuple, columns.values()))

    def conditions(self) -> Iterator[Condition]:
        return self._new.conditions()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reader]:
        with self._new.reading() as new, self._earlier.reading() as earlier:
            yield _EitherReader({name: earlier if name in self.replayed else new for name in self.streams})


def prompts_for(records: Records, count: int) -> Sequence[tuple[int, ...]]:
    """Some of the training text's prompts."""
    names = list(records.codes)
    pieces = (piece for name in names for piece in records.sample(TRAIN, name, 1 + count // len(names), 256))
    return list(dict.fromkeys(tuple(piece.exchange()[0].tolist()) for piece in pieces if piece.prompts))
