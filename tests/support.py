"""Tiny models and texts, and a way to run the commands."""

import collections
import dataclasses
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from ctrl_ft.control.codes import Codes
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.families import FAMILIES
from ctrl_ft.model.architecture import BlockTraits
from ctrl_ft.model.rope import Rope
from ctrl_ft.settings import config
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.tokenizers.byte_level import BYTE_SPELLING, describe
from ctrl_ft.tokenizers.ctrl import CtrlTokenizer
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer, added_token
from ctrl_ft.training import new_codes, recipe
from ctrl_ft.training.resolved import ResolvedRun
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained

# Tiny models spend their time compiling, not running. Child processes need the same flags, to round as this one does.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters --xla_cpu_parallel_codegen_split_count=1",
)

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}
TINY = {"model": "scratch", "layers": 1, "width": 32, "heads": 2, "context": 64, "sequence_len": 32, "code_tokens": 2}
TINY |= {"precision": "float32", "device": "cpu", "show_samples": False, "distill_steps": 0, "labeller": False}
TINY |= {"keep_checkpoints": 2}
OTHER_TRAITS = {"positions": "rotary", "head_width": 6, "kv_heads": 2, "qk_norm": "head"}
OTHER_TRAITS |= {"norm": "rms", "mlp": "gated_silu", "biases": ("qkv",), "tied": False}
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


def random_model(
    family="gpt2", tokenizer=None, layers=2, context=32, heads=4, with_codes=True, names=("A", "Café"), **traits
):
    """Every weight is far from its usual start, so that a mistake in any of them shows."""
    tokenizer = tokenizer or HuggingFaceTokenizer.of_bytes()
    size = len(tokenizer)
    sized = FAMILIES[family].sized(size, context, layers, 32, heads)
    if traits.get("positions") == "rotary":
        traits = {"blocks": (BlockTraits(Rope(width=6, theta=1000.0)),) * layers} | traits
    architecture = dataclasses.replace(
        sized, hidden=48, epsilon=1e-6, code_rows=2 * (1 + len(names)) * with_codes, **traits
    )
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(name.endswith("scale"), 0.25, s).astype(np.float32)
        for name, s in architecture.shapes().items()
    }
    own = {"Wikipedia": (tokenizer.vocabulary["Wikipedia"],)} if isinstance(tokenizer, CtrlTokenizer) else {}
    codes = Codes(own).with_new_codes(names, tokenizer.start, size, 2) if with_codes else None
    codes = codes and dataclasses.replace(codes, default_guidance=1.5)
    return Pretrained("random", architecture, lambda: tokenizer, lambda: weights.__getitem__, codes)


def built(source, precision="float32", method=None, int8=False, **setup):
    """The Keras model, set up as for `--method`, or frozen."""
    from ctrl_ft.model.lora import Lora
    from ctrl_ft.model.setup import Setup
    from ctrl_ft.model.transformer import Transformer

    setup |= {
        "quantization": Quantization("int8" if int8 else "none"),
        "lora": Lora(2, 0) if method == "lora" else None,
    }
    model = Transformer(source.architecture, Setup(precision=precision, **setup))
    if method is None:
        model.trainable = False
    return model.load(source.weights, compact=int8 or method == "lora")


def logits_of(model, ids, positions=None):
    return model(np.array([ids], "i"), positions and np.array([positions], "i"))[0].numpy()


def resolved_run(plan=None, **options):
    settled = {
        "steps": 1,
        "optimizer": "adamw",
        "learning_rate": 1e-3,
        "warmup_steps": 0,
        "code_tokens": 8,
        "code_learning_rate": 3e-3,
        "crossover": 0,
        "replay": 0,
    }
    return ResolvedRun(config.Train(**settled | options), Recipe(), plan)


def with_codes(base, records, count):
    """The model that a run would start from."""
    frequencies = Frequencies(records)
    return new_codes.with_codes(base, records, frequencies, count, {}, recipe.work_out(records, base, frequencies))


def texts_in(row):
    """The places of each text of a window, with those that it shares. A text ends where no later token sees it."""
    ends = [at for at in range(len(row.ids)) if row.seen_until[at] == at + 1]
    return [[at for at in range(end + 1) if row.seen_until[at] > end] for end in ends]


