"""A step stays within the memory that it has been given. Run as a module, this file measures that."""

import dataclasses
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ctrl_ft.families import FAMILIES
from ctrl_ft.runtime import process
from tests.support import ENVIRONMENT, ROOT

LEAN_PLAN = {"micro_batch_size": 1, "recompute": True, "by_block": True, "vocabulary_slice": 8192}
LEAN_PLAN |= {"half_weights": True, "half_gradients": True}
# CTRL's vocabulary. As in CTRL, a kernel is small enough for glibc to put it in the heap.
NARROW_CTRL = dataclasses.replace(FAMILIES["ctrl"].sized(246_534, 32, 12, 32, 4), hidden=2**17, code_rows=8)


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def growth_after_the_first_step():
    """Returns how far the peak of the next steps is above the resident bytes that the first step leaves.

    The allocator is set up as `train` does it for a run that has no memory to spare.
    """
    process.own()
    process.import_tensorflow()
    from ctrl_ft.model.setup import Setup
    from ctrl_ft.model.transformer import Transformer
    from ctrl_ft.weights.pretrained import Weights
    from tests.training.steps import random_rows, step_of, take

    shapes, numbers = NARROW_CTRL.shapes(), np.random.default_rng(0).normal(0, 0.02, 10_007).astype(np.float32)
    weights = Weights("random", shapes, lambda name: np.resize(numbers, shapes[name]))
    model = Transformer(NARROW_CTRL, Setup(recompute=True))
    model.load(weights, compact=True, trained_type="bfloat16")
    step = step_of(model, options={"batch_size": 1, "optimizer": "adafactor"}, **LEAN_PLAN)

    take(step, random_rows(1))
    process.keep_freed_memory(False)
    process.return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which so far is the compiler's.
    before = status_bytes("VmRSS")
    for _ in range(2):
        take(step, random_rows(1))
    return status_bytes("VmHWM") - before


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures glibc's heap")
def test_later_steps_do_not_hold_the_gradients_twice():
    command = [sys.executable, "-m", "tests.training.test_peak_memory"]
    measured = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, check=True)
    gradient_bytes = 2 * NARROW_CTRL.parameters
    assert int(measured.stdout) < gradient_bytes / 2


if __name__ == "__main__":
    print(growth_after_the_first_step())
