# Written by tools/write_api_stub.py.
# mypy: disable-error-code=overload-overlap

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, overload

import keras

from ctrl_ft.control.codes import Blend
from ctrl_ft.inference.attribution import Attribution
from ctrl_ft.messages.errors import Diverged, Error, InputError, Interrupted
from ctrl_ft.settings.keywords import Inputs, PathLike
from ctrl_ft.training.progress import Callback

__all__ = [
    "Attribution",
    "Diverged",
    "Error",
    "InputError",
    "Interrupted",
    "Model",
    "Sample",
    "build_records",
    "devices",
    "evaluate",
    "export",
    "load",
    "plan",
    "serve",
    "synthesize",
    "train",
]

@dataclass(frozen=True)
class Sample:
    """`text` and `token_ids` hold the continuation alone."""

    control_code: Blend
    prompt: str
    text: str
    token_ids: list[int]
    finish_reason: str | None
    likeliest: list[list[str]]

class Model:
    """What `load` returns. The weights are read when they are first needed."""

    @property
    def keras(self) -> keras.Model: ...
    @property
    def codes(self) -> list[str]: ...
    @property
    def columns(self) -> dict[str, list[str]]: ...
    def check_code(self, control_code: Blend) -> None: ...
    def encode(self, text: str) -> list[int]: ...
    def code_ids(self, control_code: str | None = None) -> list[int]: ...
    def generate(
        self,
        prompts: str | Sequence[str] = "",
        control_code: Blend | Sequence[Blend] = None,
        *,
        samples: int = 1,
        topn: int = 0,
        max_tokens: int = 128,
        temperature: float = 1.0,
        top_k: int = 40,
        top_p: float = 1.0,
        penalty: float = 1.0,
        guidance: float | None = None,
        plausibility: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        config: PathLike | None = None,
    ) -> list[Sample]: ...
    def stream(
        self,
        prompt: str = "",
        control_code: Blend = None,
        *,
        max_tokens: int = 128,
        temperature: float = 1.0,
        top_k: int = 40,
        top_p: float = 1.0,
        penalty: float = 1.0,
        guidance: float | None = None,
        plausibility: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        config: PathLike | None = None,
    ) -> Iterator[str]: ...
    @overload
    def attribute(self, text: str, prior: Blend = None) -> list[Attribution]: ...
    @overload
    def attribute(self, text: Iterable[str], prior: Blend = None) -> list[list[Attribution]]: ...

