"""How frozen weights are held. Training, generation and `plan` all go by this."""

import enum

GROUP = 32  # In 4 bits, so many weights share a scale and an offset, of two bytes each.


class Quantization(enum.StrEnum):
    """The integer type that frozen weights are held in, if any."""

    NONE = "none"
    INT8 = "int8"
    INT4 = "int4"

    @property
    def kernel_bytes(self) -> float:
        """The bytes that each weight of a frozen kernel takes. In 4 bits, that includes scales and offsets."""
        return {Quantization.NONE: 2, Quantization.INT8: 1, Quantization.INT4: 1 / 2 + 4 / GROUP}[self]

    @property
    def vocabulary_bytes(self) -> int:
        """The bytes that each weight of a frozen embedding or softmax matrix takes."""
        return 1 if self is Quantization.INT4 else 2
