"""Describe an architecture in GGUF's metadata keys.

llama.cpp hard-codes much of each family, so a model that differs from what it assumes is refused.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import gguf
import numpy as np

from ctrl_ft.exports import ollama_engine
from ctrl_ft.families.rope import yarn_attention_factor
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.rope import Rope

_HAVE_WINDOWS = ("gemma3", "gemma4", "olmo2")  # The families for which llama.cpp has sliding windows.
_NO_ROPE_EVERY = 4  # llama.cpp gives every fourth block of SmolLM3 no rotary positions.
_YARN_TURNS = (1, 32)  # The only ramp that llama.cpp has.
# The RoPE scalings that are stored as a tensor of factors, and the families for which llama.cpp reads it.
_SCALED_BY_A_TENSOR = {"llama3": ("llama",), "longrope": ("llama", "phi3"), "proportional": ("gemma4",)}


def _cannot(what: str) -> InputError:
    return InputError(f"llama.cpp cannot run this model's {what}. Pass {flag('format', 'huggingface')}.")


def _period(is_usual: Sequence[bool], what: str) -> int:
    """The n for which every nth block, and no other, is of the unusual kind. Raise InputError if there is none."""
    period = [*is_usual, False].index(False) + 1
    expected = [(index + 1) % period != 0 for index in range(len(is_usual))]
    if list(is_usual) != expected:
        raise _cannot(f"order of {what}")
    return period


def _add_windows(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    """State the sliding window, which blocks have it, and the RoPE base of those blocks."""
    if not architecture.window:
        return
    slides = [block.window is not None for block in architecture.blocks]
    local_rope = architecture.blocks[slides.index(True)].rope
    if local_rope:
        writer.add_sliding_window(architecture.window)
        writer.add_sliding_window_pattern(slides if writer.arch == "gemma4" else _period(slides, "sliding windows"))
        writer.add_rope_freq_base_swa(local_rope.theta)


def _add_granite(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    writer.add_embedding_scale(architecture.embedding_scale)
    writer.add_residual_scale(architecture.residual_scale)
    writer.add_attention_scale(architecture.query_scale / architecture.head_width**0.5)
    writer.add_logit_scale(1 / architecture.logit_scale)


def _add_gemma4(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    borrowing = [block for block in architecture.blocks if block.keys_from is not None]
    # llama.cpp takes shared keys from the last two blocks that have their own: a sliding one, and then a full one.
    last_with_keys = architecture.layers - len(borrowing) - 1
    expected = [last_with_keys - 1 if block.window else last_with_keys for block in borrowing]
    if [block.keys_from for block in borrowing] != expected:
        raise _cannot("order of blocks that share keys")
    writer.add_shared_kv_layers(len(borrowing))
    writer.add_embedding_length_per_layer_input(architecture.layer_width)
    writer.add_final_logit_softcapping(architecture.soft_cap or 0)
    writer.add_key_length_swa(architecture.head_width)
    writer.add_value_length_swa(architecture.head_width)
    writer.add_rope_dimension_count_swa(architecture.head_width)


def _add_lfm2(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    writer.add_shortconv_l_cache(architecture.taps)


def _add_qwen35(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    delta = architecture.delta
    if not delta or delta.key_width != delta.value_width:
        raise _cannot("keys and values of different widths")
    is_delta = [block.mixer == "delta" for block in architecture.blocks]
    writer.add_full_attention_interval(_period(is_delta, "mixers"))
    pairs = architecture.rope.width // 2 if architecture.rope else 0
    # The three axes of an image take the pairs in turns. In text, they all have the same position.
    pairs_by_axis = [len(range(axis, pairs, 3)) for axis in range(3)]
    writer.add_rope_dimension_sections([*pairs_by_axis, 0])
    writer.add_ssm_conv_kernel(architecture.taps)
    writer.add_ssm_state_size(delta.key_width)
    writer.add_ssm_group_count(delta.key_heads)
    writer.add_ssm_time_step_rank(delta.value_heads)
    writer.add_ssm_inner_size(delta.channels[2])


# For each family that has keys of its own, the function that adds them.
_OWN_KEYS = {"granite": _add_granite, "gemma4": _add_gemma4, "lfm2": _add_lfm2, "qwen35": _add_qwen35}


def _add_yarn(writer: gguf.GGUFWriter, rope: Rope) -> None:
    if writer.arch == "mistral3" and rope.attention_factor == 1:
        writer.add_rope_scaling_yarn_log_mul(1.0)
    elif not np.isclose(rope.attention_factor, yarn_attention_factor(rope.factor)):
        raise _cannot("unusual settings of YaRN")
    if rope.query_growth:
        writer.add_attn_temperature_scale(rope.query_growth)
    if rope.turns != _YARN_TURNS:
        raise _cannot("unusual settings of YaRN")
    writer.add_rope_scaling_orig_ctx_len(rope.original_context)


def _add_rope(writer: gguf.GGUFWriter, rope: Rope) -> None:
    if rope.scaling in _SCALED_BY_A_TENSOR and writer.arch not in _SCALED_BY_A_TENSOR[rope.scaling]:
        raise _cannot(f"{rope.scaling} scaling")
    writer.add_rope_dimension_count(rope.width)
    writer.add_rope_freq_base(rope.theta)
    if rope.scaling in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.scaling))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.scaling == "yarn":
        _add_yarn(writer, rope)
    if rope.scaling == "longrope":
        writer.add_rope_scaling_orig_ctx_len(rope.original_context)
        writer.add_rope_scaling_attn_factors(rope.attention_factor)


def _has_rope_where_expected(architecture: Architecture, gguf_family: str) -> bool:
    """Whether the attention blocks without rotary positions are just those that llama.cpp assumes."""
    lacks_rope = [block.mixer == "attention" and not block.rope for block in architecture.blocks]
    expected = [gguf_family == "smollm3" and (index + 1) % _NO_ROPE_EVERY == 0 for index in range(architecture.layers)]
    return lacks_rope == expected


def _one_or_each(sizes: list[int]) -> int | list[int]:
    """A size of each block as GGUF takes it: one number if they are all the same, and else the list."""
    return sizes[0] if len(set(sizes)) == 1 else sizes


def add(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    """Add an architecture's sizes and settings to a GGUF file. Raise InputError if llama.cpp cannot run it."""
    context = architecture.context
    if writer.arch in _HAVE_WINDOWS:
        _add_windows(writer, architecture)
    elif architecture.window and architecture.window < context:
        context = architecture.window
        console.say(f"llama.cpp has no sliding window for this family, so the file's context is {context:,} tokens.")
    if architecture.rope is None or not _has_rope_where_expected(architecture, writer.arch):
        raise _cannot("order of blocks without rotary positions")
    _add_rope(writer, architecture.rope)
    if ollama_engine.ignores_yarn_factor(architecture):  # The weights hold it, so llama.cpp's own is cancelled.
        writer.add_rope_scaling_attn_factors(1 / architecture.rope.attention_factor)

    blocks = architecture.blocks
    mlp_widths = [block.hidden or architecture.hidden for block in blocks]
    kv_heads = [0 if block.mixer == "convolution" else architecture.kv_heads for block in blocks]
    widest_head = blocks[-1].head_width or architecture.head_width
    writer.add_context_length(context)
    writer.add_embedding_length(architecture.width)
    writer.add_block_count(architecture.layers)
    writer.add_feed_forward_length(_one_or_each(mlp_widths))
    writer.add_head_count(architecture.heads)
    writer.add_head_count_kv(_one_or_each(kv_heads))
    writer.add_key_length(widest_head)
    writer.add_value_length(widest_head)
    writer.add_layer_norm_rms_eps(architecture.epsilon)
    if writer.arch in _OWN_KEYS:
        _OWN_KEYS[writer.arch](writer, architecture)


def rope_factors(architecture: Architecture) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the named tensors by which llama.cpp divides the RoPE frequencies, if the model's scaling needs any."""
    rope = architecture.rope
    if rope is None or rope.scaling not in _SCALED_BY_A_TENSOR:
        return
    scaled = rope.rates(is_long=architecture.context > rope.original_context)
    unscaled = dataclasses.replace(rope, scaling="default").rates()
    factors = unscaled / np.maximum(scaled, 1e-30)  # Under proportional scaling, some are zero.
    if rope.long_factors:
        # llama.cpp chooses between LongRoPE's two by the size of its cache, so both are the ones that the model uses.
        yield "rope_factors_long.weight", factors
        yield "rope_factors_short.weight", factors
    else:
        yield "rope_freqs.weight", factors