def load(
    model: PathLike,
    *,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    gpus: str | None = None,
    cpu_replicas: int = 1,
    memory_growth: bool = True,
    memory_limit: str | None = None,
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    quantize: Literal["none", "int8"] = "none",
    base_model: PathLike | None = None,
    config: PathLike | None = None,
) -> Model: ...
def build_records(
    *,
    encoding: str | None = None,
    input: Inputs = (),
    text_column: str = "text",
    code_column: str | Sequence[str] = ("code",),
    code_separator: str | None = None,
    prompt_column: str | None = None,
    code_case: Literal["refuse", "merge", "keep"] = "refuse",
    validation_fraction: float = 0.05,
    validation_input: Inputs = (),
    model: PathLike = "distilbert/distilgpt2",
    output: PathLike | None = None,
    config: PathLike | None = None,
) -> dict[str, Any]: ...
def train(
    *,
    callbacks: Sequence[Callback] = (),
    device: Literal["auto", "cpu", "gpu"] = "auto",
    gpus: str | None = None,
    cpu_replicas: int = 1,
    memory_growth: bool = True,
    memory_limit: str | None = None,
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    quantize: Literal["none", "int8"] = "none",
    encoding: str | None = None,
    input: Inputs = (),
    text_column: str = "text",
    code_column: str | Sequence[str] = ("code",),
    code_separator: str | None = None,
    prompt_column: str | None = None,
    code_case: Literal["refuse", "merge", "keep"] = "refuse",
    validation_fraction: float = 0.05,
    validation_input: Inputs = (),
    model: PathLike = "distilbert/distilgpt2",
    records: PathLike | Sequence[PathLike] = (),
    output: PathLike | None = None,
    strategy: Literal["single", "mirrored", "multi_worker"] = "single",
    all_reduce: Literal["auto", "nccl", "ring"] = "auto",
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int = 8,
    sequence_len: int | None = None,
    seed: int = 0,
    method: Literal["full", "lora"] = "full",
    lora_rank: int = 16,
    optimizer: Literal["adamw", "adafactor", "adagrad"] | None = None,
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    schedule: Literal["linear", "cosine", "constant"] = "linear",
    weight_decay: float = 0.01,
    clip_norm: float = 1.0,
    dropout: float = 0.0,
    code_tokens: int | None = None,
    code_learning_rate: float = 0.003,
    no_code_share: float = 0.1,
    contrast: float = 0.25,
    crossover: float | None = None,
    balance: float = 0.75,
    micro_batch_size: int | None = None,
    recompute: bool | None = None,
    half_gradients: bool | None = None,
    loss_chunk: int | None = None,
    deterministic: bool = False,
    validate_every: int | None = None,
    patience: int = 0,
    keep_best: bool | None = None,
    checkpoint_every: int = 500,
    checkpoint_minutes: float = 15.0,
    keep_checkpoints: int = 2,
    show_samples: bool = True,
    max_restarts: int = 0,
    hang_seconds: float = 1800.0,
    cpu_fallback: bool = False,
    family: Literal["ctrl", "gpt2", "llama"] = "ctrl",
    layers: int = 2,
    width: int = 64,
    heads: int = 4,
    context: int = 256,
    config: PathLike | None = None,
) -> Path: ...
def plan(
    *,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    gpus: str | None = None,
    cpu_replicas: int = 1,
    memory_growth: bool = True,
    memory_limit: str | None = None,
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    quantize: Literal["none", "int8"] = "none",
    encoding: str | None = None,
    input: Inputs = (),
    text_column: str = "text",
    code_column: str | Sequence[str] = ("code",),
    code_separator: str | None = None,
    prompt_column: str | None = None,
    code_case: Literal["refuse", "merge", "keep"] = "refuse",
    validation_fraction: float = 0.05,
    validation_input: Inputs = (),
    model: PathLike = "distilbert/distilgpt2",
    records: PathLike | Sequence[PathLike] = (),
    output: PathLike | None = None,
    strategy: Literal["single", "mirrored", "multi_worker"] = "single",
    all_reduce: Literal["auto", "nccl", "ring"] = "auto",
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int = 8,
    sequence_len: int | None = None,
    seed: int = 0,
    method: Literal["full", "lora"] = "full",
    lora_rank: int = 16,
    optimizer: Literal["adamw", "adafactor", "adagrad"] | None = None,
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    schedule: Literal["linear", "cosine", "constant"] = "linear",
    weight_decay: float = 0.01,
    clip_norm: float = 1.0,
    dropout: float = 0.0,
    code_tokens: int | None = None,
    code_learning_rate: float = 0.003,
    no_code_share: float = 0.1,
    contrast: float = 0.25,
    crossover: float | None = None,
    balance: float = 0.75,
    micro_batch_size: int | None = None,
    recompute: bool | None = None,
    half_gradients: bool | None = None,
    loss_chunk: int | None = None,
    deterministic: bool = False,
    validate_every: int | None = None,
    patience: int = 0,
    keep_best: bool | None = None,
    checkpoint_every: int = 500,
    checkpoint_minutes: float = 15.0,
    keep_checkpoints: int = 2,
    show_samples: bool = True,
    max_restarts: int = 0,
    hang_seconds: float = 1800.0,
    cpu_fallback: bool = False,
    family: Literal["ctrl", "gpt2", "llama"] = "ctrl",
    layers: int = 2,
    width: int = 64,
    heads: int = 4,
    context: int = 256,
    config: PathLike | None = None,
) -> dict[str, Any]: ...
def export(
    *,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    gpus: str | None = None,
    cpu_replicas: int = 1,
    memory_growth: bool = True,
    memory_limit: str | None = None,
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    quantize: Literal["none", "int8"] = "none",
    model: PathLike | None = None,
    base_model: PathLike | None = None,
    output: PathLike | None = None,
    format: Literal["saved_model", "huggingface", "ctrl_ft", "adapter", "peft", "gguf"] = "saved_model",
    config: PathLike | None = None,
) -> Path: ...
def evaluate(
    *,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    gpus: str | None = None,
    cpu_replicas: int = 1,
    memory_growth: bool = True,
    memory_limit: str | None = None,
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    quantize: Literal["none", "int8"] = "none",
    encoding: str | None = None,
    input: Inputs = (),
    text_column: str = "text",
    code_column: str | Sequence[str] = ("code",),
    code_separator: str | None = None,
    prompt_column: str | None = None,
    code_case: Literal["refuse", "merge", "keep"] = "refuse",
    validation_fraction: float = 0.05,
    validation_input: Inputs = (),
    model: PathLike | Sequence[PathLike] = (),
    base_model: PathLike | None = None,
    records: PathLike | Sequence[PathLike] = (),
    output: PathLike | None = None,
    samples: int = 24,
    max_tokens: int = 48,
    guidance: float | None = None,
    seed: int = 0,
    max_codes: int = 12,
    reference_model: PathLike | None = None,
    config: PathLike | None = None,
) -> dict[str, Any]: ...
def synthesize(
    *,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    gpus: str | None = None,
    cpu_replicas: int = 1,
    memory_growth: bool = True,
    memory_limit: str | None = None,
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    quantize: Literal["none", "int8"] = "none",
    model: PathLike | None = None,
    base_model: PathLike | None = None,
    max_tokens: int = 512,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    penalty: float = 1.0,
    guidance: float | None = None,
    plausibility: float | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
    rows: int | None = None,
    output: PathLike | None = None,
    control_code: str | None = None,
    records: PathLike | None = None,
    config: PathLike | None = None,
) -> dict[str, Any]: ...
def devices() -> dict[str, Any]: ...
def serve(
    *,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    gpus: str | None = None,
    cpu_replicas: int = 1,
    memory_growth: bool = True,
    memory_limit: str | None = None,
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    quantize: Literal["none", "int8"] = "none",
    model: PathLike | None = None,
    base_model: PathLike | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    config: PathLike | None = None,
) -> None: ...
