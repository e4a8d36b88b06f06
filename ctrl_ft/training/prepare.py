"""Everything before the first step: give the base its new codes, and resolve the options that were left open."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.data.records.replay import WithReplay
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.planning import timing
from ctrl_ft.planning.footprint import Footprint
from ctrl_ft.planning.planner import Planner
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.recovery.run import Run
from ctrl_ft.recovery.run_data import RunData
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import DataSpec, ReadingSpec, Recipe, defining_options
from ctrl_ft.storage import files, formats
from ctrl_ft.training import choosing, new_codes, replay, teachers, untrained, workload
from ctrl_ft.training import recipe as recipes
from ctrl_ft.training.resolved import ResolvedRun
from ctrl_ft.weights.pretrained import Pretrained

DEFAULT_LENGTH = 128
_LONGEST_DEFAULT = 2048
_LENGTH_MULTIPLE = 64
_HEADROOM = 1.5  # A run spends memory on speed if this many times its peak is free.

_Train = TypeVar("_Train", bound=config.Train)


@dataclass(frozen=True)
class Prepared:
    """A resolved run, with the folder, the models and the records that its phases share."""

    resolved: ResolvedRun
    run: Run
    base: Pretrained
    start: Pretrained  # The base with its new codes.
    records: Records
    signature: str | None  # Of the input files.
    fresh_rows: dict[str, np.ndarray]  # They replace the embeddings of tokens that the base never learned.

    def windows(self, records: Records, codes: Codes) -> Windows:
        """The windows of these records under these codes, with the options and the recipe of this run."""
        return Windows(records, codes, self.start.tokenizer, self.resolved.data, self.resolved.recipe)

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.start.architecture, self.resolved.settings, self.resolved.data.sequence_len)

    @functools.cached_property
    def seconds_by_phase(self) -> dict[str, float]:
        """The estimated time of each phase of the whole run."""
        resolved = self.resolved
        plan = resolved.plan
        work = workload.count(resolved.settings, resolved.recipe, self.records, self.start)
        method = resolved.settings.method
        return timing.seconds_by_phase(work, self.start.architecture, method, plan.placement, plan.replicas)

    @property
    def has_room(self) -> bool:
        """Whether so much memory is free that the run can trade some for speed."""
        plan = self.resolved.plan
        return not plan.sharded and _HEADROOM * self.footprint.peak(plan) < plan.placement.memory

    @property
    def earlier_codes(self) -> list[str]:
        """The codes that the base was tuned for, and that this run has no text of."""
        new_codes = self.records.codes.keys() - self.records.replayed
        return [name for name in self.base.tuned_codes if name not in new_codes]

    def description(self, is_finished: bool) -> dict[str, Any]:
        """The content of run.json."""
        settings = self.resolved.settings
        sources = {
            "model": self.base.name,
            "records": [str(Path(path).resolve()) for path in settings.records],
            "input": list(map(str, settings.input)),
            "validation_input": list(map(str, settings.validation_input)),
        }
        return {
            "settings": vars(settings) | sources,
            "plan": self.resolved.plan.summary(),
            "recipe": vars(self.resolved.recipe),
            "replayed": sorted(self.records.replayed),
            "is_finished": is_finished,
            "data_fingerprint": self.signature,
            **self._origins(),
        }

    def history(self, progress: Progress) -> dict[str, Any]:
        """How the model of this step was tuned, as its folder records it."""
        options = vars(self.resolved.settings)
        return {
            "base": self.base.name,
            "base_was_tuned": bool(self.base.history or self.base.tuned_codes),
            **self._origins(),
            "withheld_names": self.records.without_replay.lexicon is not None,
            "steps": progress.step,
            "validation_loss_by_code": progress.validation,
            "settings": defining_options(options) | vars(ReadingSpec.of(options)),
        }

    def _origins(self) -> dict[str, Any]:
        return {
            "base_commit": self.base.commit,
            "base_fingerprint": self.base.fingerprint,
            "records_fingerprint": self.records.fingerprint,
        }


def sequence_len(settings: config.Train, base: Pretrained, preferred: int = DEFAULT_LENGTH) -> int:
    """The length that the user asked for, or else the preferred one, within the model's context."""
    limit = base.architecture.context
    if settings.sequence_len and settings.sequence_len > limit:
        raise InputError(
            f"{flag('sequence_len', settings.sequence_len)} is past the limit of {base.name}. Pass {limit} or less."
        )
    return settings.sequence_len or min(preferred, limit)


def _window_length(settings: config.Train, records: Records, start: Pretrained) -> int:
    """The length of the run's windows, in tokens.

    By default it is that of the original scripts' records, or one that holds each prompt with its answer.
    """
    longest_row = max((length for length, _ in records.manifest["prompted_lengths"]), default=0)
    needed = _LENGTH_MULTIPLE * math.ceil((longest_row + start.codes.longest - 1) / _LENGTH_MULTIPLE)
    fitting = min(max(DEFAULT_LENGTH, needed), _LONGEST_DEFAULT)
    preferred = max(records.manifest.get("original_lengths") or [fitting])
    length = sequence_len(settings, start, int(preferred))
    if length <= start.codes.longest:
        raise InputError(
            f"{flag('sequence_len', length)} leaves no room for text after codes of {start.codes.longest} tokens. "
            f"Pass a greater length, or fewer {flag('code_tokens')}."
        )
    return length


