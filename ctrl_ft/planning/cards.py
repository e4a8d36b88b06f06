"""A table of GPU models, so that a run can be planned for one that is not in this machine."""

import re
from typing import NamedTuple

from ctrl_ft.messages.errors import InputError, nearest
from ctrl_ft.messages.flags import flag
from ctrl_ft.runtime import gpus
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.settings import config
from ctrl_ft.settings.options import parse_bytes

# A GPU of "16 GB" has 15 to 16 GiB, of which the driver and a display keep some. It is planned with 15.65 GB.
_USABLE = 15.65e9 / 16


class Card(NamedTuple):
    """A GPU model's advertised memory and its CUDA compute capability."""

    gigabytes: int
    capability: float


CARDS = {
    "GTX1080Ti": Card(11, 6.1),
    "P100": Card(16, 6.0),
    "V100-16GB": Card(16, 7.0),
    "V100-32GB": Card(32, 7.0),
    "T4": Card(16, 7.5),
    "RTX2080Ti": Card(11, 7.5),
    "RTX3060": Card(12, 8.6),
    "RTX3070": Card(8, 8.6),
    "RTX3080": Card(10, 8.6),
    "RTX3090": Card(24, 8.6),
    "A4000": Card(16, 8.6),
    "A10": Card(24, 8.6),
    "A6000": Card(48, 8.6),
    "A100-40GB": Card(40, 8.0),
    "A100-80GB": Card(80, 8.0),
    "RTX4060": Card(8, 8.9),
    "RTX4060Ti-16GB": Card(16, 8.9),
    "RTX4070": Card(12, 8.9),
    "RTX4080": Card(16, 8.9),
    "RTX4090": Card(24, 8.9),
    "L4": Card(24, 8.9),
    "L40S": Card(48, 8.9),
    "H100": Card(80, 9.0),
    "H200": Card(141, 9.0),
}


def _folded(name: str) -> str:
    """A GPU's name in lower case, without brands, spaces or punctuation."""
    return re.sub(r"nvidia|geforce|tesla|rtx|gtx|[\W_]", "", name.lower())


def find(asked: str) -> str:
    """The key of `CARDS` for the GPU that a user has named. Without a size, a name means the model's smallest."""
    for name, card in CARDS.items():
        bare = name.partition("-")[0]
        if _folded(asked) in (_folded(bare), _folded(f"{bare}{card.gigabytes}GB")):
            return name
    raise InputError(
        f"{flag('card', asked)} is not known. {nearest(asked, CARDS)} "
        f"For another GPU, name one of its generation and pass {flag('memory_limit')}."
    )


def placement(settings: config.Plan) -> Placement:
    """The `Placement` that a machine with the GPUs of --card and --cards would have."""
    name = find(settings.card or "")
    fast = gpus.precisions(CARDS[name].capability)
    precision = fast[0] if settings.precision == "auto" else settings.precision
    memory = parse_bytes(settings.memory_limit) if settings.memory_limit else round(CARDS[name].gigabytes * _USABLE)
    devices = tuple(f"/GPU:{index}" for index in range(settings.cards))
    return Placement(
        kind="GPU",
        devices=devices,
        label=f"GPU ({name})",
        precision=precision,
        memory=memory,
        has_flash_attention=gpus.has_flash_attention(fast, precision),
        usual_memory=memory,
        speed=gpus.speed(CARDS[name].capability, precision),
    )
