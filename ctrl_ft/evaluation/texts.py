"""The real text that a model is judged by: what it was trained on, and what was held out."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ctrl_ft.data.reading.matching import Matcher, Needs
from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.records import builder, importing
from ctrl_ft.data.records.store import Records
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.recovery import lineage
from ctrl_ft.recovery.lineage import Lineage
from ctrl_ft.settings import config
from ctrl_ft.weights.pretrained import Pretrained


@dataclass(frozen=True)
class RealText:
    """For each code, the records that hold its text."""

    training: dict[str, Records]
    held_out: dict[str, Records]
    lineage: Lineage  # All the text that the model was trained on.
    earlier: frozenset[str] = frozenset()  # The codes that the model had before its last run, which left them out.


@contextlib.contextmanager
def find(settings: config.Evaluate, model: Pretrained) -> Iterator[RealText]:
    trained_on = settings.input if settings.validation_input else ()
    held_out = settings.validation_input or settings.input
    paths = list(map(Path, settings.records)) or ([own.folder] if (own := lineage.records_of(model)) else [])
    if not paths and not held_out:
        raise InputError(
            f"The records that {model.name} was tuned on are not with it, or have changed. Pass them as "
            f"{flag('records')}, or pass held-out text as {flag('input')}."
        )
    matcher = Matcher(Schema.of_model(model.history, model.codes), model.codes, settings, Needs(codes=True))
    settings = dataclasses.replace(settings, **vars(matcher.schema))
    with tempfile.TemporaryDirectory() as temporary:
        given, training = None, None
        if held_out:
            inputs = matcher.held_out(trained_on, Path(temporary)), matcher.held_out(held_out, Path(temporary))
            given = builder.build(
                *inputs, settings, model.tokenizer, Path(temporary, "given"), model.name, model.codes.numbers
            )
        if trained_on:
            training = given
        elif len(paths) == 1 and not paths[0].is_file():
            training = Records(paths[0])
            training.require_tokenizer(model.tokenizer, model.name)
        elif paths:
            gathered = Path(temporary, "gathered")
            training = importing.gather(paths, model.tokenizer, model.name, settings.validation_fraction, gathered)

        given_records = dict.fromkeys(training.codes, training) if training else {}
        behind = lineage.trace(model).with_given(
            [training] if training and (settings.records or trained_on) else [], model
        )
        known = given_records if settings.records or trained_on else behind.by_code | given_records
        held = dict.fromkeys(given.codes, given) if given else known
        for name in held:
            model.codes.find(name)
        if given:
            documents = sum(counts.documents for counts in given.codes.values())
            console.say(
                "All of the held-out text is scored." if trained_on else f"All {documents:,} documents are scored."
            )
        yield RealText(known, held, behind, frozenset(known.keys() - given_records.keys()))
