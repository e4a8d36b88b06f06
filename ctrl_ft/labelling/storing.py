"""A labeller as one file of arrays, which a model folder or an export carries.

The file holds the encoder and the entailment model too, so a copied folder needs no download. It is no safetensors
file, since other tools take each of those in a folder for a part of the language model.
"""

import dataclasses
import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from ctrl_ft.labelling.encoder import Encoder
from ctrl_ft.labelling.entailment import Entailment
from ctrl_ft.labelling.features import FeatureMap
from ctrl_ft.labelling.labeller import LinearLabeller, Probe, View
from ctrl_ft.labelling.middle_layer import MiddleLayer
from ctrl_ft.labelling.novelty import Novelty
from ctrl_ft.labelling.onnx_model import OnnxModel
from ctrl_ft.labelling.questions import Question
from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import formats


def _fields(prefix: str, part: FeatureMap | Novelty) -> dict[str, np.ndarray]:
    return {f"{prefix}.{field.name}": getattr(part, field.name) for field in dataclasses.fields(part)}


def _under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays that `_fields` gave this prefix, by the names of their fields."""
    return {name.rpartition(".")[2]: array for name, array in arrays.items() if name.rpartition(".")[0] == prefix}


def to_bytes(labeller: LinearLabeller) -> bytes:
    """The content of a labeller's file."""
    models: dict[str, OnnxModel | None] = {"encoder": labeller.encoder, "entailment": labeller.entailment}
    description = {
        "questions": list(map(dataclasses.asdict, labeller.questions)),
        "training_odds": labeller.training_odds,
        "typical": labeller.typical,
        "views": [probe.view.kind for probe in labeller.probes],
        **{kind: model.name if model else None for kind, model in models.items()},
    }
    files = {"description": json.dumps(formats.LABELLER.stamped(description)).encode()}
    for kind, model in models.items():
        if model:
            files |= {f"{kind}.graph": model.graph, f"{kind}.tokenizer": model.tokenizer}
    arrays: dict[str, Any] = {name: np.frombuffer(content, np.uint8) for name, content in files.items()}
    arrays["bias"] = labeller.bias
    for probe in labeller.probes:
        arrays[f"{probe.view.kind}.weights"] = probe.weights
        arrays |= _fields(f"{probe.view.kind}.features", probe.features)
    if labeller.novelty:
        arrays |= _fields("novelty", labeller.novelty)
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


def from_bytes(content: bytes, middle_layer: MiddleLayer, origin: str) -> LinearLabeller:
    """Open a labeller's file. `middle_layer` is that of the model which carries it, and `origin` that model's name."""
    try:
        arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise InputError(f"{formats.LABELLER.file} in {origin} is damaged. Copy the model again.") from None
    description = formats.LABELLER.migrated(json.loads(arrays["description"].tobytes()), origin)

    def onnx_model(kind: str) -> tuple[str, bytes, bytes]:
        return description[kind], arrays[f"{kind}.graph"].tobytes(), arrays[f"{kind}.tokenizer"].tobytes()

    views: dict[str, View] = {MiddleLayer.kind: middle_layer}
    if description["encoder"]:
        views[Encoder.kind] = Encoder(*onnx_model("encoder"))
    entailment = Entailment(*onnx_model("entailment")) if description.get("entailment") else None
    probes = [
        Probe(views[kind], FeatureMap(**_under(f"{kind}.features", arrays)), arrays[f"{kind}.weights"])
        for kind in description["views"]
    ]
    questions = [
        Question(stored["column"], tuple(stored["options"]), tuple(stored["values"]))
        for stored in description["questions"]
    ]
    novelty = Novelty(**_under("novelty", arrays)) if "novelty.limit" in arrays else None
    odds = description["training_odds"]
    return LinearLabeller(questions, odds, description["typical"], probes, arrays["bias"], novelty, entailment)
