"""The samples that `train` ends with."""

from collections.abc import Sequence
from pathlib import Path

from ctrl_ft.inference.loading import Use, load_engine
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.messages import console
from ctrl_ft.recovery import lineage
from ctrl_ft.recovery.run import Run
from ctrl_ft.runtime import placement
from ctrl_ft.settings import config
from ctrl_ft.weights.opening import open_model

_SHOWN_CODES, _SHOWN_CHARACTERS = 8, 300


def show_samples(output: Path, settings: config.Train, codes: Sequence[str]) -> None:
    source, place, plan = open_model(str(output)), placement.place(settings), Run(output).read()["plan"]
    if plan["sharded"] and 8 * source.architecture.parameters > place.memory:  # It may not fit one device.
        return
    hardware, codes = settings.only(config.Hardware), codes[:_SHOWN_CODES]
    was_half = settings.method == "lora" or plan["half_weights"]
    if was_half and settings.quantize == "none" and place.precision == "float32":
        hardware["quantize"] = "int8"  # The run held its weights in 16 bits, and may have no room for 32.
    records = lineage.trace(source).by_code
    held = [records[code].exchanges(code, 1) if code in records else [] for code in codes]
    prompts = [tuple(examples[0][0].tolist()) if examples else "" for examples in held]
    sampling = config.Sampling(max_tokens=48, seed=settings.seed)
    requests = make_requests(source, list(zip(prompts, codes, strict=True)), sampling)
    load_engine(source, config.Hardware(**hardware), Use.WRITING if place.kind == "CPU" else Use.BRIEF).finish(requests)
    for request, examples in zip(requests, held, strict=True):
        asked = reference = ""
        if examples:
            asked = f"{request.prompt[-_SHOWN_CHARACTERS:].strip()}\n  written: "
            reference = f"\n  reference: {source.tokenizer.decode(examples[0][1]).strip()[:_SHOWN_CHARACTERS]}"
        console.say(f"\n[{request.control_code}] {asked}{request.text.strip()}{reference}")
