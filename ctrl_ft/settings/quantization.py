"""How frozen kernels are held. Training, writing and `plan` all go by this."""

import enum


class Quantization(enum.StrEnum):
    NONE = "none"
    INT8 = "int8"

    @property
    def kernel_bytes(self) -> int:
        """For each weight of a frozen kernel."""
        return 1 if self is Quantization.INT8 else 2
