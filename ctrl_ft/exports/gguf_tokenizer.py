"""Describe a tokenizer, its end tokens and its chat template in GGUF's metadata keys."""

import re

import gguf

from ctrl_ft.exports import chat_template, codes, ollama
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.byte_level import BYTE_SPELLING
from ctrl_ft.tokenizers.huggingface import GPT2_SPLIT, SMOLLM_SPLIT, HuggingFaceTokenizer
from ctrl_ft.weights.pretrained import Pretrained

# llama.cpp knows pre-tokenizers only by name. We tell which one a model has from the exact text of its regular
# expression, so these parts must spell it as its tokenizer.json does.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = _BEFORE_A_WORD + r"\p{L}+"
_WORD_WITH_MARKS = _BEFORE_A_WORD + r"[\p{L}\p{M}]+"
_LOWER_WORD = f"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+"
_UPPER_WORD = f"{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_BUT_MARKS = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED_WORDS = f"{_LOWER_WORD}{_CONTRACTION}?|{_UPPER_WORD}{_CONTRACTION}?|{_DIGITS}|{_SYMBOLS_AND_SLASHES}|{_SPACES}"
_PRE_TOKENIZERS = {
    f"{_CONTRACTION}|{_WORD}|{_DIGITS}|{_SYMBOLS}|{_SPACES}": "llama-bpe",
    f"{_CONTRACTION}|{_WORD}|{_DIGIT}|{_SYMBOLS}|{_SPACES}": "qwen2",
    f"{_CONTRACTION}|{_WORD_WITH_MARKS}|{_DIGIT}|{_SYMBOLS_BUT_MARKS}|{_SPACES}": "qwen35",
    f"{_LOWER_WORD}|{_UPPER_WORD}|{_DIGIT}|{_SYMBOLS_AND_SLASHES}|{_SPACES}": "tekken",
    _CASED_WORDS: "gpt-4o",
}

_UNUSED_MERGE = (BYTE_SPELLING[0xFF], BYTE_SPELLING[0xFE])  # llama.cpp needs one merge. UTF-8 has neither byte.
_SENTENCEPIECE_SPACE = "\u2581"
_NO_TOOLS = "{% if tools is not defined %}{% set tools = none %}{% endif %}"  # As transformers has it. OLMo 3 needs it.
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}  # llama.cpp fails on a model of that name without these.


def _pre_tokenizer(tokenizer: HuggingFaceTokenizer) -> str | None:
    """llama.cpp's name for the way that a byte-level tokenizer splits text into words, or None if it has no such."""
    if tokenizer.split == GPT2_SPLIT:
        return "gpt-2"
    if tokenizer.split == SMOLLM_SPLIT:
        return "smollm"
    if not tokenizer.split:
        return None
    pattern = tokenizer.split[0].get("pattern", {}).get("Regex")
    name = _PRE_TOKENIZERS.get(pattern)
    # Under Llama 3's name, a word of the vocabulary is taken whole. OLMo 2 splits alike, and merges every word.
    if name == "llama-bpe" and not tokenizer.description["model"].get("ignore_merges"):
        return "dbrx"
    return name


def _adds_space_prefix(model: Pretrained, tokenizer: HuggingFaceTokenizer) -> bool:
    """Whether llama.cpp should add SentencePiece's leading space, which it does after every special token or nowhere.

    For a tokenizer that adds it only to the first word, that is right after a code and wrong inside a conversation.
    """
    return tokenizer.adds_space == "always" or (tokenizer.adds_space == "first" and not ollama.has_roles(model))


def gap(model: Pretrained, tokenizer: HuggingFaceTokenizer) -> str:
    """What a template must put after the code: a space if the first word needs one that llama.cpp will not add."""
    greeting = conversation.read([{"role": "user", "content": "Hi"}])
    opening = model.layout.prompt(greeting).text
    if tokenizer.adds_space == "never" or _adds_space_prefix(model, tokenizer):
        return ""
    starts_with_a_word = not opening.startswith((" ", *tokenizer.added))
    return " " if starts_with_a_word else ""


def _template(model: Pretrained, tokenizer: HuggingFaceTokenizer) -> str:
    """The export's chat template, changed so that llama-server renders it as training did."""
    source = chat_template.with_codes(model, gap(model, tokenizer), strips=True)
    own = model.layout.template
    greeting = conversation.of("Hi").messages
    # llama-server sets the date to today and turns thinking on. Where training had another default, they are renamed.
    thinks_by_default = own.render(greeting, True) == own.render(greeting, True, {"enable_thinking": True})
    variables = "date_string" if thinks_by_default else "date_string|enable_thinking"
    renamed = re.sub(rf"\b({variables})\b", r"own_\1", own.source)
    source = source.replace(own.source, renamed)  # Only in the model's own part, and not in a code's name.
    if "tools is not none" in source:
        return _NO_TOOLS + source
    return source


