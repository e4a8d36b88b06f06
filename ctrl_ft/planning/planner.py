"""Choose, from a model's architecture alone, the fastest way to run the step that fits in memory."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.planning.footprint import Footprint
from ctrl_ft.planning.plan import Plan
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.settings import config

_CHUNK_LOGITS = {"CPU": 2**26, "GPU": 2**28}
_VOCABULARY_SLICE = 8192
_MICRO_BATCH_TOKENS = {"CPU": 2**10, "GPU": 2**20}  # Larger ones are no faster.
_MOST_LAYERS_ON_A_CPU = 24  # In one program. There, deeper models compile for minutes, so they go block by block.
_SHORTEST, _MOST_CARDS = 128, 16  # Of what is advised.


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
    """Its fields are what a plan may not change."""

    architecture: Architecture
    settings: config.Train
    placement: Placement
    sequence_len: int
    replicas: int = 1

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.architecture, self.settings, self.sequence_len)

    @property
    def is_sharded(self) -> bool:
        return self.settings.strategy == "sharded" and self.replicas > 1

    def _schedules(self) -> list[_Schedule]:
        """Fastest first."""
        depth = sum(1 + (block.mixer == "delta") for block in self.architecture.blocks)  # Its loop compiles slowly.
        is_deep = self.placement.kind == "CPU" and depth > _MOST_LAYERS_ON_A_CPU
        fewer = _Activations.PRODUCTS, _Activations.BLOCK_INPUTS
        whole, recomputed = [_Schedule(_Activations.ALL)], [_Schedule(kept, by_block=True) for kept in fewer]
        if self.is_sharded:
            return recomputed
        if self.placement.kind == "GPU":  # On a CPU, XLA's order of work would undo the saving.
            recomputed = [*map(_Schedule, fewer), recomputed[-1]]
        if self.settings.recompute is None:
            return recomputed if is_deep else whole + recomputed
        return recomputed if self.settings.recompute else whole

    def _micro_batch_sizes(self) -> list[int]:
        share = math.ceil(self.settings.global_batch_size / self.replicas)
        if self.settings.micro_batch_size:
            return [min(self.settings.micro_batch_size, share)]
        largest = max(1, _MICRO_BATCH_TOKENS[self.placement.kind] // self.sequence_len)
        even = {math.ceil(share / math.ceil(share / size)) for size in range(1, min(share, largest) + 1)}
        return sorted(even, reverse=True)

    def _loss_tiles(self) -> list[tuple[int, int]]:
        """As (tokens, entries of the vocabulary). A GPU wants large products, and a CPU ones that stay in its cache."""
        vocabulary = self.architecture.vocabulary
        chunks = {kind: 2 ** round(math.log2(max(logits / vocabulary, 1))) for kind, logits in _CHUNK_LOGITS.items()}
        tiles = [(chunks["CPU"], _VOCABULARY_SLICE), (max(1, chunks["CPU"] // 4), _VOCABULARY_SLICE)]
        if self.placement.kind == "GPU":
            tiles.insert(0, (chunks["GPU"], vocabulary))
        return [(self.settings.loss_chunk or tokens, entries) for tokens, entries in tiles]

    def candidates(self) -> Iterator[Plan]:
        """Every plan that the flags allow. Those that cost only time come before those that change the result."""
        settings = self.settings
        is_flash = self.placement.has_flash_attention and not settings.deterministic
        is_flash &= self.architecture.head_width in range(8, 129, 8) and self.sequence_len % 2 == 0  # As cuDNN needs.
        may_be_half = settings.half_weights is None and settings.method == "full"
        for half_weights, optimizer, half_gradients, schedule, size, tile in itertools.product(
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
                loss_chunk=tile[0],
                vocabulary_slice=tile[1],
                flash_attention=is_flash,
                sharded=self.is_sharded,
            )

    def fits(self, plan: Plan) -> bool:
        return self.footprint.peak(plan) <= self.placement.memory

    def fitting(self) -> Plan | None:
        return next(filter(self.fits, self.candidates()), None)

    def smallest(self) -> Plan:
        return min(self.candidates(), key=self.footprint.peak)

    def _with(self, sequence_len: int = 0, cards: int = 0, **flags: Any) -> "Planner":
        settings, length = dataclasses.replace(self.settings, **flags), sequence_len or self.sequence_len
        return dataclasses.replace(self, settings=settings, sequence_len=length, replicas=cards or self.replicas)

    def or_sharded(self) -> "Planner":
        """Mirroring is faster, and is kept unless sharding gives up less."""

        def given_up(planner: Planner) -> tuple[bool, ...]:
            plan = planner.fitting()
            return (False, plan.half_weights, plan.optimizer != "adamw") if plan else (True,)

        options = [self] if self.settings.recompute is False else [self, self._with(strategy="sharded")]
        return min(options, key=given_up)

    def _lighter(self) -> Iterator[dict[str, Any]]:
        """Changes of flags, the mildest first."""
        yield {}
        yield {"method": "lora"}
        for quantize in ("int8", "int4"):
            yield {"method": "lora", "quantize": quantize}
        yield {"method": "lora", "quantize": "int4", "distill_steps": 0}

    def _remedy(self, changes: Iterable[dict[str, Any]]) -> str | None:
        """The first of these changes with which the run fits, and in how much."""
        for change in changes:
            if plan := (other := self._with(**change)).fitting():
                named = {name: value for name, value in change.items() if name != "cards"}
                flags = " ".join(f"--{name} {value}" for name, value in (named | {"optimizer": plan.optimizer}).items())
                cards = f" on each of {change['cards']} such devices" if "cards" in change else ""
                return f"in {other.footprint.peak(plan) / 1e9:.1f} GB{cards} with {flags}"
        return None

    def advice(self) -> str:
        """For a run that does not fit: the changes of flags, of length and of cards with which it would."""
        problem = (
            f"This run needs {self.footprint.peak(self.smallest()) / 1e9:.1f} GB on each device, "
            f"and {self.placement.memory / 1e9:.1f} GB is available."
        )
        if 2 * self.footprint.feed(self.smallest()) > self.placement.memory:
            return f"{problem} The rows of one step alone take much of that: pass a lower --batch_size."
        tuning = "micro_batch_size", "recompute", "half_gradients", "half_weights", "loss_chunk", "optimizer"
        unset: dict[str, Any] = dict.fromkeys(tuning)
        free, given = self._with(**unset), [name for name in tuning if getattr(self.settings, name) is not None]
        lengths = [2**power for power in range(20, 0, -1) if _SHORTEST <= 2**power < self.sequence_len]
        counts = [2**power for power in range(1, 11) if self.replicas < 2**power <= _MOST_CARDS]
        sharding = [{"strategy": "sharded"}] if self.replicas > 1 and not self.is_sharded else []
        more_cards = [{"strategy": "sharded", "cards": count} for count in counts if self.placement.kind == "GPU"]
        lighter = free._remedy(self._lighter())
        remedies = [
            self._with(recompute=None)._remedy(sharding) or free._remedy(sharding),
            lighter or free._remedy(change | {"sequence_len": n} for n in lengths for change in self._lighter()),
            free._remedy({"sequence_len": length} for length in lengths) if lighter and not free.fitting() else None,
            self._with(recompute=None)._remedy(more_cards),
        ]
        if found := list(dict.fromkeys(filter(None, remedies))):
            flags = " and ".join(f"--{name}" for name in given if name != "optimizer")
            return f"{problem} It would fit {', or '.join(found)}." + (f" That is without {flags}." if flags else "")
        leanest = free._with(method="lora", quantize="int4")
        least = leanest.footprint.peak(leanest.smallest()) / 1e9
        return f"{problem} Even --method lora --quantize int4 needs {least:.1f} GB: use a smaller model or more memory."

    def plan(self) -> Plan:
        if plan := self.fitting():
            return plan
        raise InputError(self.advice())
