"""Write a model as GGUF, for llama.cpp and Ollama."""

import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from ctrl_ft.exports import card, gguf_metadata, gguf_tokenizer, ollama, ollama_engine, sampling, suppressed
from ctrl_ft.families import FAMILIES
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.model.architecture import LAYER_EMBEDDING, Architecture, Delta
from ctrl_ft.storage import bands, files
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.weights.pretrained import Pretrained

# For each precision: the type of the matrices, and that of the file.
_TYPES = {
    "float32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "int8": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "bfloat16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}
# In these, llama.cpp's RoPE pairs neighbouring features. transformers pairs each with one in the head's other half.
_INTERLEAVED_ROPE = ("llama", "smollm3", "granite", "mistral3")
_GEMMA_27B_LAYERS = 62
_NAMED_AS = {"granitemoehybrid": "granite"}  # Without Mamba it is that, to llama.cpp.
_RENAMED = {"layer_scalar": "layer_scalar.weight", "dt_bias": "dt_proj.bias"}  # As llama.cpp's own converter does.


def _converted_for_delta(key: str, tensor: np.ndarray, delta: Delta) -> np.ndarray:
    """Convert a block's tensor for llama.cpp, in a model that has the gated delta rule.

    llama.cpp interleaves the value heads of different key heads. transformers has those of one key head side by side.
    """
    layer = key.split(".")[2]
    if layer == "ssm_a":
        tensor = -np.exp(tensor)
    if layer == "ssm_norm" or not layer.startswith(("ssm_", "attn_qkv", "attn_gate")):
        return tensor
    axis = 1 if layer == "ssm_out" else 0
    query_channels, key_channels, _ = delta.channels
    start = query_channels + key_channels if layer in ("attn_qkv", "ssm_conv1d") else 0  # Of the values.
    values = np.arange(start, tensor.shape[axis])
    by_key_head = values.reshape(delta.key_heads, delta.value_heads // delta.key_heads, -1)
    order = np.append(np.arange(start), by_key_head.swapaxes(0, 1))
    return tensor.take(order, axis)


def _converted(key: str, tensor: np.ndarray, architecture: Architecture, gguf_family: str) -> np.ndarray:
    """Convert a block's tensor from transformers' conventions to llama.cpp's. `key` is llama.cpp's name for it."""
    if tensor.ndim == 3:  # A convolution's `[channels, 1, taps]`.
        tensor = tensor[:, 0]
    if (".attn_q." in key or ".attn_k." in key) and gguf_family in _INTERLEAVED_ROPE:
        halves = tensor.reshape(-1, 2, architecture.head_width // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)
    if ".attn_q_norm." in key and gguf_family == "gemma3":
        # llama.cpp infers the scale of queries from the model's depth, so the norm makes up any difference.
        is_27b = architecture.layers == _GEMMA_27B_LAYERS
        built_in = (architecture.head_width * architecture.heads / architecture.width) ** 0.5 if is_27b else 1
        return np.asarray(tensor * np.float32(architecture.query_scale / built_in))
    if ".attn_q_norm." in key and architecture.rope and ollama_engine.ignores_yarn_factor(architecture):
        # The factor multiplies the rotated features of queries and of keys, so the queries can take it twice.
        scaled = tensor.copy()
        scaled[: architecture.rope.width] *= architecture.rope.attention_factor**2
        return scaled
    if architecture.delta:
        return _converted_for_delta(key, tensor, architecture.delta)
    return tensor


def _gguf_key(names: gguf.TensorNameMap, transformers_key: str) -> str:
    layer, _, leaf = transformers_key.rpartition(".")
    renamed = f"{layer}.{_RENAMED.get(leaf, leaf)}"
    return str(names.get_name(renamed, try_suffixes=(".weight", ".bias")))


def _tensors(model: Pretrained, gguf_family: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield every tensor of the file in float32, under llama.cpp's name for it."""
    architecture = model.architecture
    weights = model.weights
    family = FAMILIES[_NAMED_AS.get(architecture.family, architecture.family)]
    by_name = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.TensorNameMap(by_name[gguf_family], architecture.layers)

    embeddings = [name for name in ("embedding", "code_embedding") if name in weights]
    yield "token_embd.weight", np.concatenate([weights[name] for name in embeddings])
    if suppressed.ids(model) or not architecture.tied or gguf_family == "olmo2":
        yield "output.weight", suppressed.softmax(model)
    yield from gguf_metadata.rope_factors(architecture)
    for name in weights:
        if name in ("embedding", "code_embedding", "softmax"):
            continue
        tensor = weights[name]
        if name == LAYER_EMBEDDING:
            tensor = bands.resized(tensor, len(tensor) + architecture.code_rows)
        for transformers_key, part in family.split(name, tensor, architecture).items():
            key = _gguf_key(names, transformers_key)
            if name.startswith("blocks."):
                yield key, _converted(key, part, architecture, gguf_family)
            else:
                yield key, part


def _stays_in_float32(key: str, tensor: np.ndarray, tensor_type: gguf.GGMLQuantizationType) -> bool:
    """Whether a tensor is not to be quantized: a vector, a convolution's taps, or rows that blocks do not divide."""
    if len(tensor.shape) == 1 or "conv1d" in key or ".conv." in key:
        return True
    block_size, _ = gguf.GGML_QUANT_SIZES[tensor_type]  # Q8_0 takes rows in blocks of 32.
    return bool(tensor.shape[1] % block_size)


def _add_tensor(writer: gguf.GGUFWriter, key: str, tensor: np.ndarray, tensor_type: gguf.GGMLQuantizationType) -> None:
    """Add a float32 tensor to the file in `tensor_type`. A lazy matrix is read and converted a band at a time."""
    if not bands.is_lazy(tensor):
        writer.add_tensor(key, gguf.quantize(tensor, tensor_type), raw_dtype=tensor_type)
        return
    assert writer.temp_file  # The embedding comes first, and opens it.
    size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor_type))
    writer.add_tensor_info(key, tensor.shape, tensor.dtype, size, raw_dtype=tensor_type)
    for band in bands.of(tensor):
        writer.temp_file.write(gguf.quantize(band, tensor_type).tobytes())
    writer.write_padding(writer.temp_file, size)


def _warn_about_ollama(model: Pretrained) -> None:
    if ollama_engine.ignores_template(model.architecture):
        console.warn(
            "Ollama ignores the Modelfile's template for Gemma 4, so `ollama run` and its chats drop the control code. "
            "Use llama-server, or send Ollama a raw prompt as the export's README.md shows."
        )
    unsupported = ollama_engine.unsupported(model.architecture)
    if unsupported:
        console.warn(
            f"Ollama does not follow this model's {unsupported}, so it fails or gives other text. Use llama-server."
        )


def write(model: Pretrained, path: Path, precision: str) -> None:
    """Write model.gguf, a Modelfile for Ollama, and a card. The precision "int8" is llama.cpp's Q8_0."""
    family = FAMILIES[model.architecture.family]
    tokenizer = model.tokenizer
    if family.gguf is None or not isinstance(tokenizer, HuggingFaceTokenizer):
        raise InputError(
            f"ctrl-ft writes no GGUF for {family.name}, which {model.name} is. Pass {flag('format', 'huggingface')}."
        )
    tensor_type, file_type = _TYPES[precision]
    with files.new_folder(path) as folder:
        writer = gguf.GGUFWriter(folder / "model.gguf", family.gguf, use_temp_file=True)
        writer.add_file_type(file_type)
        gguf_metadata.add(writer, model.architecture)
        defaults = sampling.defaults(model)
        writer.add_sampling_temp(defaults.temperature)
        writer.add_sampling_min_p(defaults.min_p)
        gguf_tokenizer.add(writer, model, tokenizer)
        ollama_engine.add_keys(writer, model.architecture, tokenizer)
        for key, tensor in _tensors(model, family.gguf):
            is_exact = _stays_in_float32(key, tensor, tensor_type)
            _add_tensor(writer, key, tensor, gguf.GGMLQuantizationType.F32 if is_exact else tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

        gap = gguf_tokenizer.gap(model, tokenizer)
        files.write_text(folder / "Modelfile", ollama.modelfile(model, gap))
        card.write(model, folder, "gguf")
    _warn_about_ollama(model)
