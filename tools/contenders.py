"""One contender of a benchmark, in a process of its own: contenders.py NAME [KEY=VALUE ...] MODEL PRECISION.

Each is a generator that yields, after every round, the number of tokens it has just handled, with the seconds if it has
timed them itself. It runs one round for each line on stdin, and is idle in between.
Peers need no ctrl-ft, and get their best settings.
"""

import argparse
import concurrent.futures
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Generator, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

BATCH, LENGTH, NEW_TOKENS = 4, 256, 128
PROMPT = "It was the best of"
Rounds = Generator[float | tuple[float, float], None, None]


def _torch() -> tuple[Any, str]:
    import torch

    return torch, "cuda" if torch.cuda.is_available() else "cpu"


def _torch_model(model: str, dtype: str, **settings: Any) -> tuple[Any, Any, str]:
    import transformers

    torch, device = _torch()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), **settings)
    return torch, loaded.to(device), device


def _packed(model: str, table: str, length: int) -> Iterator[list[list[int]]]:
    """Windows of whole rows as (ids, positions, labels). Each row has as many code tokens as ctrl-ft gives it."""
    import transformers

    tokenizer, rows = (
        transformers.AutoTokenizer.from_pretrained(model),
        map(json.loads, Path(table).read_text().splitlines()),
    )
    window: list[tuple[int, int, int]] = []
    for row in itertools.cycle(rows):
        codes, text = list(range(9 if len(row) == 2 else 19)), [*tokenizer.encode(row["text"]), tokenizer.eos_token_id]
        tokens = list(zip(codes + text, range(length), [-100] * len(codes) + text, strict=False))
        if len(window) + len(tokens) > length:
            yield list(map(list, zip(*window, *[(0, 0, -100)] * (length - len(window)), strict=True)))
            window = []
        window += tokens


