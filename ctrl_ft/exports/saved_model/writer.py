"""Write a SavedModel that needs only `import tensorflow`, on any device.

It does not ask for XLA, and no device scope is open while it is traced, since both would persist in the graph.
"""

import gc
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from ctrl_ft.exports.saved_model import self_check
from ctrl_ft.exports.saved_model.graph_tokenizer import runs_in_graph
from ctrl_ft.exports.saved_model.signatures import SCALARS, Signatures, names_for
from ctrl_ft.inference.engine import Engine
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error
from ctrl_ft.runtime import process
from ctrl_ft.storage import files
from ctrl_ft.weights.pretrained import Pretrained


def _function(method: Callable[..., Any], specs: list[tf.TensorSpec], defaults: dict[str, tf.Tensor]) -> Any:
    """Wrap `method` as a `tf.function` with one named parameter for each spec, and with these defaults.

    TensorFlow stores the default of a parameter as that of the signature's input.
    """
    names = [spec.name for spec in specs]

    def call(*inputs: tf.Tensor) -> Any:
        return method(**dict(zip(names, inputs, strict=True)))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    required = inspect.Parameter.empty
    parameters = [inspect.Parameter(name, kind, default=defaults.get(name, required)) for name in names]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return tf.function(call, specs, autograph=False)


def _batch_specs(name: str, on_text: bool) -> list[tf.TensorSpec]:
    """The inputs that every signature has: texts or rows of ids, under `name`, and a control code for each."""
    texts = tf.TensorSpec([None], tf.string, name) if on_text else tf.TensorSpec([None, None], tf.int32, name)
    return [texts, tf.TensorSpec([None], tf.string, "control_code")]


def _save(engine: Engine, folder: Path, on_text: bool) -> None:
    """Trace the signatures, on text or on ids, and save them with the weights and the tokenizer's files."""
    graph = Signatures(engine)
    module = tf.Module()
    # Only the plain variables are attached, so that loading needs no Keras.
    module.weights = [variable.value for variable in engine.keras.weights]
    tokenizer_tables = graph.tokenizer.tables if on_text else []
    module.tables = [graph.codes.table, *tokenizer_tables]

    names = names_for(on_text)
    prompt_specs = _batch_specs(names.prompt, on_text)
    scalar_specs = [tf.TensorSpec([], dtype, name) for name, dtype in SCALARS.items()]
    defaults = {name: tf.constant(graph.defaults[name], dtype) for name, dtype in SCALARS.items()}
    generate = _function(getattr(graph, names.generate), prompt_specs + scalar_specs, defaults)
    module.generate = generate  # Python's loader drops the defaults of a signature, and keeps those of a method.
    signatures = {
        "serving_default": _function(lambda **inputs: generate(**inputs), prompt_specs, defaults),
        names.generate: generate,
        names.score: _function(getattr(graph, names.score), _batch_specs(names.text, on_text), defaults),
    }
    tf.saved_model.save(module, str(folder), signatures)
    (folder / "assets.extra").mkdir()
    engine.source.tokenizer.save(folder / "assets.extra")


def write(source: Pretrained, path: Path, precision: str) -> None:
    """Write a SavedModel. The folder appears only once it has been loaded again and has agreed with the live model."""
    on_text = runs_in_graph(source.tokenizer)
    if not on_text:
        console.warn(
            "This model's tokenizer cannot run in a TensorFlow graph, so the SavedModel takes and gives token ids: "
            f"its signatures are generate_ids and score_ids. Tokenize with {path / 'assets.extra/tokenizer.json'}."
        )
    with files.new_folder(path) as folder:
        engine = Engine(source, precision, device="/CPU:0")  # What was tuned in 8 bits may not fit its GPU in 32.
        live = self_check.of_live_model(engine)
        _save(engine, folder, on_text)

        # Free the live model first, so that memory never has to hold both.
        del engine
        gc.collect()
        process.return_freed_memory()
        saved = self_check.of_saved_model(folder, source, on_text)
        if not self_check.agree(saved, live, precision):
            raise Error(f"The SavedModel disagrees with {source.name}, so it was not kept. Please report this bug.")
