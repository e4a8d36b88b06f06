"""Write a model as GGUF, for llama.cpp and Ollama."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from ctrl_ft.exports import card, gguf_metadata, gguf_tokenizer, ollama, unwritten
from ctrl_ft.families import FAMILIES
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture, Delta
from ctrl_ft.storage import files
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.weights.pretrained import Pretrained

_TYPES = {
    "float32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "int8": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "bfloat16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}
_TURNS_NEIGHBOURS = "llama", "smollm3", "granite", "mistral3"  # And not each feature with the other half's.
_GEMMA_27B_LAYERS = 62
_NAMED_AS = {"granitemoehybrid": "granite"}  # Without Mamba it is that, to llama.cpp.
_RENAMED = {"layer_scalar": "layer_scalar.weight", "dt_bias": "dt_proj.bias"}  # As llama.cpp's own converter does.


def _of_delta(name: str, tensor: np.ndarray, delta: Delta) -> np.ndarray:
    """llama.cpp takes the value heads that share a key head in turns, where transformers has them side by side."""
    layer = name.split(".")[1]
    tensor = -np.exp(tensor) if layer == "ssm_a" else tensor
    if layer == "ssm_norm" or not layer.startswith(("ssm_", "attn_qkv", "attn_gate")):
        return tensor
    axis, start = int(layer == "ssm_out"), sum(delta.channels[:2]) * (layer in ("attn_qkv", "ssm_conv1d"))
    order = np.arange(start, tensor.shape[axis]).reshape(delta.key_heads, delta.value_heads // delta.key_heads, -1)
    return tensor.take(np.append(np.arange(start), order.swapaxes(0, 1)), axis)


def _as_it_is_there(key: str, tensor: np.ndarray, architecture: Architecture, kind: str) -> np.ndarray:
    """`key` is llama.cpp's name for a tensor of a block."""
    tensor = tensor[:, 0] if tensor.ndim == 3 else tensor
    if (".attn_q." in key or ".attn_k." in key) and kind in _TURNS_NEIGHBOURS:
        halves = tensor.reshape(-1, 2, architecture.head_width // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)
    if ".attn_q_norm." in key and kind == "gemma3":  # llama.cpp tells the scale of queries from the model's depth.
        is_27b = architecture.layers == _GEMMA_27B_LAYERS
        built_in = (architecture.head_width * architecture.heads / architecture.width) ** 0.5 if is_27b else 1
        return np.asarray(tensor * np.float32(architecture.query_scale / built_in))
    return _of_delta(key.removeprefix("blk."), tensor, architecture.delta) if architecture.delta else tensor


def _tensors(model: Pretrained, kind: str) -> Iterator[tuple[str, np.ndarray]]:
    architecture, weights = model.architecture, model.weights
    family = FAMILIES[_NAMED_AS.get(architecture.family, architecture.family)]
    names = gguf.TensorNameMap({name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[kind], architecture.layers)
    yield (
        "token_embd.weight",
        np.concatenate([weights[name] for name in ("embedding", "code_embedding") if name in weights]),
    )
    if unwritten.ids(model) or not architecture.tied or kind == "olmo2":
        yield "output.weight", unwritten.softmax(model)
    yield from gguf_metadata.stretches(architecture)
    for name in (name for name in weights if name not in ("embedding", "code_embedding", "softmax")):
        tensor = (
            np.pad(weights[name], [(0, architecture.code_rows), (0, 0)]) if name == "layer_embedding" else weights[name]
        )
        for theirs, part in family.split(name, tensor, architecture).items():
            layer, _, leaf = theirs.rpartition(".")
            key = str(names.get_name(f"{layer}.{_RENAMED.get(leaf, leaf)}", (".weight", ".bias")))
            yield key, _as_it_is_there(key, part, architecture, kind) if name.startswith("blocks.") else part


def write(model: Pretrained, path: Path, precision: str) -> None:
    family, tokenizer = FAMILIES[model.architecture.family], model.tokenizer
    if family.gguf is None or not isinstance(tokenizer, HuggingFaceTokenizer):
        raise InputError(f"ctrl-ft writes no GGUF for {family.name}, which {model.name} is. Pass --format huggingface.")
    tensor_type, file_type = _TYPES[precision]
    with files.new_folder(path) as folder:
        writer = gguf.GGUFWriter(folder / "model.gguf", family.gguf, use_temp_file=True)
        writer.add_file_type(file_type)
        gguf_metadata.add(writer, model.architecture)
        if model.codes.distilled_min_p:
            writer.add_float32("general.sampling.min_p", model.codes.distilled_min_p)
        gguf_tokenizer.add(writer, model, tokenizer)
        for name, tensor in _tensors(model, family.gguf):
            # Q8_0 takes rows in blocks of 32, and not a row that they do not divide. Taps stay in float32.
            if (
                tensor.ndim == 1
                or "conv1d" in name
                or ".conv." in name
                or tensor.shape[1] % gguf.GGML_QUANT_SIZES[tensor_type][0]
            ):
                writer.add_tensor(name, tensor)
            else:
                writer.add_tensor(name, gguf.quantize(tensor, tensor_type), raw_dtype=tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        files.write_text(folder / "Modelfile", ollama.modelfile(model, gguf_tokenizer.gap(model, tokenizer)))
        card.write(model, folder, "gguf")
