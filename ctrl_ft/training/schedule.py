"""The learning rate schedule."""

import math


def schedule(kind: str, step: int, warmup: int, steps: int) -> float:
    """The share of the peak learning rate at a step, which is counted from 1.

    It rises linearly for `warmup` steps. Then it falls towards 0 ("linear" or "cosine"), or stays at 1 ("constant").
    """
    if step <= warmup:
        return step / warmup
    left = (steps - step + 1) / (steps - warmup)
    return {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "constant": 1.0}[kind]
