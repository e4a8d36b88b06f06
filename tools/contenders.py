"""One contender of a benchmark, in a process of its own: contenders.py NAME MODEL PRECISION.

Each is a generator that yields, after every round, the number of tokens it has just handled. It runs one round for each
line on stdin, and is idle in between. Peers need no ctrl-ft, and get their best settings.
"""

import argparse
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

BATCH, LENGTH, NEW_TOKENS = 4, 256, 128
PROMPT = "It was the best of"
Rounds = Generator[float, None, None]


def _torch() -> tuple[Any, str]:
    import torch

    return torch, "cuda" if torch.cuda.is_available() else "cpu"


def _torch_model(model: str, dtype: str, **settings: Any) -> tuple[Any, Any, str]:
    import transformers

    torch, device = _torch()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), **settings)
    return torch, loaded.to(device), device


def _torch_steps(torch: Any, model: Any, device: str, precision: str, batch: int) -> Rounds:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    while True:
        ids = torch.randint(50_000, (batch, LENGTH), device=device)
        with torch.autocast(device, getattr(torch, precision), enabled=precision != "float32"):
            loss = model.train()(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        yield batch * LENGTH


def train_transformers(model: str, precision: str, compiled: bool = False) -> Rounds:
    torch, loaded, device = _torch_model(model, "float32", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    return _torch_steps(torch, torch.compile(loaded) if compiled else loaded, device, precision, BATCH)


def train_peft(model: str, precision: str) -> Rounds:
    import peft

    torch, loaded, device = _torch_model(model, precision, resid_pdrop=0.0, embd_pdrop=0.0)
    adapters = peft.LoraConfig(r=16, target_modules=["Wq", "Wk", "Wv", "dense", "ffn.0", "ffn.2"])
    return _torch_steps(torch, peft.get_peft_model(loaded, adapters), device, precision, 1)


def train_keras_hub(model: str, precision: str) -> Rounds:
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # The contenders share the card.
    import keras
    import keras_hub
    import numpy as np
    from huggingface_hub import hf_hub_download

    keras.config.set_dtype_policy("float32" if precision == "float32" else f"mixed_{precision}")
    folder = Path(hf_hub_download(model, "config.json")).parent
    task = keras_hub.models.GPT2CausalLM(keras_hub.models.GPT2Backbone.from_preset(str(folder), dropout=0.0), None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    task.compile(keras.optimizers.AdamW(1e-4, global_clipnorm=1.0), loss, weighted_metrics=[], jit_compile=True)
    while True:
        ids = np.random.randint(50_000, size=(BATCH, LENGTH + 1))
        task.train_on_batch({"token_ids": ids[:, :-1], "padding_mask": np.ones((BATCH, LENGTH), bool)}, ids[:, 1:])
        yield BATCH * LENGTH


def train_ctrl_ft(model: str, precision: str, batch: int = BATCH, method: str = "") -> Rounds:
    """The real command, frozen between its turns."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--batch_size {batch} --sequence_len {LENGTH} --steps 1000 --precision {precision} {method}".split()
        flags += [f"--model={model}", f"--input=Text={argparse.__file__}", f"--output={folder}/run"]
        metrics, steps = Path(folder, "run", "metrics.jsonl"), 0
        with subprocess.Popen([sys.executable, "-m", "ctrl_ft.train", *flags]) as child:
            try:
                while child.poll() is None:
                    time.sleep(0.005)
                    if metrics.exists() and metrics.read_bytes().count(b"\n") > steps:
                        child.send_signal(signal.SIGSTOP)
                        steps += 1
                        yield batch * LENGTH
                        child.send_signal(signal.SIGCONT)
            finally:
                child.kill()


def sample_transformers(model: str, precision: str, batch: int) -> Rounds:
    torch, loaded, device = _torch_model(model, precision)
    ids = torch.arange(300, 305, device=device).repeat(batch, 1)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    while True:
        with torch.inference_mode():
            loaded.generate(ids, do_sample=True, top_k=40, pad_token_id=0, **lengths).tolist()
        yield batch * NEW_TOKENS


def sample_ctranslate2(model: str, precision: str, batch: int) -> Rounds:
    """On a CPU it has no 16-bit type, and computes in float32."""
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(model).convert(folder, force=True)
        kind = precision if ctranslate2.get_cuda_device_count() else "float32"
        generator = ctranslate2.Generator(folder, "auto", compute_type=kind, intra_threads=os.cpu_count())
    prompts = [PROMPT.replace(" ", " Ġ").split()] * batch
    options = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS, "include_prompt_in_result": False}
    while True:
        yield sum(
            len(result.sequences_ids[0]) for result in generator.generate_batch(prompts, sampling_topk=40, **options)
        )


def sample_ctrl_ft(model: str, precision: str, batch: int, prompt: str = PROMPT, **settings: Any) -> Rounds:
    from ctrl_ft import api

    loaded = api.load(model, precision=precision)
    while True:
        samples = loaded.generate(
            prompt, "Text", samples=batch, seed=0, **{"guidance": 1, "max_tokens": NEW_TOKENS} | settings
        )
        yield sum(len(sample.token_ids) for sample in samples)


def sample_saved_model(model: str, precision: str, batch: int) -> Rounds:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(Path(model, "saved_model")))
    texts = {"prompt": [PROMPT] * batch, "control_code": ["Text"] * batch}
    knobs = {
        "max_tokens": NEW_TOKENS,
        "top_k": 40,
        "seed": 0,
        "temperature": 1.0,
        "top_p": 1.0,
        "penalty": 1.0,
        "guidance": 1.0,
    }
    while True:
        loaded.signatures["generate"](**{name: tf.constant(value) for name, value in (texts | knobs).items()})
        yield batch * NEW_TOKENS


def matmul_rate(_: str, precision: str) -> Rounds:
    """Yields the operations of large products."""
    torch, device = _torch()
    x, matrix = (torch.randn(rows, 768, dtype=getattr(torch, precision), device=device) for rows in (1024, 3072))
    while True:
        sum((x @ matrix.T)[0, 0] for _ in range(64)).item()
        yield 64 * 2 * 1024 * 3072 * 768


def memory_bandwidth(*_: str) -> Rounds:
    """Yields the bytes that a sum has read."""
    torch, device = _torch()
    values = torch.randn(2**27, device=device)
    while True:
        sum(values.sum() for _ in range(16)).item()
        yield 16 * values.nbytes


def tokenize_fastbpe(text: str, vocabulary: str) -> Rounds:
    import fastBPE

    bpe = fastBPE.fastBPE(f"{vocabulary}/codes", f"{vocabulary}/vocab")
    with open(text, encoding="utf-8") as file:
        while lines := file.readlines(5_000_000):
            bpe.apply([line.rstrip("\n") for line in lines])
    yield Path(text).stat().st_size


def tokenize_transformers(text: str, vocabulary: str) -> Rounds:
    import transformers

    tokenizer = transformers.CTRLTokenizer(f"{vocabulary}/vocab.json", f"{vocabulary}/merges.txt")
    with open(text, encoding="utf-8") as file:
        while part := file.read(500_000):
            tokenizer.encode(part)
            yield len(part)


CONTENDERS: dict[str, Callable[[str, str], Rounds]] = {
    **{f.__name__: f for f in (train_ctrl_ft, train_transformers, train_peft, train_keras_hub)},
    **{f.__name__: f for f in (tokenize_fastbpe, tokenize_transformers, matmul_rate, memory_bandwidth)},
    **{
        f"{f.__name__}_{batch}": functools.partial(f, batch=batch)
        for f in (sample_transformers, sample_ctranslate2, sample_ctrl_ft, sample_saved_model)
        for batch in (1, 8)
    },
    "train_ctrl_ft_lora": functools.partial(train_ctrl_ft, batch=1, method="--method lora --memory_limit 5.5GB"),
    "train_transformers_compiled": functools.partial(train_transformers, compiled=True),
    "sample_ctrl_ft_guided": functools.partial(sample_ctrl_ft, batch=1, guidance=None),
    "sample_ctrl_ft_sliding": functools.partial(sample_ctrl_ft, batch=1, prompt=" and so on" * 338, max_tokens=512),
}


def main() -> None:
    name, model, precision = sys.argv[1:]
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # Some libraries print.
        rounds = CONTENDERS[name](model, precision)
        for _ in sys.stdin:
            print(next(rounds), file=results, flush=True)
        rounds.close()


if __name__ == "__main__":
    main()
