"""Choose the plan that a run takes on this machine, and say what it gives up."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ctrl_ft.messages import console
from ctrl_ft.planning.plan import Plan
from ctrl_ft.planning.planner import Planner
from ctrl_ft.runtime.process import import_tensorflow


def _with_working_attention(planner: Planner) -> Planner:
    """The planner, with flash attention turned off if its plan would use it and a trial of the kernel fails."""
    from ctrl_ft.model import flash

    if not planner.plan().flash_attention:
        return planner
    with import_tensorflow().device(planner.placement.devices[0]), console.waiting("Checking flash attention"):
        failure = flash.failure(planner.architecture, planner.placement.precision, planner.sequence_len)
    if not failure:
        return planner
    console.warn(f"cuDNN's flash attention is not used, since {failure}. Plain attention is slower and larger.")
    placement = dataclasses.replace(planner.placement, has_flash_attention=False)
    return dataclasses.replace(planner, placement=placement)


def plan_for(planner: Planner, stored: Mapping[str, Any] | None) -> Plan:
    """The `stored` plan of a run under way, if the flags allow it and it fits. Otherwise the fastest one that fits.

    Plans round in different ways, so only the same plan gives the weights of a run that was never stopped.
    """
    planner = _with_working_attention(planner)
    same = next((plan for plan in planner.candidates() if plan.summary() == stored), None)
    if same and planner.fits(same):
        return same
    plan = planner.plan()
    if same:
        console.warn(
            f"The run's plan needs {planner.footprint.peak(same) / 1e9:.1f} GB, and "
            f"{planner.placement.memory / 1e9:.1f} GB is available. It goes on {plan.describe()}, which rounds "
            "differently. For the same weights as without the stop, free some memory and start it again."
        )
    if planner.settings.optimizer is None and plan.optimizer != "adamw":
        console.say(f"The state of AdamW would not fit in memory, so the optimizer is {plan.optimizer}.")
    if planner.settings.half_weights is None and plan.half_weights:
        console.say("Nothing else fits in memory, so the weights are held in bfloat16, as with --half_weights.")
    return plan
