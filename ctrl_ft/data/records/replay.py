"""What a model knew, to learn again beside new codes: its earlier codes' text, and its answers under no code.

Without it, a few steps would undo them.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.records.store import TRAIN, UNLABELLED, VALIDATION, Reader, Record, Records
from ctrl_ft.data.records.writer import writing
from ctrl_ft.privacy.lexicon import Lexicon
from ctrl_ft.tokenizers.base import Tokenizer

_TOKENS = 8_000_000  # At most, over all earlier codes.
_STRETCH = 2048
_COLUMN = "\n"  # No code's name holds this, so every name is stored as it is.
WINDOW = 192  # The length in tokens that replayed answers get by default, unless their prompts need more.
ANSWERS = "\nanswers"  # Among a run's streams, the name of the replayed records that have no code.


def kept(found: Mapping[str, Records]) -> Iterator[tuple[str, Record]]:
    """Yield each earlier code's records with their split: all, or if they are many, stretches from all along them."""
    share = _TOKENS // max(1, len(found))
    for name, records in found.items():
        for split in (TRAIN, VALIDATION):
            pieces: Iterable[Record]
            if records.codes[name].tokens_in(split) <= share:
                pieces = records.stream(split, name)
            else:
                pieces = records.sample(split, name, 1 + share // _STRETCH, _STRETCH)
            for piece in pieces:  # One with several of these codes is in the stream of each, and is kept once.
                first_code = next(code for code in piece.codes if found.get(code) is records)
                if name == first_code:
                    yield split, piece


def write(pieces: Iterable[tuple[str, Record]], tokenizer: Tokenizer, lexicon: Lexicon | None, path: Path) -> None:
    """Write the records to replay, each in its split, as a new folder at `path`."""
    with writing(path, tokenizer, [_COLUMN], model=None) as writer:
        writer.lexicon = lexicon
        for split, piece in pieces:
            writer.add(split, piece)
            if piece.tokens[-1].item() in tokenizer.ends:
                for code in piece.codes or [UNLABELLED]:
                    writer.counts[code].documents += 1


class _EitherReader(Reader):
    """Reads each stream from the folder that holds it: the run's own, or that of its replayed text."""

    def __init__(self, readers: Mapping[str, Reader]) -> None:
        self._readers = readers

    def stream(self, split: str, code: str, position: int) -> Iterator[Record]:
        return self._readers[code].stream(split, UNLABELLED if code == ANSWERS else code, position)


class WithReplay(Records):
    """A run's records and its replayed text as one set, so that the codes are trained as in a joint run."""

    def __init__(self, new: Records, earlier: Records, codes: Codes) -> None:
        vars(self).update(vars(new))
        self._new = new
        self._earlier = earlier
        self._known = codes.with_columns(new.columns)
        added = {name: counts for name, counts in earlier.codes.items() if name not in new.codes}
        answers = {ANSWERS: earlier.streams[UNLABELLED]} if UNLABELLED in earlier.streams else {}
        self.replayed = frozenset(added | answers)
        self.codes = new.codes | added
        self.streams = new.streams | added | answers
        self.overlap = new.overlap
        lengths = [*new.manifest["prompted_lengths"], *earlier.manifest["prompted_lengths"]]
        self.manifest: dict[str, Any] = new.manifest | {"prompted_lengths": lengths}
        if earlier.lexicon:
            self.lexicon = new.lexicon | earlier.lexicon if new.lexicon else earlier.lexicon

    @property
    def without_replay(self) -> Records:
        return self._new

    def withholds_names(self, stream: str) -> bool:
        """Whether rare names in this stream are withheld from training.

        Replayed text is treated as its own run treated it. A model's own answers hold no secret.
        """
        source = self._earlier if stream in self.replayed else self._new
        return stream != ANSWERS and source.withholds_names(stream)

    @property
    def competing(self) -> list[tuple[str, ...]]:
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
    """Distinct prompts from a sample of about `count` stretches of the training text, as token ids."""
    prompts = []
    for name in records.codes:
        for piece in records.sample(TRAIN, name, 1 + count // len(records.codes), 256):
            if piece.prompts:
                prompt, _ = piece.exchange()
                prompts.append(tuple(prompt.tolist()))
    return list(dict.fromkeys(prompts))