def train_transformers(
    model: str,
    precision: str,
    batch: int = BATCH,
    length: int = LENGTH,
    steps: int = 1,
    compiled: bool = False,
    lora: bool = False,
    table: str = "",
) -> Rounds:
    """With a `table`, it counts only the tokens that are scored."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(model)
    is_ctrl, rates = config.model_type == "ctrl", {name: 0.0 for name in vars(config) if name.endswith("_pdrop")}
    torch, loaded, device = _torch_model(model, precision if lora else "float32", **rates)
    if lora:
        import peft

        layers = ["Wq", "Wk", "Wv", "dense", "ffn.0", "ffn.2"] if is_ctrl else "all-linear"
        loaded = peft.get_peft_model(loaded, peft.LoraConfig(r=16, target_modules=layers))
    learned = [parameter for parameter in loaded.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(learned, 1e-4, fused=True)
    forward = torch.compile(loaded.train()) if compiled else loaded.train()
    windows, distance = _packed(model, table, length), torch.arange(length)[:, None] - torch.arange(length)
    for count in itertools.chain([1], itertools.repeat(steps)):
        scored = 0
        for _ in range(count):
            ids = torch.randint(loaded.config.vocab_size, (batch, length), device=device)
            given = {"input_ids": ids, "labels": ids}
            if table:
                ids, positions, labels = (
                    torch.tensor(list(itertools.islice(windows, batch))).transpose(0, 1).contiguous()
                )
                mask = (distance >= 0) & (distance <= positions[:, None, :, None])
                given = {"input_ids": ids, "labels": labels, "position_ids": positions, "attention_mask": mask}
            scored += int((given["labels"] >= 0).sum()) if table else batch * length
            with torch.autocast(device, getattr(torch, precision), enabled=precision != "float32"):
                loss = forward(**{name: value.to(device) for name, value in given.items()}, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(learned, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        yield scored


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


def train_ctrl_ft(
    model: str,
    precision: str,
    batch: int = BATCH,
    length: int = LENGTH,
    steps: int = 1,
    table: str = "",
    **options: object,
) -> Rounds:
    """The real command, frozen between its turns, and timed by the lines that it adds to its metrics."""
    with tempfile.TemporaryDirectory() as folder:
        options |= {"model": model, "input": table or f"Text={argparse.__file__}", "output": f"{folder}/run"}
        options |= {"batch_size": batch, "sequence_len": length, "precision": precision}
        options |= dict.fromkeys(["steps", "validate_every", "checkpoint_every", "checkpoint_minutes"], 100_000)
        flags = [f"--{name}={value}" for name, value in (options | {"keep_checkpoints": 1}).items()]
        columns = json.loads(Path(table).read_text().splitlines()[0]).keys() - {"text"} if table else ()
        flags += [f"--code_column={name}" for name in sorted(columns)]
        metrics = Path(folder, "run", "metrics.jsonl")
        with subprocess.Popen([sys.executable, "-m", "ctrl_ft.train", *flags]) as child:

            def reach(step: int) -> tuple[int, float]:
                while (done := metrics.read_bytes().count(b"\n") if metrics.exists() else 0) < step:
                    if child.poll() is not None:
                        sys.exit("Training ended.")
                    time.sleep(0.002)
                return done, time.perf_counter()

            try:
                reach(1)
                result: float | tuple[float, float] = batch * length
                while True:
                    child.send_signal(signal.SIGSTOP)
                    yield result
                    child.send_signal(signal.SIGCONT)
                    # A GPU finishes the steps that it was given while the command is frozen. They must not count.
                    first, began = reach(reach(0)[0] + (3 if steps > 1 else 0))
                    last, ended = reach(first + steps)
                    scored = sum(json.loads(line)["tokens"] for line in metrics.read_text().splitlines()[first:last])
                    result = scored if table else (last - first) * batch * length, ended - began
            finally:
                child.kill()


def sample_transformers(
    model: str, precision: str, batch: int = 1, compiled: bool = False, tokens: int = NEW_TOKENS
) -> Rounds:
    torch, loaded, device = _torch_model(model, precision)
    ids = torch.arange(300, 305, device=device).repeat(batch, 1)
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "attention_mask": torch.ones_like(ids)}
    if compiled:
        options["cache_implementation"] = "static"  # With this, generate calls torch.compile.
    while True:
        with torch.no_grad() if compiled else torch.inference_mode():
            loaded.generate(ids, do_sample=True, top_k=40, pad_token_id=0, **options).tolist()
        yield batch * tokens


def sample_ctranslate2(model: str, precision: str, batch: int = 1) -> Rounds:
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


def _prompts(length: int) -> Iterator[str]:
    """A prompt for each round, of about `length` tokens or else the usual one. No cache helps with a long one."""
    for number in itertools.count():
        yield f"{number}{' and' * length}" if length else PROMPT


def sample_ctrl_ft(model: str, precision: str, batch: int = 1, prompt: int = 0, **settings: Any) -> Rounds:
    """As the peers, it is kept from ending early. With a `prompt` of so many tokens, those are what is counted."""
    from ctrl_ft import api
    from ctrl_ft.runtime import process

    process.own()
    loaded, count = api.load(model, precision=precision), settings.pop("tokens", NEW_TOKENS)
    settings |= {"max_tokens": count, "min_tokens": count, "seed": 0}
    words = sorted(set(re.findall("[a-z]{4,}", " ".join(topics.values()).lower())))  # Those of Python's manual.
    settings["ban"] = [f" {word} " for word in words[: settings.pop("bans", 0)]]
    for text in _prompts(prompt):
        loaded.generate(text, next(iter(loaded.codes), None), samples=batch, **settings)
        yield prompt or batch * count


def sample_llama_cpp(model: str, precision: str, batch: int = 1, prompt: int = 0, tokens: int = NEW_TOKENS) -> Rounds:
    """Its server, on our export in Q8_0, under the same code."""
    from measuring import llama_server

    (code,) = json.loads(Path(model, "gguf", "control_codes.json").read_text()).values()
    body = {"n_predict": tokens, "ignore_eos": True, "top_p": 1, "min_p": 0, "cache_prompt": False}
    body["top_k"] = 1 if prompt else 40  # The server fails on a lone token that is part of a character.
    with llama_server(Path(model, "gguf", "model.gguf"), slots=batch) as url:
        for text in _prompts(prompt):
            asked = body | {"prompt": [code + text] * batch}
            urllib.request.urlopen(f"{url}/completion", json.dumps(asked).encode()).read()
            yield prompt or batch * tokens


def chat_ctrl_ft(model: str, precision: str, chats: int = 1, seconds: float = 8) -> Rounds:
    """So many clients each start a chat with no settings as soon as their last one ends."""
    from measuring import serving

    from ctrl_ft.weights.opening import open_tokenizer

    def client(url: str, number: int, deadline: float) -> str:
        messages, text = [{"role": "user", "content": f"Tell me a story about {number + 2} sailors."}], ""
        body, headers = (
            json.dumps({"messages": messages, "stream": True}).encode(),
            {"Content-Type": "application/json"},
        )
        while time.perf_counter() < deadline:
            with urllib.request.urlopen(urllib.request.Request(f"{url}/v1/chat/completions", body, headers)) as events:
                for line in itertools.takewhile(lambda _: time.perf_counter() < deadline, events):
                    if line.startswith(b"data: {"):
                        text += json.loads(line[6:])["choices"][0]["delta"].get("content", "")
        return text

    tokenizer = open_tokenizer(model)
    with serving(model) as (url, _), concurrent.futures.ThreadPoolExecutor(chats) as pool:
        while True:
            texts = pool.map(client, [url] * chats, range(chats), [time.perf_counter() + seconds] * chats)
            yield sum(len(tokenizer.encode(text)) for text in texts), seconds


def sample_saved_model(model: str, precision: str, batch: int = 1) -> Rounds:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(Path(model, "saved_model")))
    texts = {"prompt": [PROMPT] * batch, "control_code": ["Text"] * batch}
    params = {
        "max_tokens": NEW_TOKENS,
        "top_k": 40,
        "seed": 0,
        "temperature": 1.0,
        "top_p": 1.0,
        "penalty": 1.0,
        "guidance": 1.0,
    }
    while True:
        loaded.signatures["generate"](**{name: tf.constant(value) for name, value in (texts | params).items()})
        yield batch * NEW_TOKENS


def write_qwen3_5(folder: str, precision: str) -> Rounds:
    """Random weights in the shape of Qwen3.5-0.8B, with SmolLM2's tokenizer."""
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "vocab_size": 248_320}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16}
    config = transformers.Qwen3_5TextConfig(**sizes, tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=_torch()[0].bfloat16)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(folder)
    yield model.num_parameters()


def matmul_rate(_: str, precision: str) -> Rounds:
    """Yields the operations of large products."""
    torch, device = _torch()
    x, matrix = (torch.randn(rows, 768, dtype=getattr(torch, precision), device=device) for rows in (1024, 3072))
    while True:
        sum((x @ matrix.T)[0, 0] for _ in range(64)).item()
        yield 64 * 2 * 1024 * 3072 * 768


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


def main() -> None:
    name, *pairs, model, precision = sys.argv[1:]
    options = {key: json.loads(value) for key, value in (pair.split("=") for pair in pairs)}
    precision = options.pop("precision", precision)
    if "onednn" in options:
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(options.pop("onednn"))
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # Some libraries print.
        rounds = globals()[name](model, precision, **options)
        for _ in sys.stdin:
            print(json.dumps(next(rounds)), file=results, flush=True)
        rounds.close()


if __name__ == "__main__":
    main()
