"""Write a SavedModel that needs only `import tensorflow`, on any device.

It does not ask for XLA, and no device scope is open while it is traced, since both would persist in the graph.
"""

import gc
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ctrl_ft.control.conditions import JOIN
from ctrl_ft.exports.saved_model.graph_tokenizer import runs_in_graph
from ctrl_ft.exports.saved_model.signatures import SCALARS, Signatures
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.padding import padded
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error
from ctrl_ft.runtime import process
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.weights.pretrained import Pretrained

# On text and on ids: the ending of the signatures' names, and the first input of generate and of score.
_NAMES = {True: ("", "prompt", "text"), False: ("_ids", "ids", "ids")}
_CHECK_PROMPTS = ["It was", "", "Zürich’s 42 <|endoftext|>\n\n  東京"]  # noqa: RUF001
_CHECK = {"max_tokens": 6, "top_k": 40, "seed": 1, "temperature": 0.9, "top_p": 0.95, "penalty": 1.2, "guidance": 2.0}


def _function(method: Callable[..., Any], specs: dict[str, tf.TensorSpec], defaults: dict[str, tf.Tensor]) -> Any:
    """TensorFlow stores the default of a parameter as that of the signature's input."""

    def call(*inputs: tf.Tensor) -> Any:
        return method(**dict(zip(specs, inputs, strict=True)))

    kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    parameters = [inspect.Parameter(name, kind, default=defaults.get(name, required)) for name in specs]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return tf.function(call, list(specs.values()), autograph=False)


def _save(engine: Engine, folder: Path, on_text: bool) -> None:
    graph, module = Signatures(engine), tf.Module()
    # Only the plain variables are attached, so that loading needs no Keras.
    module.weights = [variable.value for variable in engine.keras.weights]
    module.tables = [graph.codes.table, *(graph.tokenizer.tables if on_text else [])]
    suffix, prompt, text = _NAMES[on_text]
    defaults = {name: tf.constant(graph.defaults[name], dtype) for name, dtype in SCALARS.items()}

    def signature(function: Callable[..., Any], first: str, *others: str) -> Any:
        specs = {
            first: ([None], tf.string) if on_text else ([None, None], tf.int32),
            "control_code": ([None], tf.string),
        }
        specs |= {name: ([], SCALARS[name]) for name in others}
        return _function(function, {name: tf.TensorSpec(*spec, name) for name, spec in specs.items()}, defaults)

    # Python's loader drops the defaults of a signature, and keeps those of a method.
    module.generate = generate = signature(getattr(graph, f"generate{suffix}"), prompt, *SCALARS)
    signatures = {
        "serving_default": signature(lambda **inputs: generate(**inputs), prompt),
        f"generate{suffix}": generate,
        f"score{suffix}": signature(getattr(graph, f"score{suffix}"), text),
    }
    tf.saved_model.save(module, str(folder), signatures)
    (folder / "assets.extra").mkdir()
    engine.source.tokenizer.save(folder / "assets.extra")


def write(source: Pretrained, path: Path, precision: str) -> None:
    """The folder appears only once it has been loaded again and has agreed with the live model."""
    names = [*source.codes.prefixes, None][-len(_CHECK_PROMPTS) :]
    if source.codes.columns:
        names[0] = JOIN.join(column.codes[0] for column in source.codes.columns.values() if column.codes)
    asked = [(prompt, names[index % len(names)]) for index, prompt in enumerate(_CHECK_PROMPTS)]
    ids = [source.tokenizer.encode(prompt).tolist() for prompt in _CHECK_PROMPTS]
    if not (on_text := runs_in_graph(source.tokenizer)):
        console.warn(
            "This model's tokenizer cannot run in a TensorFlow graph, so the SavedModel takes and gives token ids: "
            f"its signatures are generate_ids and score_ids. Tokenize with {path / 'assets.extra/tokenizer.json'}."
        )
    with files.new_folder(path) as folder:
        engine = Engine(source, precision, device="/CPU:0")  # What was tuned in 8 bits may not fit its GPU in 32.
        requests = make_requests(source, asked, config.Sampling.of(**_CHECK))
        engine.finish(requests)
        scores = engine.score([(code, text_ids) for (_, code), text_ids in zip(asked, ids, strict=True)])
        _save(engine, folder, on_text)
        del engine
        gc.collect()

        process.return_freed_memory()
        with tf.device("/CPU:0"):
            loaded = tf.saved_model.load(str(folder))
        suffix, prompt, text = _NAMES[on_text]
        given = tf.constant(_CHECK_PROMPTS if on_text else padded(ids, fill=-1))
        codes = {"control_code": tf.constant([code or "" for _, code in asked])}
        scalars = {name: tf.constant(_CHECK[name], dtype) for name, dtype in SCALARS.items()}
        written = loaded.signatures[f"generate{suffix}"](**{prompt: given}, **codes, **scalars)[text].numpy()
        scored = loaded.signatures[f"score{suffix}"](**{text: given}, **codes)["log_probability"].numpy()
        texts = [
            new.decode() if on_text else source.tokenizer.decode(new[new >= 0], before).rstrip("\ufffd")
            for new, before in zip(written, _CHECK_PROMPTS, strict=True)
        ]
        is_exact = precision == "float32"  # In half precision, rounding can change a draw.
        same_text = texts == [request.text for request in requests] or not is_exact
        tolerance = 1e-3 if is_exact else 2e-2
        if not (same_text and np.allclose(scored, scores, tolerance, tolerance)):
            raise Error(f"The SavedModel disagrees with {source.name}, so it was not kept. Please report this bug.")
