"""Ollama reads our ids from a GGUF export and computes our probabilities. It needs `ollama` on the PATH."""

import dataclasses
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from ctrl_ft.exports import gguf
from ctrl_ft.tokenizers import conversation
from ctrl_ft.weights.opening import open_model
from tests import chat, families
from tests.support import built, logits_of
from tools.check_exports import free_port, running

pytestmark = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on the PATH")
QUESTION = "It whale ship.\n\n whale café" * 2
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
WIDE_WINDOW = {"sliding_window": 128}  # In Ollama's own engine, a window has one token more.
MINISTRAL_ROPE = families.CONFIGS["ministral3"]["rope_parameters"]
CASES = [
    *((name, NO_WINDOW) for name in ("qwen2", "phi4-mini")),
    *((name, {}) for name in ("llama", "qwen3", "smollm3", "olmo2", "granite4", "lfm2", "qwen3.5", "ministral3")),
    ("ministral3", {"rope_parameters": MINISTRAL_ROPE | {"llama_4_scaling_beta": 0, "mscale": None}}),
    ("lfm2", {"rope_scaling": YARN}),
    ("qwen3.5", {"rope_parameters": families.CONFIGS["qwen3.5"]["rope_parameters"] | YARN}),
    ("olmo3", {"num_hidden_layers": 4, "layer_types": None}),
    ("gemma3", {"num_hidden_layers": 6, "sliding_window_pattern": 6} | WIDE_WINDOW),
]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """A function that creates a model from an export's folder, and returns Ollama's answer to one request."""
    port = free_port()
    home = tmp_path_factory.mktemp("ollama")
    environment = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_FLASH_ATTENTION": "0"}
    with running(["ollama", "serve"], port, "/", **environment) as client:

        def answer(folder, request):
            command = ["ollama", "create", "tiny"]
            subprocess.run(command, cwd=folder, env=os.environ | environment, check=True, capture_output=True)
            options = {"temperature": 0, "num_predict": 1, "num_ctx": 256, "num_thread": 1}
            fixed = {"model": "tiny", "stream": False, "keep_alive": 0, "logprobs": True, "top_logprobs": 10}
            response = client.post("/api/generate", json=request | fixed | {"options": options})
            assert response.is_success, response.text
            return response.json()

        yield answer


def opened(base):
    """The model with a code. Ollama drops a token that is not whole UTF-8, so all but ASCII are made unlikely."""
    model = open_model(str(base))
    is_ascii = [model.tokenizer.decode([index]).isascii() for index in range(len(model.tokenizer))]
    name = "embedding" if model.architecture.tied else "softmax"
    weights = dict(model.weights)
    weights[name][np.flatnonzero(np.logical_not(is_ascii))] *= 0.1
    return families.with_a_code(dataclasses.replace(model, open_weights=lambda: weights.__getitem__))


def assert_answers_as_we_do(answer, model, ids):
    assert answer["prompt_eval_count"] == len(ids)
    logits = logits_of(built(model), ids)[-1, : len(model.tokenizer)]
    ours = np.sort(np.delete(logits, model.tokenizer.banned))[::-1][:10]
    theirs = np.array([each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]])
    np.testing.assert_allclose(theirs - theirs[0], ours - ours[0], atol=5e-3)  # Its cache is in float16.


@pytest.mark.parametrize(("name", "changes"), CASES)
def test_each_family_under_its_modelfile(name, changes, ask, tmp_path):
    shapes = dict(families.stored(name)["shapes"])
    for layer in range(changes.get("num_hidden_layers", 0)):
        shapes |= {key.replace(".0.", f".{layer}."): shape for key, shape in shapes.items() if ".0." in key}
    base = families.write(tmp_path / "base", families.CONFIGS[name] | changes, shapes)
    if name == "gemma3":
        chat.write_gemma(base)
    model = opened(base)
    gguf.write(model, tmp_path / "out", "float32")
    prompt = conversation.of(QUESTION) if name == "gemma3" else QUESTION
    ids = model.codes.window((), model.layout.prompt(prompt).ids)
    assert_answers_as_we_do(ask(tmp_path / "out", {"prompt": QUESTION}), model, ids)


def test_gemma_4_with_the_request_that_its_card_shows(ask, tmp_path):
    base = chat.write_gemma(families.write_stored(tmp_path / "base", "gemma4", **WIDE_WINDOW))
    model = opened(base)
    gguf.write(model, tmp_path / "out", "float32")
    shown = re.search(r"<<'END'\n(.*)\nEND", (tmp_path / "out/README.md").read_text())[1]
    request = json.loads(shown)
    request["prompt"] = request["prompt"].replace("Hello!", QUESTION)
    ids = model.codes.window("A", model.layout.prompt(conversation.of(QUESTION)).ids)
    assert_answers_as_we_do(ask(tmp_path / "out", request), model, ids)
