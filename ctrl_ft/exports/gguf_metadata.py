"""An architecture as llama.cpp's keys state it. Much is built into each of its own, and what differs is refused."""

import dataclasses
from collections.abc import Iterator, Sequence

import gguf
import numpy as np

from ctrl_ft.families.rope import yarn_attention_factor
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.rope import Rope

_HAVE_WINDOWS, _NO_ROPE_EVERY = ("gemma3", "gemma4", "olmo2"), 4
_STRETCHES = {"llama3": ("llama",), "longrope": ("llama", "phi3"), "proportional": ("gemma4",)}


def _cannot(what: str) -> InputError:
    return InputError(f"llama.cpp cannot run this model's {what}. Pass --format huggingface.")


def _period(is_usual: Sequence[bool], what: str) -> int:
    """All but every nth block are of the usual kind."""
    period = [*is_usual, False].index(False) + 1
    if list(is_usual) != [(index + 1) % period != 0 for index in range(len(is_usual))]:
        raise _cannot(f"order of {what}")
    return period


def _add_windows(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    slides = [block.window is not None for block in architecture.blocks]
    if architecture.window and (local := architecture.blocks[slides.index(True)].rope):
        writer.add_sliding_window(architecture.window)
        writer.add_sliding_window_pattern(slides if writer.arch == "gemma4" else _period(slides, "sliding windows"))
        writer.add_rope_freq_base_swa(local.theta)


def _add_granite(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    writer.add_embedding_scale(architecture.embedding_scale)
    writer.add_residual_scale(architecture.residual_scale)
    writer.add_attention_scale(architecture.query_scale / architecture.head_width**0.5)
    writer.add_logit_scale(1 / architecture.logit_scale)


def _add_gemma4(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    borrowing = [block for block in architecture.blocks if block.keys_from is not None]
    own = architecture.layers - len(borrowing)
    if any(block.keys_from != own - (2 if block.window else 1) for block in borrowing):
        raise _cannot("order of blocks that share keys")
    writer.add_shared_kv_layers(len(borrowing))
    writer.add_embedding_length_per_layer_input(architecture.layer_width)
    writer.add_final_logit_softcapping(architecture.soft_cap or 0)
    for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
        add(architecture.head_width)


def _add_lfm2(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    writer.add_shortconv_l_cache(architecture.taps)


def _add_qwen35(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    if not (delta := architecture.delta) or delta.key_width != delta.value_width:
        raise _cannot("keys and values of different widths")
    writer.add_full_attention_interval(_period([block.mixer == "delta" for block in architecture.blocks], "mixers"))
    pairs = architecture.rope.width // 2 if architecture.rope else 0
    # The three axes of an image take the pairs in turns. In text, they all have the same position.
    writer.add_rope_dimension_sections([*(len(range(axis, pairs, 3)) for axis in range(3)), 0])
    writer.add_ssm_conv_kernel(architecture.taps)
    writer.add_ssm_state_size(delta.key_width)
    writer.add_ssm_group_count(delta.key_heads)
    writer.add_ssm_time_step_rank(delta.value_heads)
    writer.add_ssm_inner_size(delta.channels[2])


_OWN_KEYS = {"granite": _add_granite, "gemma4": _add_gemma4, "lfm2": _add_lfm2, "qwen35": _add_qwen35}


def _add_rope(writer: gguf.GGUFWriter, rope: Rope) -> None:
    if writer.arch not in _STRETCHES.get(rope.scaling, [writer.arch]):
        raise _cannot(f"{rope.scaling} scaling")
    writer.add_rope_dimension_count(rope.width)
    writer.add_rope_freq_base(rope.theta)
    if rope.scaling in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.scaling))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.scaling == "yarn":
        if writer.arch == "mistral3" and rope.attention_factor == 1:
            writer.add_rope_scaling_yarn_log_mul(1.0)
        elif not np.isclose(rope.attention_factor, yarn_attention_factor(rope.factor)):
            raise _cannot("unusual settings of YaRN")
        if rope.query_growth:
            writer.add_attn_temperature_scale(rope.query_growth)
        if rope.turns != (1, 32):
            raise _cannot("unusual settings of YaRN")
        writer.add_rope_scaling_orig_ctx_len(rope.original_context)
    if rope.scaling == "longrope":
        writer.add_rope_scaling_orig_ctx_len(rope.original_context)
        writer.add_rope_scaling_attn_factors(rope.attention_factor)


def _one_or_each(sizes: list[int]) -> int | list[int]:
    return sizes[0] if len(set(sizes)) == 1 else sizes


def add(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    context = architecture.context
    if writer.arch in _HAVE_WINDOWS:
        _add_windows(writer, architecture)
    elif architecture.window and architecture.window < context:
        context = architecture.window
        console.say(f"llama.cpp has no sliding window for this family, so the file's context is {context:,} tokens.")
    rotates = [writer.arch != "smollm3" or (index + 1) % _NO_ROPE_EVERY != 0 for index in range(architecture.layers)]
    if architecture.rope is None or rotates != [
        bool(block.rope) or block.mixer != "attention" for block in architecture.blocks
    ]:
        raise _cannot("order of blocks without rotary positions")
    _add_rope(writer, architecture.rope)
    writer.add_context_length(context)
    writer.add_embedding_length(architecture.width)
    writer.add_block_count(architecture.layers)
    writer.add_feed_forward_length(_one_or_each([block.hidden or architecture.hidden for block in architecture.blocks]))
    writer.add_head_count(architecture.heads)
    writer.add_head_count_kv(
        _one_or_each([architecture.kv_heads * (b.mixer != "convolution") for b in architecture.blocks])
    )
    writer.add_key_length(widest := architecture.blocks[-1].head_width or architecture.head_width)
    writer.add_value_length(widest)
    writer.add_layer_norm_rms_eps(architecture.epsilon)
    if add_own := _OWN_KEYS.get(writer.arch):
        add_own(writer, architecture)


def stretches(architecture: Architecture) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors by which rotary rates are divided."""
    if (rope := architecture.rope) is None or rope.scaling not in _STRETCHES:
        return
    rates = rope.rates(is_long=architecture.context > rope.original_context)
    factors = dataclasses.replace(rope, scaling="default").rates() / np.maximum(rates, 1e-30)
    # llama.cpp chooses between LongRoPE's two by the size of its cache, so both are the ones that the model uses.
    for name in ["rope_factors_long", "rope_factors_short"] if rope.long_factors else ["rope_freqs"]:
        yield f"{name}.weight", factors