def reference_logits(model, ids):
    """The forward pass again, in NumPy and float64, for one row."""
    w, traits = {name: model.weights[name].astype(np.float64) for name in model.weights}, model.architecture

    def norm(x, name):
        if traits.norm == "rms":
            return x / np.sqrt((x**2).mean(-1, keepdims=True) + traits.epsilon) * w[f"{name}.scale"]
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + traits.epsilon)
        return x * w[f"{name}.scale"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.kernel"].T + w.get(f"{name}.bias", 0)

    def placed(x, name):
        x = norm(x, name) if traits.qk_norm == "head" else x
        if traits.positions != "rotary":
            return x
        rates = traits.rope.theta ** (-np.arange(0, traits.head_width, 2) / traits.head_width)
        real, imaginary = np.split(x, 2, axis=1)
        turned = (real + 1j * imaginary) * np.exp(1j * np.outer(range(len(x)), rates))
        return np.hstack([turned.real, turned.imag])

    x = np.concatenate([w["embedding"], w.get("code_embedding", np.zeros((0, traits.width)))])[ids]
    if traits.positions == "sinusoid":
        angles = np.outer(range(len(ids)), [10000 ** (-i / traits.width) for i in range(0, traits.width, 2)])
        x = x * traits.width**0.5 + np.hstack([np.sin(angles), np.cos(angles)])
    elif traits.positions == "learned":
        x = x + w["positions"][: len(ids)]
    for block in (f"blocks.{index}." for index in range(traits.layers)):
        qkv = np.split(linear(norm(x, block + "attention_norm"), block + "qkv"), traits.heads + 2 * traits.kv_heads, 1)
        heads = []
        for head in range(traits.heads):
            shared = traits.heads + head * traits.kv_heads // traits.heads
            q, k = placed(qkv[head], block + "query_norm"), placed(qkv[shared], block + "key_norm")
            scores = np.tril(np.exp(q @ k.T / q.shape[1] ** 0.5))
            heads.append(scores / scores.sum(1, keepdims=True) @ qkv[shared + traits.kv_heads])
        x = x + linear(np.hstack(heads), block + "out")
        h = linear(norm(x, block + "mlp_norm"), block + "up")
        if traits.mlp == "gated_silu":
            h = h[:, : traits.hidden] / (1 + np.exp(-h[:, : traits.hidden])) * h[:, traits.hidden :]
        elif traits.mlp == "gelu":
            h = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
        x = x + linear(np.maximum(h, 0) if traits.mlp == "relu" else h, block + "down")
    return norm(x, "final_norm") @ w.get("softmax", w["embedding"]).T + w.get("softmax_bias", 0)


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
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the child would inherit its being ignored.
    try:
        return subprocess.Popen(arguments, env=ENVIRONMENT | (env or {}), stderr=subprocess.PIPE, text=True, **popen)
    finally:
        signal.signal(signal.SIGHUP, before)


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


def write_tokenizer(folder, kind):
    """Learn a small tokenizer in the manner of Llama 2 ("sentencepiece") or of Llama 3 ("llama3")."""
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
    space, letters = (
        ("Ġ", BYTE_SPELLING)
        if kind == "llama3"
        else ("▁", [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁.whalesipIt"])
    )
    merges = [("w", "h"), ("wh", "a"), ("l", "e"), ("wha", "le"), (space, "whale"), (space, "s"), (space, "I")]
    merges += [(".", "Ċ"), (".Ċ", "Ċ")] if kind == "llama3" else []
    vocabulary = {piece: index for index, piece in enumerate([*letters, *map("".join, merges)])}
    size, description = len(vocabulary), describe(vocabulary, merges)
    description["added_tokens"] = [added_token(size, "<s>"), added_token(size + 1, "</s>")]
    frame = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    description["post_processor"] = {
        "type": "TemplateProcessing",
        "single": frame,
        "pair": [*frame, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [size], "tokens": ["<s>"]}},
    }
    if kind == "llama3":
        split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
        steps = [split, description["pre_tokenizer"] | {"use_regex": False}]
        description |= {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        description["added_tokens"].append(added_token(size + 2, "<think>", special=False))
    else:
        description["model"]["byte_fallback"] = True
        description["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        }
        steps = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        description["decoder"] = {
            "type": "Sequence",
            "decoders": [*steps, {"type": "Strip", "content": " ", "start": 1, "stop": 0}],
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": {"content": "</s>"}}))
    return folder


ATTRIBUTES = {
    "animal": {"cat": ["cat", "cub", "calf"], "dog": ["dog", "dingo", "doe"]},
    "size": {"small": ["1", "2", "3"], "large": ["700", "800", "900"]},
    "mood": {"calm": ["."], "loud": ["!"]},
}
UNSEEN = "dog", "large", "calm"


def write_attributes(path, rows=900):
    """Each text names its three attributes, and has a word of chance. No row is `UNSEEN`."""
    rng, cells = random.Random(0), [cell for cell in itertools.product(*ATTRIBUTES.values()) if cell != UNSEEN]
    with path.open("w") as file:
        for cell in rng.choices(cells, k=rows):
            animal, size, mood = (rng.choice(own[code]) for own, code in zip(ATTRIBUTES.values(), cell, strict=True))
            text = f"{animal} {size} {''.join(rng.choices('HJKMQVWXZ', k=6))}{mood}"
            print(json.dumps({"text": text, **dict(zip(ATTRIBUTES, cell, strict=True))}), file=file)
    return path


def attributes_of(text):
    words = {*text.split(), text[-1:]}
    return tuple(code for column in ATTRIBUTES.values() for code, own in column.items() if words & set(own))
