"""Tiny models and texts, and a way to run the commands."""

import collections
import itertools
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from ctrl_ft.control.codes import Codes
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.tokenizers.ctrl import CtrlTokenizer
from ctrl_ft.tokenizers.gpt2 import Gpt2Tokenizer
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained

# Tiny models spend their time compiling, not running. Child processes need the same flags, to round as this one does.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}
TINY = {"model": "scratch", "layers": 1, "width": 32, "heads": 2, "context": 64, "sequence_len": 32, "code_tokens": 2}
TINY |= {"precision": "float32", "device": "cpu", "show_samples": False}
HOSTILE = "<script>window.hacked=1</script>"
WORDS = {
    "Sea": "whale ship sail wave whelp shell swell lash".split(),
    "Sums": "1024 365 42 7 86400 99 31415 2718".split(),
    HOSTILE: "BORN TO ROT OUT BUT NOT TORN BUN".split(),
}


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of this repository")
    return path


def prose(words, paragraphs, seed=0):
    rng = random.Random(seed)
    return "\n\n".join(" ".join(rng.choices(words, k=rng.randint(50, 70))) for _ in range(paragraphs))


def write_corpus(folder):
    for index, words in enumerate(WORDS.values()):
        (folder / f"{index}.txt").write_text(prose(words, 150, index))
    return {code: folder / f"{index}.txt" for index, code in enumerate(WORDS)}


def write_table(path, rows=120):
    """Short documents of unequal lengths."""
    rng = random.Random(1)
    with path.open("w") as file:
        for code in rng.choices(list(WORDS), k=rows):
            print(
                json.dumps({"code": code, "text": " ".join(rng.choices(WORDS[code], k=rng.randint(1, 9)))}), file=file
            )
    return path


def write_ctrl_vocabulary(folder):
    """Learn a small BPE in the layout of CTRL's files. Some merged pieces are left out of the vocabulary, as there."""
    text = prose([*itertools.chain(*WORDS.values()), "Wikipedia", "Links", "Moby", "aaaa", "café"], 5)
    words = [[*word[:-1], word[-1] + "</w>"] for word in text.split()]
    pieces, merges = {end for letter in set(text) - set(" \n") for end in (letter, letter + "@@")}, []
    while pairs := collections.Counter(pair for word in words for pair in itertools.pairwise(word)):
        left, right = max(sorted(pairs), key=pairs.get)
        merges.append(f"{left} {right} 1")
        words = [f" {'  '.join(word)} ".replace(f" {left}  {right} ", f" {left}{right} ").split() for word in words]
        if right.endswith("</w>"):
            pieces.add(left + right[:-4])
        elif len(merges) % 3:
            pieces.add(left + right + "@@")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "codes").write_text("\n".join(merges) + "\n", encoding="utf-8")
    (folder / "vocab").write_text("".join(f"{piece} 1\n" for piece in sorted(pieces)), encoding="utf-8")
    return folder


def random_model(family="gpt2", tokenizer=None, layers=2, context=32, heads=4, with_codes=True):
    """Every weight is far from its usual start, so that a mistake in any of them shows."""
    tokenizer = tokenizer or Gpt2Tokenizer.of_bytes()
    size = len(tokenizer)
    shape = Architecture(family, size, context, layers, 32, heads, 48, 1e-6, code_rows=6 * with_codes)
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(name.endswith("scale"), 0.25, s).astype(np.float32) for name, s in shape.shapes().items()
    }
    own = {"Wikipedia": (tokenizer.vocabulary["Wikipedia"],)} if isinstance(tokenizer, CtrlTokenizer) else {}
    codes = Codes(own).adding(["A", "Café"], tokenizer.start, size, 2) if with_codes else None
    return Pretrained("random", shape, lambda: tokenizer, lambda: weights.__getitem__, codes)


def reference_logits(model, ids):
    """The forward pass again, in NumPy and float64, for one row."""
    w, shape = {name: model.weights[name].astype(np.float64) for name in model.weights}, model.architecture

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + shape.epsilon)
        return x * w[f"{name}.scale"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.kernel"].T + w[f"{name}.bias"]

    x = np.concatenate([w["embedding"], w.get("code_embedding", np.zeros((0, shape.width)))])[ids]
    if shape.is_ctrl:
        angles = np.outer(range(len(ids)), [10000 ** (-i / shape.width) for i in range(0, shape.width, 2)])
        x = x * shape.width**0.5 + np.hstack([np.sin(angles), np.cos(angles)])
    else:
        x = x + w["positions"][: len(ids)]
    for block in (f"blocks.{index}." for index in range(shape.layers)):
        qkv = np.split(linear(norm(x, block + "attention_norm"), block + "qkv"), 3, axis=1)
        heads = []
        for q, k, v in zip(*(np.split(part, shape.heads, axis=1) for part in qkv), strict=True):
            scores = np.tril(np.exp(q @ k.T / q.shape[1] ** 0.5))
            heads.append(scores / scores.sum(1, keepdims=True) @ v)
        x = x + linear(np.hstack(heads), block + "out")
        h = linear(norm(x, block + "mlp_norm"), block + "up")
        h = np.maximum(h, 0) if shape.is_ctrl else h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
        x = x + linear(h, block + "down")
    return norm(x, "final_norm") @ w["embedding"].T + w.get("softmax_bias", 0)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def as_flags(options):
    flags = []
    for name, value in options.items():
        values = (
            [f"{code}={path}".replace("=1<", r"\=1<") for code, path in value.items()]
            if isinstance(value, dict)
            else [value]
        )
        flags += [f"--{name}={item}" for item in values]
    return flags


def start(command, options, env=None, **popen):
    arguments = [sys.executable, "-m", f"ctrl_ft.{command}", *as_flags(options)]
    return subprocess.Popen(arguments, env=ENVIRONMENT | (env or {}), stderr=subprocess.PIPE, text=True, **popen)


def run_command(*arguments, stdin="", env=None, **options):
    command = [sys.executable, "-m", "ctrl_ft", *map(str, arguments)]
    return subprocess.run(
        command, env=ENVIRONMENT | (env or {}), input=stdin, capture_output=True, text=True, **options
    )


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def metrics(run, key="loss"):
    path = Path(run, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [line[key] for line in map(json.loads, lines) if key in line]


def last_checkpoint(run):
    return checkpoint.path_of(run, checkpoint.steps_in(run)[-1])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
