"""What `train` says of a run before its first step."""

import sys

import numpy as np

from ctrl_ft.control.conditions import tied_columns
from ctrl_ft.data.records import builder
from ctrl_ft.data.records.replay import ANSWERS
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.messages import console
from ctrl_ft.training.prepare import Prepared

_TOO_MANY_PASSES = 8
_WINDOWS_TO_COUNT = 64
_TOO_MUCH_WITHHELD = 1 / 3  # Of the tokens. English with capitals has about a tenth.


def _tell_of_replay(prepared: Prepared) -> None:
    replayed, earlier = prepared.records.replayed, console.listing(prepared.earlier_codes, 8)
    parts = [f"earlier codes: {earlier}"] * bool(earlier) + ["own answers to general prompts"] * (ANSWERS in replayed)
    if replayed:
        console.say(
            f"{prepared.resolved.data.replay:.0%} of the windows replay the model's {', and its '.join(parts)}."
        )
    elif earlier:
        console.warn(f"This run has no text of the model's codes {earlier}, and no --replay, so they will fade.")


def _tell_of_names(prepared: Prepared, windows: Windows) -> None:
    lexicon = prepared.records.lexicon
    if lexicon is None or prepared.resolved.data.keep_names:
        console.say("Names are learned as they are, so the model can repeat them.")
        return
    rows = windows.training_rows(range(_WINDOWS_TO_COUNT))
    share = sum(row.withheld.sum() for row in rows) / max(1, sum(np.count_nonzero(row.weights) for row in rows))
    console.say(
        f"Rare names, street addresses and references are withheld: {share:.0%} of the tokens are learned only by "
        "their shape. --keep_names learns them."
    )
    if lexicon.names:
        console.say(f"  Learned, since many rows have them: {console.listing(lexicon.names, 15)}.")
    if lexicon.personal:
        masked = [term[0] + "*" * (len(term) - 1) for term in sorted(lexicon.personal)]
        console.say(f"  Withheld although many rows have them, since they look personal: {console.listing(masked, 8)}.")
    if lexicon.is_support_log:
        console.say("  Many answers are to particular people, so names are learned only from general answers.")
    elif prepared.records.taught.form != "text":
        console.say("  Names in answers are learned as facts, unless an answer is about a particular person.")
    if share > _TOO_MUCH_WITHHELD:
        console.warn(
            "That is much of the text, so the model will learn little of its vocabulary. Give it more rows, or a "
            "--model that knows its language. If it names no real people, pass --keep_names."
        )


def _warn_of_cut_prompts(prepared: Prepared) -> None:
    length, limit = prepared.resolved.data.sequence_len, prepared.base.architecture.context
    codes = prepared.start.codes.longest - 1
    needs = {tokens + codes: count for tokens, count in prepared.records.manifest["prompted_lengths"]}
    if cut := sum(count for need, count in needs.items() if need > length):
        fix = f"Pass --sequence_len {max(needs)}" if max(needs) <= limit else f"The model holds {limit:,}: shorten them"
        console.warn(
            f"{cut:,} of {sum(needs.values()):,} rows with prompts do not fit in a window of {length:,} tokens. "
            "They are cut, and part of each answer is learned without its prompt. "
            f"The longest needs {max(needs):,}. {fix}."
        )


def _warn_of_tied_columns(prepared: Prepared) -> None:
    tied = tied_columns(prepared.records.columns, prepared.records.conditions())
    for first, second in (pair for index, pair in enumerate(tied) if pair[::-1] not in tied[:index]):
        console.warn(
            f"{first} and {second} always agree in this text: each {first} comes with one {second}. The model cannot "
            "learn to tell them apart, so other combinations will not steer. Add rows that mix them, or drop a column."
        )


def _warn_of_many_passes(passes: dict[str, float]) -> None:
    if worn := sorted((name for name in passes if passes[name] > _TOO_MANY_PASSES), key=passes.__getitem__)[::-1]:
        listed = console.listing([f"{name} {passes[name]:.0f} times" for name in worn], 5)
        console.warn(
            f"Some text will be seen so often that the model may learn it by heart: {listed}. "
            "Give it more text, or pass fewer --steps or a lower --balance."
        )


def announce(prepared: Prepared, windows: Windows, distill_steps: int) -> None:
    resolved, base = prepared.resolved, prepared.base
    settings, plan = resolved.settings, resolved.plan
    console.say(f"{plan.placement.describe(plan.replicas)} Strategy: {settings.strategy}.")
    console.say(
        f"Model: {base.name}, {base.architecture.parameters / 1e6:,.1f} million parameters, "
        f"{settings.method} tuning with {settings.optimizer} at {settings.learning_rate:g}."
    )
    console.say(
        f"Run: {prepared.run.path}, {resolved.steps:,} steps of "
        f"{settings.batch_size} x {settings.sequence_len} tokens, {plan.describe()}."
    )
    if prepared.resolved.rewrite_steps:
        console.say("After those steps, the model learns to rewrite.")
    if distill_steps:
        console.say(f"Last, {distill_steps:,} smaller steps distil guidance into the codes, so that they steer harder.")
    builder.show(prepared.records.codes, sys.stderr, limit=20)
    _tell_of_names(prepared, windows)
    _tell_of_replay(prepared)
    _warn_of_cut_prompts(prepared)
    _warn_of_tied_columns(prepared)
    _warn_of_many_passes(windows.passes(resolved.steps * resolved.data.batch_size))
