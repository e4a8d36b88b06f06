"""Tiny tokenizers and chat templates in the manner of today's models."""

import dataclasses
import json

from ctrl_ft.families import FAMILIES
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.byte_level import BYTE_SPELLING, describe
from ctrl_ft.tokenizers.huggingface import added_token
from ctrl_ft.weights import folder, scratch
from ctrl_ft.weights.pretrained import Pretrained
from tests.support import write_tokenizer

REPLY = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
CHAT_ML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}" + REPLY
)
# As Qwen3's, it keeps a thought only in the last turn, and has a place for tools.
THINKING = (
    "{% if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].split('<think>')[-1].strip('\\n') if parts[1:] else '') %}"
    "{{ '<think>\\n' + thought + '\\n</think>\\n\\n' if loop.last }}{{ parts[-1].lstrip('\\n') }}"
    "{% for call in m.tool_calls or [] %}{{ '<|call|>' + call.function | tojson }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    + REPLY
    + "{{ '<think>\\n\\n</think>\\n\\n' if add_generation_prompt and enable_thinking is false }}"
)
# It shows only the names of the tools, so that a window of bytes holds them.
NAMED_TOOLS = "{% for tool in tools or [] %}{{ '@' + tool.function.name }}{% endfor %}" + CHAT_ML.replace(
    "m.content", "m.content + m.tool_calls | default([]) | map(attribute='function') | map('tojson') | join"
)
# As DeepSeek-R1's, it opens the thought in the prompt and drops it from every finished answer.
OPEN_THOUGHT = CHAT_ML.replace("m.content", "m.content.split('</think>')[-1].lstrip()").replace(
    "assistant\\n", "assistant\\n<think>\\n"
)
# As Mistral's, it begins with <s> and moves the system message to the last question. Its prompts end in a space.
INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[INST] {{ messages[0].content + '\\n' if loop.last and messages[0].role == 'system' }}{{ m.content }} [/INST] "
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
END_OF_TEXT, IM_START, IM_END, CALL = range(256, 260)


def write_chatml(path, template=CHAT_ML, eos="<|endoftext|>", ends=None, merges=()):
    """Bytes, with Qwen's special tokens. Its end of text need not be its end of turn."""
    special, ordinary = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|call|>"], ["<think>", "</think>"]
    pieces = [*BYTE_SPELLING, *special, *ordinary, *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    added = [added_token(vocabulary[text], text, special=text in special) for text in special + ordinary]
    path.mkdir(parents=True, exist_ok=True)
    (path / "tokenizer.json").write_text(json.dumps(describe(vocabulary, merges) | {"added_tokens": added}))
    (path / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos, "chat_template": template}))
    if ends:
        (path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return path


def write_sentencepiece(path, template=None, is_legacy=False):
    """The older kind has a normalizer for the space of a first word, and so adds one after every special token."""
    write_tokenizer(path, "sentencepiece")
    settings, description = (json.loads((path / f"tokenizer{name}.json").read_text()) for name in ("_config", ""))
    if is_legacy:
        steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        description |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    (path / "tokenizer.json").write_text(json.dumps(description))
    (path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return path


GEMMA_TURNS = (
    "{{ bos_token }}{% for m in messages %}{{ '<|turn>' + m.role + '\\n' + m.content + '</s>\\n' }}{% endfor %}"
    "{{ '<|turn>assistant\\n' if add_generation_prompt }}"
)


def write_gemma(path, template=GEMMA_TURNS, **settings):
    """As Gemma's chat models have it: no space before a first word, line breaks as added tokens, and no BOS added."""
    write_sentencepiece(path, template)
    description = json.loads((path / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    for piece in ("<s>", "</s>", "<|turn>", "\n", "\n\n"):
        vocabulary[piece] = len(vocabulary)
    description["model"]["merges"].insert(0, ["\n", "\n"])
    description["added_tokens"].append(added_token(vocabulary["<|turn>"], "<|turn>"))
    description["added_tokens"] += [added_token(vocabulary[text], text, special=False) for text in ("\n", "\n\n")]
    description["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    description["pre_tokenizer"] = None
    description["decoder"]["decoders"].pop()
    frame = description["post_processor"]
    description["post_processor"] = frame | {"single": frame["single"][1:], "pair": frame["pair"][1:]}
    (path / "tokenizer.json").write_text(json.dumps(description))
    given = json.loads((path / "tokenizer_config.json").read_text())
    (path / "tokenizer_config.json").write_text(json.dumps(given | settings))
    return path


_MERGES = [("Ġ", "w"), ("Ġ", "s"), ("Ġ", "Ġ"), ("Ċ", "Ċ"), ("Ċ", "w"), (":", "Ġ")]
TOKENIZERS = {
    "byte-level": lambda path: write_tokenizer(path, "llama3"),
    "ChatML": lambda path: write_chatml(path, merges=_MERGES),
    "ChatML with thoughts": lambda path: write_chatml(path, THINKING, "<|im_end|>", merges=_MERGES),
    "SentencePiece": write_sentencepiece,
    "SentencePiece with a template": lambda path: write_sentencepiece(path, INSTRUCTIONS),
    "older SentencePiece": lambda path: write_sentencepiece(path, INSTRUCTIONS, is_legacy=True),
}


def write_base(path, context=128):
    """Make the folder of a tokenizer a small Llama that is ready to learn."""
    tokenizer = loading.load(path)
    architecture = dataclasses.replace(FAMILIES["llama"].sized(len(tokenizer) + 5, context, 1, 32, 2), hidden=64)
    shapes = architecture.shapes()

    def read(name):
        return scratch.random_weight(name, shapes[name], 0)

    folder.write(Pretrained("base", architecture, lambda: tokenizer, lambda: read), path / "base")
    return path / "base"


def turns(*texts):
    return [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(texts)]


def write_rows(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path