def _as_begun(start: Pretrained, checkpoint: Path | None) -> Pretrained:
    """The start model with the codes that the run began with, whatever they would be today."""
    if checkpoint is None:
        return start
    stored = formats.CHECKPOINT.read(checkpoint)
    architecture = Architecture.from_json(stored["architecture"])
    return dataclasses.replace(start, architecture=architecture, stored_codes=Codes.from_json(stored["codes"]))


def _with_defaults(settings: _Train, **defaults: Any) -> _Train:
    """The settings with these values for the options that are still open."""
    still_open = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return dataclasses.replace(settings, **still_open)


def _sized(settings: _Train, recipe: Recipe, base: Pretrained, start: Pretrained, records: Records) -> _Train:
    """The settings with the options that follow from the text, such as the steps. This reads no weights."""
    if settings.rewrite_steps or settings.teacher or (base.taught.rewrites and settings.steps != 0):
        settings = _with_defaults(settings, rewrite=True)  # Tuning alone would undo the base's rewriting.
    length = _window_length(settings, records, start)
    own_length = _window_length(settings, records.without_replay, start)
    settings = _with_defaults(
        settings,
        sequence_len=length,
        batch_size=recipes.batch_size(settings, records, own_length, length),
        replay=recipes.replay(records),
        crossover=recipes.crossover(records, base, recipe, length),
        keep_best=settings.keeps_best or None,
    )
    steps = settings.steps
    if steps is None:
        windows = Windows(records, start.codes, base.tokenizer, DataSpec.of(vars(settings)), recipe)
        steps = recipes.steps(settings, records, windows.rows_in_an_epoch)
    return dataclasses.replace(settings, steps=steps, epochs=None)


def _with_teacher(sized: _Train, recipe: Recipe, records: Records, placement: Placement) -> _Train:
    """The settings with the default teacher, if the run needs one and none is named."""
    tokens = workload.drafted_tokens(sized, recipe, records)
    return teachers.with_default(sized, tokens, placement) if tokens and not sized.teacher else sized


def _resolve(
    run: Run, sized: config.Train, outline: Planner, recipe: Recipe, start: Pretrained, records: Records
) -> ResolvedRun:
    """Choose the plan, and work out the options that depend on it or on the weights."""
    planner = Planner(start.architecture, sized, outline.placement, sized.sequence_len or 0, outline.replicas)
    plan = choosing.plan_for(planner, run.read()["plan"] if run.has_progress else None)
    rates = recipes.rates(sized, records, start, sized.steps or 0, plan.optimizer)
    return ResolvedRun(_with_defaults(sized, optimizer=plan.optimizer, **rates), recipe, plan)


def _with_code_tokens(settings: _Train, base: Pretrained, records: Records) -> _Train:
    return _with_defaults(settings, code_tokens=recipes.code_tokens(records, sequence_len(settings, base)))


def foresee(
    settings: _Train, base: Pretrained, records: Records, placement: Placement
) -> tuple[_Train, timing.Workload]:
    """The sizes and the work of a new run, before it has read a weight or gathered what it replays."""
    frequencies = Frequencies(records)
    recipe = recipes.work_out(records, base, frequencies)
    settings = _with_code_tokens(settings, base, records)
    start = new_codes.with_codes(base, records, frequencies, settings.code_tokens or 0, {}, recipe)
    sized = _with_teacher(_sized(settings, recipe, base, start, records), recipe, records, placement)
    share, generated = replay.foresee(settings, base, records)
    if settings.steps is None:
        sized = dataclasses.replace(sized, steps=math.ceil((sized.steps or 0) / (1 - share)), replay=share)
    return sized, workload.count(sized, recipe, records, start, generated)


def _records(run: Run, settings: config.Train, base: Pretrained, folder: Path) -> Records:
    """The run's own records, with the text that it replays."""
    records = Records(folder, settings.keep_names)
    records.require_tokenizer(base.tokenizer, base.name)
    if run.replay.exists():
        records = WithReplay(records, Records(run.replay), base.codes)
    unknown = [name for name in records.codes if name not in base.codes.prefixes]
    if settings.steps == 0 and unknown:
        raise InputError(
            f"{flag('steps', 0)} only distils the codes that a model has, and it lacks {unknown[0]}. Pass more steps."
        )
    return records


def prepare(
    run: Run, settings: config.Train, base: Pretrained, outline: Planner, data: RunData, checkpoint: Path | None
) -> Prepared:
    """Turn what the user asked for into a resolved run.

    `outline` is the planner for `base`, from before the text was read. `checkpoint` is the one to go on from.
    """
    records = _records(run, settings, base, data.folder)
    frequencies = Frequencies(records)
    recipe = run.recipe or recipes.work_out(records, base, frequencies)
    fresh_rows = untrained.fresh_rows(base, np.flatnonzero(frequencies.mean), settings.seed)
    settings = _with_code_tokens(settings, base, records)
    start = new_codes.with_codes(base, records, frequencies, settings.code_tokens or 0, fresh_rows, recipe)
    start = _as_begun(start, checkpoint).with_rewriting(base.taught.rewrites and settings.steps == 0)

    sized = _with_teacher(_sized(settings, recipe, base, start, records), recipe, records, outline.placement)
    resolved = _resolve(run, sized, outline, recipe, start, records)
    prepared = Prepared(resolved, run, base, start, records, data.signature, fresh_rows)
    if not run.has_progress:
        files.require_disk(run.path, prepared.footprint.disk(resolved.plan))
    return prepared
