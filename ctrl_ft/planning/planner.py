"""Choose, from a model's architecture alone, the fastest way to run the step that fits in memory."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag, flags
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.planning.footprint import Footprint
from ctrl_ft.planning.plan import Plan
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.settings import config

_CHUNK_LOGITS = {"CPU": 2**26, "GPU": 2**28}  # A chunk of the loss has about this many, over the whole vocabulary.
_VOCABULARY_SLICE = 8192
_MICRO_BATCH_TOKENS = {"CPU": 2**10, "GPU": 2**20}  # Larger ones are no faster.
_MOST_LAYERS_ON_A_CPU = 24  # In one program. There, deeper models compile for minutes, so they go block by block.
_MOST_PARAMETERS_ON_A_CPU = 10**9  # In one program. With more, it holds gigabytes beyond the estimate.
_FLASH_HEAD_WIDTHS = range(8, 129, 8)  # Those that cuDNN takes.

_SHORTEST_ADVISED_LENGTH = 128
_MOST_ADVISED_GPUS = 16
# The options that the planner chooses unless the user sets them.
_PLANNED_OPTIONS = "micro_batch_size", "recompute", "half_gradients", "half_weights", "loss_chunk", "optimizer"
# Changes of options that save memory, the mildest first.
_LIGHTER: tuple[dict[str, Any], ...] = (
    {},
    {"method": "lora"},
    {"method": "lora", "quantize": "int8"},
    {"method": "lora", "quantize": "int4"},
    {"method": "lora", "quantize": "int4", "distill_steps": 0},
)


class _Activations(enum.Enum):
    """What the forward pass keeps for the backward one."""

    ALL = enum.auto()
    PRODUCTS = enum.auto()
    BLOCK_INPUTS = enum.auto()


class _Schedule(NamedTuple):
    kept: _Activations
    by_block: bool = False


@dataclass(frozen=True)
class Planner:
    """Finds the fastest `Plan` that fits in memory. Its fields are the givens, which no plan may change."""

    architecture: Architecture
    settings: config.Train
    placement: Placement
    sequence_len: int
    replicas: int = 1

    @property
    def footprint(self) -> Footprint:
        """The estimator of the memory and the disk that a plan for this run needs."""
        return Footprint(self.architecture, self.settings, self.sequence_len)

    @property
    def is_sharded(self) -> bool:
        return self.settings.strategy == "sharded" and self.replicas > 1

    def _is_too_large_for_one_program(self) -> bool:
        # A delta-rule block counts twice, since its loop compiles slowly.
        depth = sum(2 if block.mixer == "delta" else 1 for block in self.architecture.blocks)
        is_too_large = self.architecture.parameters > _MOST_PARAMETERS_ON_A_CPU
        return self.placement.kind == "CPU" and (depth > _MOST_LAYERS_ON_A_CPU or is_too_large)

    def _schedules(self) -> list[_Schedule]:
        """The allowed ways to keep or recompute activations, fastest first."""
        whole = [_Schedule(_Activations.ALL)]
        leanest = _Schedule(_Activations.BLOCK_INPUTS, by_block=True)
        recomputed = [_Schedule(_Activations.PRODUCTS, by_block=True), leanest]
        if self.is_sharded:
            return recomputed
        if self.placement.kind == "GPU":  # On a CPU, XLA's order of work within one program would undo the saving.
            recomputed = [_Schedule(_Activations.PRODUCTS), _Schedule(_Activations.BLOCK_INPUTS), leanest]
        if self.settings.recompute is None:
            return recomputed if self._is_too_large_for_one_program() else whole + recomputed
        return recomputed if self.settings.recompute else whole

    def _micro_batch_sizes(self) -> list[int]:
        """The sizes to try, largest first. Each divides a replica's share of the batch as evenly as it can."""
        share = math.ceil(self.settings.global_batch_size / self.replicas)
        if self.settings.micro_batch_size:
            return [min(self.settings.micro_batch_size, share)]
        largest = max(1, _MICRO_BATCH_TOKENS[self.placement.kind] // self.sequence_len)
        counts = {math.ceil(share / size) for size in range(1, min(share, largest) + 1)}
        return sorted({math.ceil(share / count) for count in counts}, reverse=True)

    def _chunk_tokens(self, kind: str) -> int:
        """The tokens in one chunk of the loss on this kind of device, rounded to a power of two."""
        tokens = max(_CHUNK_LOGITS[kind] / self.architecture.vocabulary, 1)
        return int(2 ** round(math.log2(tokens)))

    def _loss_tiles(self) -> list[tuple[int, int]]:
        """The sizes to try for a tile of the loss, as (tokens, vocabulary entries), largest first.

        A GPU wants large matrix products, and a CPU wants ones that stay in its cache.
        """
        small = self._chunk_tokens("CPU")
        tiles = [(small, _VOCABULARY_SLICE), (max(1, small // 4), _VOCABULARY_SLICE)]
        if self.placement.kind == "GPU":
            tiles.insert(0, (self._chunk_tokens("GPU"), self.architecture.vocabulary))
        return [(self.settings.loss_chunk or tokens, entries) for tokens, entries in tiles]

    def _uses_flash_attention(self) -> bool:
        suits_cudnn = self.architecture.head_width in _FLASH_HEAD_WIDTHS and self.sequence_len % 2 == 0
        return self.placement.has_flash_attention and not self.settings.deterministic and suits_cudnn

    def candidates(self) -> Iterator[Plan]:
        """Yield every plan that the options allow, best first.

        Savings that cost only time come before those that change the result.
        """
        settings = self.settings
        is_flash = self._uses_flash_attention()
        may_be_half = settings.half_weights is None and settings.method != "lora"
        for half_weights, optimizer, half_gradients, schedule, size, (tokens, entries) in itertools.product(
            [False, True] if may_be_half else [bool(settings.half_weights)],
            [settings.optimizer] if settings.optimizer else ["adamw", "adafactor"],
            [False, True] if settings.half_gradients is None else [settings.half_gradients],
            self._schedules(),
            self._micro_batch_sizes(),
            self._loss_tiles(),
        ):
            yield Plan(
                placement=self.placement,
                replicas=self.replicas,
                optimizer=optimizer,
                half_weights=half_weights,
                half_gradients=half_gradients,
                micro_batch_size=size,
                recompute=schedule.kept is not _Activations.ALL,
                keep_products=schedule.kept is _Activations.PRODUCTS,
                by_block=schedule.by_block,
                loss_chunk=tokens,
                vocabulary_slice=entries,
                flash_attention=is_flash,
                sharded=self.is_sharded,
            )

    def fits(self, plan: Plan) -> bool:
        """Whether a plan's estimated peak memory is within what each device has."""
        return self.footprint.peak(plan) <= self.placement.memory

    def fitting(self) -> Plan | None:
        """The best plan that fits in memory, or None if none does."""
        return next(filter(self.fits, self.candidates()), None)

    def smallest(self) -> Plan:
        """The plan with the lowest peak memory, whether it fits or not."""
        return min(self.candidates(), key=self.footprint.peak)

    def _with(self, sequence_len: int = 0, replicas: int = 0, **options: Any) -> "Planner":
        """A planner for the same model with another length, another number of replicas, or other options."""
        return dataclasses.replace(
            self,
            settings=dataclasses.replace(self.settings, **options),
            sequence_len=sequence_len or self.sequence_len,
            replicas=replicas or self.replicas,
        )

    def or_sharded(self) -> "Planner":
        """This planner, or its sharded variant if that fits with fewer compromises. On a tie, mirroring is faster."""

        def compromises(planner: Planner) -> tuple[bool, ...]:
            """Worst first: not fitting at all, weights in bfloat16, and an optimizer other than AdamW."""
            plan = planner.fitting()
            return (False, plan.half_weights, plan.optimizer != "adamw") if plan else (True,)

        if self.settings.recompute is False:  # Sharding needs recomputation.
            return self
        return min(self, self._with(strategy="sharded"), key=compromises)

    def _with_nothing_fixed(self) -> "Planner":
        """A planner that may also choose the options that the user has set."""
        unset: dict[str, Any] = dict.fromkeys(_PLANNED_OPTIONS)
        return self._with(**unset)

    def _remedy(self, changes: Iterable[dict[str, Any]]) -> str | None:
        """A phrase that names the first of these changes with which the run fits, and its memory. None if none does."""
        for change in changes:
            changed = self._with(**change)
            plan = changed.fitting()
            if plan:
                options = {name: value for name, value in change.items() if name != "replicas"}
                options["optimizer"] = plan.optimizer
                devices = f" on each of {change['replicas']} such devices" if "replicas" in change else ""
                return f"in {changed.footprint.peak(plan) / 1e9:.1f} GB{devices} with {flags(options)}"
        return None

    def _remedies(self) -> list[str]:
        """A phrase for each way to make the run fit: sharding, a lighter method, shorter windows, or more GPUs."""
        free = self._with_nothing_fixed()
        may_recompute = self._with(recompute=None)
        remedies = []

        if self.replicas > 1 and not self.is_sharded:
            sharding = [{"strategy": "sharded"}]
            remedies.append(may_recompute._remedy(sharding) or free._remedy(sharding))

        lengths = [2**power for power in range(20, 0, -1) if _SHORTEST_ADVISED_LENGTH <= 2**power < self.sequence_len]
        shorter = [{"sequence_len": length} for length in lengths]
        lighter = free._remedy(_LIGHTER)
        if lighter:
            remedies.append(lighter)
            if not free.fitting():
                remedies.append(free._remedy(shorter))
        else:
            remedies.append(free._remedy(change | length for length in shorter for change in _LIGHTER))

        if self.placement.kind == "GPU":
            counts = [2**power for power in range(1, 11) if self.replicas < 2**power <= _MOST_ADVISED_GPUS]
            remedies.append(may_recompute._remedy({"strategy": "sharded", "replicas": count} for count in counts))
        return [remedy for remedy in dict.fromkeys(remedies) if remedy]

    def advice(self) -> str:
        """The message for a run that does not fit: the memory it needs, and the changes with which it would fit."""
        smallest = self.smallest()
        problem = (
            f"This run needs {self.footprint.peak(smallest) / 1e9:.1f} GB on each device, "
            f"and {self.placement.memory / 1e9:.1f} GB is available."
        )
        if 2 * self.footprint.feed(smallest) > self.placement.memory:
            return f"{problem} The rows of one step alone take much of that: pass a lower {flag('batch_size')}."

        remedies = self._remedies()
        if not remedies:
            options: dict[str, Any] = {"method": "lora", "quantize": "int4"}
            leanest = self._with_nothing_fixed()._with(**options)
            least = leanest.footprint.peak(leanest.smallest()) / 1e9
            return f"{problem} Even {flags(options)} needs {least:.1f} GB: use a smaller model or more memory."

        message = f"{problem} It would fit {', or '.join(remedies)}."
        given = [name for name in _PLANNED_OPTIONS if getattr(self.settings, name) is not None]
        to_drop = [flag(name) for name in given if name != "optimizer"]  # Each remedy names its optimizer.
        if to_drop:
            message += f" That is without {' and '.join(to_drop)}."
        return message

    def plan(self) -> Plan:
        """The best plan that fits in memory. Raises `InputError` with advice if none does."""
        if plan := self.fitting():
            return plan
        raise InputError(self.advice())
