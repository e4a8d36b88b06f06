"""Write a SavedModel that needs only `import tensorflow`, on any device.

It does not ask for XLA, and no device scope is open while it is traced, since both would persist in the graph.
"""

import gc
from pathlib import Path

import numpy as np
import tensorflow as tf

from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.messages.errors import Error
from ctrl_ft.runtime import process
from ctrl_ft.serving.signatures import SCALARS, Signatures
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.weights.pretrained import Pretrained

_CHECK_PROMPTS = ["It was", "", "Zürich’s 42 <|endoftext|>\n\n  東京"]  # noqa: RUF001
_CHECK = {"max_tokens": 6, "top_k": 40, "seed": 1, "temperature": 0.9, "top_p": 0.95, "penalty": 1.2, "guidance": 2.0}


def _save(engine: Engine, folder: Path) -> None:
    def texts(*names: str) -> dict[str, tf.TensorSpec]:
        return {name: tf.TensorSpec([None], tf.string, name) for name in names}

    graph, module = Signatures(engine), tf.Module()
    # Only the plain variables are attached, so that loading needs no Keras.
    module.weights = [variable.value for variable in engine.model.weights]
    module.tables = [graph.code_table, *graph.tokenizer.tables]
    scalars = {name: tf.TensorSpec([], dtype, name) for name, dtype in SCALARS.items()}
    inputs = {
        "serving_default": texts("prompt", "control_code"),
        "generate": texts("prompt", "control_code") | scalars,
        "score": texts("text", "control_code"),
    }
    signatures = {
        name: tf.function(getattr(graph, name), autograph=False).get_concrete_function(**specs)
        for name, specs in inputs.items()
    }
    tf.saved_model.save(module, str(folder), signatures)


def write(source: Pretrained, path: Path, precision: str) -> None:
    """The folder appears only once it has been loaded again and has agreed with the live model."""
    names = [*source.codes.prefixes, None][-len(_CHECK_PROMPTS) :]
    asked = [(prompt, names[index % len(names)]) for index, prompt in enumerate(_CHECK_PROMPTS)]
    with files.new_folder(path) as folder:
        engine = Engine(source, precision, device="/CPU:0")  # What was tuned in 8 bits may not fit its GPU in 32.
        requests = make_requests(source, asked, config.Sampling.of(**_CHECK))
        engine.finish(requests)
        scores = engine.score([(code, source.tokenizer.encode(prompt)) for prompt, code in asked])
        _save(engine, folder)
        del engine
        gc.collect()

        process.return_freed_memory()
        with tf.device("/CPU:0"):
            loaded = tf.saved_model.load(str(folder))
        prompts, codes = tf.constant(_CHECK_PROMPTS), tf.constant([code or "" for _, code in asked])
        scalars = {name: tf.constant(_CHECK[name], dtype) for name, dtype in SCALARS.items()}
        written = loaded.signatures["generate"](prompt=prompts, control_code=codes, **scalars)["text"].numpy()
        scored = loaded.signatures["score"](text=prompts, control_code=codes)["log_probability"].numpy()
        is_exact = precision == "float32"  # In half precision, rounding can change a draw.
        same_text = list(written) == [request.text.encode() for request in requests] or not is_exact
        tolerance = 1e-3 if is_exact else 2e-2
        if not (same_text and np.allclose(scored, scores, tolerance, tolerance)):
            raise Error(f"The SavedModel disagrees with {source.name}, so it was not kept. Please report this bug.")
