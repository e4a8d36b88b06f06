"""Write a model as GGUF, for llama.cpp and Ollama."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from ctrl_ft.exports import card, gguf_tokenizer, ollama, unwritten
from ctrl_ft.families import FAMILIES
from ctrl_ft.families.rope import yarn_attention_factor
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.rope import Rope
from ctrl_ft.storage import files
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.weights.pretrained import Pretrained

_LAYERS = {
    "attention_norm": ["attn_norm"],
    "qkv": ["attn_q", "attn_k", "attn_v"],
    "query_norm": ["attn_q_norm"],
    "key_norm": ["attn_k_norm"],
    "out": ["attn_output"],
    "attention_out_norm": ["post_attention_norm"],
    "mlp_norm": ["ffn_norm"],
    "up": ["ffn_gate", "ffn_up"],
    "down": ["ffn_down"],
    "mlp_out_norm": ["post_ffw_norm"],
}
_STACKED = {"qkv": ["attn_qkv"], "up": ["ffn_up"]}  # For a family that stacks them as we do.
_TYPES = {
    "float32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "int8": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "bfloat16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}
# What llama.cpp has built into its architectures.
_TURNS_NEIGHBOURS = "llama", "smollm3"  # A feature is rotated with its neighbour, and not with the other half's.
_HAS_WINDOWS, _NO_ROPE_EVERY = "gemma3", 4
_STRETCHES = {"llama3": ("llama",), "longrope": ("llama", "phi3")}
_GEMMA_27B_LAYERS = 62


def _cannot(what: str) -> InputError:
    return InputError(f"llama.cpp cannot run this model's {what}. Pass --format huggingface.")


def _add_windows(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    """All but every nth block have the window."""
    slides = [block.window is not None for block in architecture.blocks]
    period = [*slides, False].index(False) + 1
    if slides != [(index + 1) % period != 0 for index in range(architecture.layers)]:
        raise _cannot("order of sliding windows")
    if architecture.window and (local := architecture.blocks[0].rope):
        writer.add_sliding_window(architecture.window)
        writer.add_sliding_window_pattern(period)
        writer.add_rope_freq_base_swa(local.theta)


def _add_rope(writer: gguf.GGUFWriter, rope: Rope) -> None:
    if writer.arch not in _STRETCHES.get(rope.scaling, [writer.arch]):
        raise _cannot(f"{rope.scaling} scaling")
    writer.add_rope_dimension_count(rope.width)
    writer.add_rope_freq_base(rope.theta)
    if rope.scaling in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.scaling))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.scaling == "yarn":
        if rope.turns != (1, 32) or not np.isclose(rope.attention_factor, yarn_attention_factor(rope.factor)):
            raise _cannot("unusual settings of YaRN")
        writer.add_rope_scaling_orig_ctx_len(rope.original_context)
    if rope.scaling == "longrope":
        writer.add_rope_scaling_orig_ctx_len(rope.original_context)
        writer.add_rope_scaling_attn_factors(rope.attention_factor)


def _add_sizes(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    context = architecture.context
    if writer.arch == _HAS_WINDOWS:
        _add_windows(writer, architecture)
    elif architecture.window and architecture.window < context:
        context = architecture.window
        console.say(f"llama.cpp has no sliding window for this family, so the file's context is {context:,} tokens.")
    rotates = [writer.arch != "smollm3" or (index + 1) % _NO_ROPE_EVERY != 0 for index in range(architecture.layers)]
    if architecture.rope is None or rotates != [block.rope is not None for block in architecture.blocks]:
        raise _cannot("order of blocks without rotary positions")
    _add_rope(writer, architecture.rope)
    writer.add_context_length(context)
    writer.add_embedding_length(architecture.width)
    writer.add_block_count(architecture.layers)
    writer.add_feed_forward_length(architecture.hidden)
    writer.add_head_count(architecture.heads)
    writer.add_head_count_kv(architecture.kv_heads)
    writer.add_key_length(architecture.head_width)
    writer.add_value_length(architecture.head_width)
    writer.add_layer_norm_rms_eps(architecture.epsilon)


def _stretches(architecture: Architecture) -> Iterator[tuple[str, np.ndarray]]:
    if (rope := architecture.rope) is None or rope.scaling not in _STRETCHES:
        return
    rates = rope.rates(is_long=architecture.context > rope.original_context)
    factors = dataclasses.replace(rope, scaling="default").rates() / rates
    # llama.cpp chooses between LongRoPE's two by the size of its cache, so both are the ones that the model uses.
    for name in ["rope_freqs"] if rope.scaling == "llama3" else ["rope_factors_long", "rope_factors_short"]:
        yield f"{name}.weight", factors


def _block_tensors(model: Pretrained, name: str, kind: str) -> Iterator[tuple[str, np.ndarray]]:
    architecture, (_, block, layer, leaf) = model.architecture, name.split(".")
    parts = FAMILIES[architecture.family].split(name, model.weights[name], architecture).values()
    for key, part in zip(_LAYERS[layer] if len(parts) == len(_LAYERS[layer]) else _STACKED[layer], parts, strict=True):
        if key in ("attn_q", "attn_k") and kind in _TURNS_NEIGHBOURS:
            halves = part.reshape(-1, 2, architecture.head_width // 2, *part.shape[1:])
            part = halves.swapaxes(1, 2).reshape(part.shape)
        if key == "attn_q_norm" and kind == "gemma3":  # llama.cpp tells the scale of queries from the model's depth.
            is_27b = architecture.layers == _GEMMA_27B_LAYERS
            built_in = (architecture.head_width * architecture.heads / architecture.width) ** 0.5 if is_27b else 1
            part = part * np.float32(architecture.query_scale / built_in)
        yield f"blk.{block}.{key}.{'bias' if leaf == 'bias' else 'weight'}", part


def _tensors(model: Pretrained, kind: str) -> Iterator[tuple[str, np.ndarray]]:
    architecture, weights = model.architecture, model.weights
    tables = [name for name in ("embedding", "code_embedding") if name in weights]
    yield "token_embd.weight", np.concatenate([weights[name] for name in tables])
    if unwritten.ids(model) or not architecture.tied or kind == "olmo2":
        yield "output.weight", unwritten.softmax(model)
    yield "output_norm.weight", weights["final_norm.scale"]
    yield from _stretches(architecture)
    for name in weights:
        if name.startswith("blocks."):
            yield from _block_tensors(model, name, kind)


def write(model: Pretrained, path: Path, precision: str) -> None:
    family, tokenizer = FAMILIES[model.architecture.family], model.tokenizer
    if family.gguf is None or not isinstance(tokenizer, HuggingFaceTokenizer):
        raise InputError(f"ctrl-ft writes no GGUF for {family.name}, which {model.name} is. Pass --format huggingface.")
    tensor_type, file_type = _TYPES[precision]
    with files.new_folder(path) as folder:
        writer = gguf.GGUFWriter(folder / "model.gguf", family.gguf, use_temp_file=True)
        writer.add_file_type(file_type)
        _add_sizes(writer, model.architecture)
        if model.codes.distilled_min_p:
            writer.add_float32("general.sampling.min_p", model.codes.distilled_min_p)
        gguf_tokenizer.add(writer, model, tokenizer)
        for name, tensor in _tensors(model, family.gguf):
            # Q8_0 rounds rows in blocks of 32, and cannot take a row that they do not divide.
            if tensor.ndim == 1 or tensor.shape[1] % gguf.GGML_QUANT_SIZES[tensor_type][0]:
                writer.add_tensor(name, tensor)
            else:
                writer.add_tensor(name, gguf.quantize(tensor, tensor_type), raw_dtype=tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        files.write_text(folder / "Modelfile", ollama.modelfile(model, gguf_tokenizer.gap(model, tokenizer)))
        card.write(model, folder, "gguf")