def _add_byte_level(writer: gguf.GGUFWriter, tokenizer: HuggingFaceTokenizer, pre_tokenizer: str) -> None:
    merges = tokenizer.merges or [_UNUSED_MERGE]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_merges([" ".join(pair) for pair in merges])


def _merge_ranks(tokenizer: HuggingFaceTokenizer) -> dict[str, int]:
    """For each piece that a merge makes, the rank of the first merge that does."""
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(tokenizer.merges):
        ranks.setdefault(left + right, rank)
    return ranks


def _runs_that_merges_make(tokenizer: HuggingFaceTokenizer, ranks: dict[str, int]) -> list[str]:
    """The added tokens that are runs of line breaks or of tabs, and that merging alone would give as well.

    Ollama cuts a text at added tokens in the order of their ids, so it would read Gemma's blank line as two tokens.
    """
    runs = []
    for character in "\n\t":
        pieces = [piece for piece in tokenizer.vocabulary if character in piece]
        if all(piece == character or (piece in ranks and not piece.strip(character)) for piece in pieces):
            runs += [piece for piece in pieces if piece in tokenizer.added]
    return runs


def _add_sentencepiece(
    writer: gguf.GGUFWriter, model: Pretrained, tokenizer: HuggingFaceTokenizer, pieces: list[str]
) -> dict[int, gguf.TokenType]:
    """Add the keys of a SentencePiece tokenizer, and return the token types that it needs, by id."""
    ranks = _merge_ranks(tokenizer)
    last_rank = len(tokenizer.merges)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(_adds_space_prefix(model, tokenizer))
    # SentencePiece merges the pair whose result scores highest.
    writer.add_token_scores([-float(ranks.get(piece, last_rank)) for piece in pieces])
    # An added token is printed as it is spelled, and only an ordinary one gets its spaces back: Gemma's indents.
    with_spaces = [piece for piece in tokenizer.added if _SENTENCEPIECE_SPACE in piece and piece in ranks]
    ordinary = with_spaces + _runs_that_merges_make(tokenizer, ranks)
    types = {tokenizer.vocabulary[piece]: gguf.TokenType.NORMAL for piece in ordinary}
    types |= {tokenizer.vocabulary[f"<0x{byte:02X}>"]: gguf.TokenType.BYTE for byte in range(256)}
    return types


def _add_vocabulary(writer: gguf.GGUFWriter, model: Pretrained, tokenizer: HuggingFaceTokenizer) -> None:
    """Add every token, the codes' too, with its type and the rules by which text is merged into tokens."""
    added = codes.added_tokens(model)
    pieces = [piece or f"<|unused:{index}|>" for index, piece in enumerate([*tokenizer.pieces, *added.values()])]
    types = {token["id"]: gguf.TokenType.USER_DEFINED for token in tokenizer.description["added_tokens"]}
    types |= dict.fromkeys([*tokenizer.special, *tokenizer.ends, *added], gguf.TokenType.CONTROL)
    pre_tokenizer = _pre_tokenizer(tokenizer)
    if pre_tokenizer:
        _add_byte_level(writer, tokenizer, pre_tokenizer)
    elif tokenizer.description["model"].get("byte_fallback") and tokenizer.merges:
        types |= _add_sentencepiece(writer, model, tokenizer, pieces)
    else:
        raise InputError(
            f"ctrl-ft cannot describe the tokenizer of {model.name} in GGUF. Pass {flag('format', 'huggingface')}."
        )
    writer.add_token_list(pieces)
    writer.add_token_types([types.get(index, gguf.TokenType.NORMAL) for index in range(len(pieces))])


def add(writer: gguf.GGUFWriter, model: Pretrained, tokenizer: HuggingFaceTokenizer) -> None:
    """Add a model's vocabulary, its start and end tokens, and its chat template to a GGUF file."""
    _add_vocabulary(writer, model, tokenizer)
    writer.add_add_bos_token(bool(tokenizer.beginning))
    if tokenizer.start:
        writer.add_bos_token_id(tokenizer.start[0])
    end_adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)  # Each ends a text there.
    for add_end, index in zip(end_adders, tokenizer.ends, strict=False):
        add_end(index)
    writer.add_chat_template(_template(model, tokenizer))
    # Under this name llama.cpp strips after every special token, in a raw prompt too. After a code that is wrong.
    has_text_after_codes = model.architecture.code_rows and model.taught.form != "conversations"
    if tokenizer.stripping("rstrip") and _PHI3_TOKENS.issubset(tokenizer.added) and not has_text_after_codes:
        writer.add_name("phi3")
