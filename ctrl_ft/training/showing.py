"""The samples that `train` ends with."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.inference.loading import Use, load_engine
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.messages import console
from ctrl_ft.recovery import lineage
from ctrl_ft.recovery.run import Run
from ctrl_ft.runtime import placement
from ctrl_ft.settings import config
from ctrl_ft.weights.opening import open_model

_SHOWN_CODES = 8
_SHOWN_CHARACTERS = 300  # Of a prompt, and of its reference answer.
_SAMPLE_TOKENS = 48


def _hardware(settings: config.Train, plan: Mapping[str, Any], precision: str) -> config.Hardware:
    """The run's hardware options, with int8 if it held its weights in 16 bits and so may have no room for 32."""
    options = settings.only(config.Hardware)
    was_half = settings.method == "lora" or plan["half_weights"]
    if was_half and settings.quantize == "none" and precision == "float32":
        options["quantize"] = "int8"
    return config.Hardware(**options)


def show_samples(output: Path, settings: config.Train, codes: Sequence[str]) -> None:
    """Print a short sample under each of the first codes. A code with prompts answers a held-out one."""
    model = open_model(str(output))
    place = placement.place(settings)
    plan = Run(output).read()["plan"]
    if plan["sharded"] and 8 * model.architecture.parameters > place.memory:  # It may not fit one device.
        return
    codes = codes[:_SHOWN_CODES]
    records = lineage.trace(model).by_code
    held_out = [records[code].exchanges(code, 1) if code in records else [] for code in codes]
    prompts = [tuple(exchanges[0][0].tolist()) if exchanges else "" for exchanges in held_out]
    sampling = config.Sampling(max_tokens=_SAMPLE_TOKENS, seed=settings.seed)
    requests = make_requests(model, list(zip(prompts, codes, strict=True)), sampling)
    use = Use.GENERATING if place.kind == "CPU" else Use.BRIEF
    load_engine(model, _hardware(settings, plan, place.precision), use).finish(requests)
    for request, exchanges in zip(requests, held_out, strict=True):
        shown = request.text.strip()
        if request.finish_reason == "length":
            shown += " ..."
        if exchanges:
            _, answer = exchanges[0]
            prompt = request.prompt[-_SHOWN_CHARACTERS:].strip()
            reference = model.tokenizer.decode(answer).strip()[:_SHOWN_CHARACTERS]
            shown = f"{prompt}\n  written: {shown}\n  reference: {reference}"
        console.say(f"\n[{request.control_code}] {shown}")
