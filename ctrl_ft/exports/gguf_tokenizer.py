"""A tokenizer, its end tokens and its chat template, as GGUF describes them."""

import re

import gguf

from ctrl_ft.exports import chat_template, codes, ollama
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.byte_level import BYTE_SPELLING
from ctrl_ft.tokenizers.huggingface import GPT2_SPLIT, SMOLLM_SPLIT, HuggingFaceTokenizer
from ctrl_ft.weights.pretrained import Pretrained

# llama.cpp knows ways to split text by name. These two differ in how many digits a word may have.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UNUSED_MERGE = BYTE_SPELLING[0xFF], BYTE_SPELLING[0xFE]  # llama.cpp needs one merge. UTF-8 has neither byte.
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS_WITH_MARKS = (_WORDS % r"\p{N}").replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_TEKKEN = _CASED_WORDS.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
_PATTERNS = {_WORDS_WITH_MARKS: "qwen35", _TEKKEN: "tekken"}
_PATTERNS |= {_CASED_WORDS: "gpt-4o", _WORDS % r"\p{N}{1,3}": "llama-bpe", _WORDS % r"\p{N}": "qwen2"}
_NO_TOOLS = "{% if tools is not defined %}{% set tools = none %}{% endif %}"  # As transformers has it. OLMo 3 needs it.
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}  # llama.cpp fails on a model of that name without these.


def _pre_tokenizer(tokenizer: HuggingFaceTokenizer) -> str | None:
    if tokenizer.split in (GPT2_SPLIT, SMOLLM_SPLIT):
        return "gpt-2" if tokenizer.split == GPT2_SPLIT else "smollm"
    name = _PATTERNS.get(tokenizer.split[0].get("pattern", {}).get("Regex")) if tokenizer.split else None
    # Under Llama 3's name, a word of the vocabulary is taken whole. OLMo 2 splits alike, and merges every word.
    return "dbrx" if name == "llama-bpe" and not tokenizer.description["model"].get("ignore_merges") else name


def _spaces_every_part(model: Pretrained, tokenizer: HuggingFaceTokenizer) -> bool:
    """llama.cpp adds SentencePiece's space after every special token, or nowhere.

    For a tokenizer that adds it only to the first word, that is right after a code and wrong inside a conversation.
    """
    return tokenizer.adds_space == "always" or (tokenizer.adds_space == "first" and not ollama.has_roles(model))


def gap(model: Pretrained, tokenizer: HuggingFaceTokenizer) -> str:
    """What a template has to put after the code, where llama.cpp does not add the space of a first word."""
    opening = model.layout.prompt(conversation.read([{"role": "user", "content": "Hi"}])).text
    is_spaced = _spaces_every_part(model, tokenizer) or opening.startswith((" ", *tokenizer.added))
    return "" if is_spaced or tokenizer.adds_space == "never" else " "


def _template(model: Pretrained, tokenizer: HuggingFaceTokenizer) -> str:
    source = chat_template.with_codes(model, gap(model, tokenizer), strips=True)
    # llama-server sets the date to today and turns thinking on. Where training had another default, they are renamed.
    own, asked = model.layout.template, conversation.of("Hi").messages
    thinks = own.render(asked, True) == own.render(asked, True, {"enable_thinking": True})
    names = "date_string" if thinks else "date_string|enable_thinking"
    source = source.replace(own.source, re.sub(rf"\b({names})\b", r"own_\1", own.source))  # Not in a code's name.
    return _NO_TOOLS + source if "tools is not none" in source else source


def add(writer: gguf.GGUFWriter, model: Pretrained, tokenizer: HuggingFaceTokenizer) -> None:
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
        # An added token is printed as it is spelled, and only an ordinary one gets its spaces back: Gemma's indents.
        merged = (tokenizer.vocabulary[piece] for piece in tokenizer.added if "\u2581" in piece and piece in ranks)
        kinds |= dict.fromkeys(merged, gguf.TokenType.NORMAL)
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
    writer.add_chat_template(_template(model, tokenizer))
    # Under this name llama.cpp strips after every special token, in a raw prompt too. After a code that is wrong.
    has_text_after_codes = model.architecture.code_rows and model.taught.form != "conversations"
    if tokenizer.stripping("rstrip") and _PHI3_TOKENS.issubset(tokenizer.added) and not has_text_after_codes:
        writer.add_name("phi3")
