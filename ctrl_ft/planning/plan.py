"""How a run's steps are carried out: on which devices, and with what traded for memory."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

from ctrl_ft.runtime.placement import Placement


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The devices, the optimizer and the memory-saving choices with which a training step runs."""

    placement: Placement
    replicas: int  # Over all workers.
    optimizer: str
    half_weights: bool
    half_gradients: bool
    micro_batch_size: int
    recompute: bool  # Gradient checkpointing: a block's activations are computed again on the way back.
    keep_products: bool  # When recomputing, the results of matrix products are kept.
    by_block: bool  # When recomputing, XLA compiles one block and not the whole model.
    loss_chunk: int
    vocabulary_slice: int
    flash_attention: bool
    sharded: bool = False  # Whether each replica holds only its share of the matrices. It goes block by block.

    @property
    def bytes_per_element(self) -> int:
        """The size of one number in the precision that the run computes in."""
        return 4 if self.placement.precision == "float32" else 2

    def micro_batches(self, batch_size: int) -> int:
        """The number of micro-batches that each replica runs in one step of this global batch size."""
        return math.ceil(batch_size / self.replicas / self.micro_batch_size)

    def is_one_program(self, batch_size: int) -> bool:
        """Whether a step is a single compiled call, in which the gradients are only scratch memory."""
        return self.replicas == self.micro_batches(batch_size) == 1 and not self.by_block

    def summary(self) -> dict[str, Any]:
        """The device, the precision and every choice of the plan, as a flat mapping for JSON."""
        choices = {name: value for name, value in vars(self).items() if name != "placement"}
        return {"device": self.placement.kind, "precision": self.placement.precision, **choices}

    def describe(self) -> str:
        """A phrase for the console that lists the micro-batch size and the savings that are on."""
        notes = {
            f"in micro-batches of {self.micro_batch_size}": True,
            "sharded": self.sharded,
            "with flash attention": self.flash_attention,
            "activations recomputed": self.recompute,
            "gradients in bfloat16": self.half_gradients,
            "weights in bfloat16": self.half_weights,
        }
        return ", ".join(note for note, applies in notes.items() if applies)

    def leaner(self) -> Self | None:
        """A plan that needs less memory, to try after this one has run out. None if there is no leaner one.

        It halves the micro-batch, and once that is 1, recomputes all activations block by block.
        """
        if self.micro_batch_size > 1:
            return dataclasses.replace(self, micro_batch_size=math.ceil(self.micro_batch_size / 2))
        leanest = dataclasses.replace(self, recompute=True, keep_products=False, by_block=True)
        return None if self == leanest else leanest
