"""Write a model of the Llama family as GGUF, for llama.cpp and Ollama."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from ctrl_ft.exports import card, chat_template, codes, ollama
from ctrl_ft.families import FAMILIES
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.storage import files
from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.byte_level import BYTE_SPELLING
from ctrl_ft.tokenizers.huggingface import GPT2_SPLIT, SMOLLM_SPLIT, HuggingFaceTokenizer
from ctrl_ft.weights.pretrained import Pretrained

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_LAYERS = {
    "attention_norm": ["attn_norm"],
    "qkv": ["attn_q", "attn_k", "attn_v"],
    "query_norm": ["attn_q_norm"],
    "key_norm": ["attn_k_norm"],
    "out": ["attn_output"],
    "mlp_norm": ["ffn_norm"],
    "up": ["ffn_gate", "ffn_up"],
    "down": ["ffn_down"],
}
_TYPES = {
    "float32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}
# llama.cpp knows ways to split text by name. These two differ in how many digits a word may have.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UNUSED_MERGE = BYTE_SPELLING[0xFF], BYTE_SPELLING[0xFE]  # llama.cpp needs one merge. UTF-8 has neither byte.
_PATTERNS = {_WORDS % r"\p{N}{1,3}": "llama-bpe", _WORDS % r"\p{N}": "qwen2"}


def _pre_tokenizer(tokenizer: HuggingFaceTokenizer) -> str | None:
    if tokenizer.split in (GPT2_SPLIT, SMOLLM_SPLIT):
        return "gpt-2" if tokenizer.split == GPT2_SPLIT else "smollm"
    return _PATTERNS.get(tokenizer.split[0].get("pattern", {}).get("Regex")) if tokenizer.split else None


def _spaces_every_part(model: Pretrained, tokenizer: HuggingFaceTokenizer) -> bool:
    """llama.cpp adds SentencePiece's space after every special token, or nowhere.

    For a tokenizer that adds it only to the first word, that is right after a code and wrong inside a conversation.
    """
    return tokenizer.adds_space == "always" or (tokenizer.adds_space == "first" and not ollama.has_roles(model))


def _gap(model: Pretrained, tokenizer: HuggingFaceTokenizer) -> str:
    """What a template has to put after the code, where llama.cpp does not add the space of a first word."""
    opening = model.layout.prompt(conversation.read([{"role": "user", "content": "Hi"}])).text
    is_spaced = _spaces_every_part(model, tokenizer) or opening.startswith((" ", *tokenizer.added))
    return "" if is_spaced or tokenizer.adds_space == "never" else " "


def _add_tokenizer(writer: gguf.GGUFWriter, model: Pretrained, tokenizer: HuggingFaceTokenizer) -> None:
    added = codes.added_tokens(model)
    pieces = [piece or f"<|unused:{index}|>" for index, piece in enumerate([*tokenizer.pieces, *added.values()])]
    kinds = {token["id"]: gguf.TokenType.USER_DEFINED for token in tokenizer.description["added_tokens"]}
    kinds |= dict.fromkeys([*tokenizer.special, *tokenizer.ends, *added], gguf.TokenType.CONTROL)
    if pre_tokenizer := _pre_tokenizer(tokenizer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_token_merges([" ".join(pair) for pair in tokenizer.merges or [_UNUSED_MERGE]])
    elif tokenizer.description["model"].get("byte_fallback") and tokenizer.merges:
        # SentencePiece merges the pair whose result scores highest.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(tokenizer.merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(_spaces_every_part(model, tokenizer))
        writer.add_token_scores([-float(ranks.get(piece, len(tokenizer.merges))) for piece in pieces])
        kinds |= {tokenizer.vocabulary[f"<0x{byte:02X}>"]: gguf.TokenType.BYTE for byte in range(256)}
    else:
        raise InputError(f"ctrl-ft cannot describe the tokenizer of {model.name} in GGUF. Pass --format huggingface.")
    writer.add_token_list(pieces)
    writer.add_token_types([kinds.get(index, gguf.TokenType.NORMAL) for index in range(len(pieces))])
    writer.add_add_bos_token(bool(tokenizer.beginning))
    if tokenizer.start:
        writer.add_bos_token_id(tokenizer.start[0])
    keys = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id  # Each ends a text there.
    for add, index in zip(keys, tokenizer.ends, strict=False):
        add(index)
    writer.add_chat_template(chat_template.with_codes(model, _gap(model, tokenizer)))


def _add_sizes(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    writer.add_context_length(architecture.context)
    writer.add_embedding_length(architecture.width)
    writer.add_block_count(architecture.layers)
    writer.add_feed_forward_length(architecture.hidden)
    writer.add_head_count(architecture.heads)
    writer.add_head_count_kv(architecture.kv_heads)
    writer.add_key_length(architecture.head_width)
    writer.add_value_length(architecture.head_width)
    writer.add_rope_dimension_count(architecture.head_width)
    writer.add_rope_freq_base(architecture.rope_theta)
    writer.add_layer_norm_rms_eps(architecture.epsilon)


def _tensors(model: Pretrained) -> Iterator[tuple[str, np.ndarray]]:
    architecture, weights = model.architecture, model.weights
    tables = [name for name in ("embedding", "code_embedding") if name in weights]
    yield "token_embd.weight", np.concatenate([weights[name] for name in tables])
    if architecture.code_rows or not architecture.tied:  # Tied to the embedding, the softmax could write the codes.
        softmax = weights["embedding" if architecture.tied else "softmax"]
        yield "output.weight", np.concatenate([softmax, codes.unlikely_rows(softmax, architecture.code_rows)])
    yield "output_norm.weight", weights["final_norm.scale"]
    if architecture.rope_scaling:
        unscaled = dataclasses.replace(architecture, rope_scaling=())
        yield "rope_freqs.weight", unscaled.rotary_rates / architecture.rotary_rates
    for name in (name for name in weights if name.startswith("blocks.")):
        _, block, layer, leaf = name.split(".")
        parts = FAMILIES[architecture.family].split(name, weights[name], architecture)
        for key, part in zip(_LAYERS[layer], parts.values(), strict=True):
            if key in ("attn_q", "attn_k") and _ARCHITECTURES[architecture.family] == "llama":
                # There, a feature turns with its neighbour, and not with one in the other half of its head.
                halves = part.reshape(-1, 2, architecture.head_width // 2, *part.shape[1:])
                part = halves.swapaxes(1, 2).reshape(part.shape)
            yield f"blk.{block}.{key}.{'bias' if leaf == 'bias' else 'weight'}", part


def write(model: Pretrained, path: Path, precision: str) -> None:
    family, tokenizer = model.architecture.family, model.tokenizer
    if family not in _ARCHITECTURES or not isinstance(tokenizer, HuggingFaceTokenizer):
        raise InputError(f"GGUF is for the Llama family, and {model.name} is {family}. Pass --format huggingface.")
    tensor_type, file_type = _TYPES[precision]
    with files.new_folder(path) as folder:
        writer = gguf.GGUFWriter(folder / "model.gguf", _ARCHITECTURES[family], use_temp_file=True)
        writer.add_file_type(file_type)
        _add_sizes(writer, model.architecture)
        _add_tokenizer(writer, model, tokenizer)
        for name, tensor in _tensors(model):
            if tensor.ndim == 1:
                writer.add_tensor(name, tensor)
            else:
                writer.add_tensor(name, gguf.quantize(tensor, tensor_type), raw_dtype=tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        files.write_text(folder / "Modelfile", ollama.modelfile(model, _gap(model, tokenizer)))
        card.write(model, folder, "gguf")
