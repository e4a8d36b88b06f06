"""What `train` says of a run before its first step."""

import sys

import numpy as np

from ctrl_ft.control.conditions import tied_columns
from ctrl_ft.data.records import builder
from ctrl_ft.data.records.replay import ANSWERS
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.messages import console
from ctrl_ft.planning.timing import spoken
from ctrl_ft.training.prepare import Prepared

_TOO_MANY_PASSES = 8
_WINDOWS_TO_COUNT = 64  # To estimate the share of withheld tokens.
_TOO_MUCH_WITHHELD = 1 / 3  # Of the tokens. English with capitals has about a tenth.


def _tell_of_replay(prepared: Prepared) -> None:
    replayed = prepared.records.replayed
    earlier = console.listing(prepared.earlier_codes, 8)
    if not replayed:
        if earlier:
            console.warn(f"This run has no text of the model's codes {earlier}, and no --replay, so they will fade.")
        return
    parts = []
    if earlier:
        parts.append(f"earlier codes: {earlier}")
    if ANSWERS in replayed:
        parts.append("own answers to general prompts")
    console.say(f"{prepared.resolved.data.replay:.0%} of the windows replay the model's {', and its '.join(parts)}.")


def _withheld_share(windows: Windows) -> float:
    """The share of the targets in the first windows that are trained only on their shape class."""
    rows = windows.training_rows(range(_WINDOWS_TO_COUNT))
    withheld = sum(row.withheld.sum() for row in rows)
    targets = sum(np.count_nonzero(row.weights) for row in rows)
    return float(withheld / max(1, targets))


def _tell_of_names(prepared: Prepared, windows: Windows) -> None:
    lexicon = prepared.records.lexicon
    if lexicon is None or prepared.resolved.data.keep_names:
        console.say("Names are learned as they are, so the model can repeat them.")
        return
    share = _withheld_share(windows)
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
    length = prepared.resolved.data.sequence_len
    code_tokens = prepared.start.codes.longest - 1
    rows_by_length = {tokens + code_tokens: count for tokens, count in prepared.records.manifest["prompted_lengths"]}
    cut = sum(count for needed, count in rows_by_length.items() if needed > length)
    if not cut:
        return
    longest = max(rows_by_length)
    context = prepared.base.architecture.context
    fix = f"Pass --sequence_len {longest}" if longest <= context else f"The model holds {context:,}: shorten them"
    console.warn(
        f"{cut:,} of {sum(rows_by_length.values()):,} rows with prompts do not fit in a window of {length:,} tokens. "
        "They are cut, and part of each answer is learned without its prompt. "
        f"The longest needs {longest:,}. {fix}."
    )


def _warn_of_tied_columns(prepared: Prepared) -> None:
    tied = tied_columns(prepared.records.columns, prepared.records.conditions())
    for index, (first, second) in enumerate(tied):
        if (second, first) in tied[:index]:
            continue
        console.warn(
            f"{first} and {second} always agree in this text: each {first} comes with one {second}. The model cannot "
            "learn to tell them apart, so other combinations will not steer. Add rows that mix them, or drop a column."
        )


def _warn_of_many_passes(passes: dict[str, float]) -> None:
    overused = [name for name in passes if passes[name] > _TOO_MANY_PASSES]
    if not overused:
        return
    overused.sort(key=lambda name: passes[name])
    listed = console.listing([f"{name} {passes[name]:.0f} times" for name in reversed(overused)], 5)
    console.warn(
        f"Some text will be seen so often that the model may memorize it: {listed}. "
        "Give it more text, or pass fewer --steps or a lower --balance."
    )


def announce(prepared: Prepared, windows: Windows, distill_steps: int) -> None:
    """Print the run's devices, model, steps and codes, and warn of anything in its text that will hurt the result."""
    resolved = prepared.resolved
    base = prepared.base
    settings = resolved.settings
    plan = resolved.plan
    console.say(f"{plan.placement.describe(plan.replicas)} Strategy: {settings.strategy}.")
    console.say(
        f"Model: {base.name}, {base.architecture.parameters / 1e6:,.1f} million parameters, "
        f"{settings.method} tuning with {settings.optimizer} at {settings.learning_rate:g}."
    )
    console.say(
        f"Run: {prepared.run.path}, {resolved.steps:,} steps of "
        f"{settings.batch_size} x {settings.sequence_len} tokens, {plan.describe()}."
    )
    if resolved.rewrite_steps:
        console.say("After those steps, the model learns to rewrite.")
    if distill_steps:
        console.say(f"Last, {distill_steps:,} smaller steps distil guidance into the codes, so that they steer harder.")
    seconds = prepared.seconds_by_phase
    phases = ", ".join(f"{name} {spoken(time)}" for name, time in seconds.items())
    console.say(f"Time: about {spoken(sum(seconds.values()))} ({phases}).")
    builder.show(prepared.records.codes, sys.stderr, limit=20)
    _tell_of_names(prepared, windows)
    _tell_of_replay(prepared)
    _warn_of_cut_prompts(prepared)
    _warn_of_tied_columns(prepared)
    _warn_of_many_passes(windows.passes(resolved.steps * resolved.data.batch_size))
