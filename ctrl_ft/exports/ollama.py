"""Build Ollama's Modelfile.

Ollama's templates are in Go's language, so ours is assembled from the text that the model's Jinja template renders.
"""

import json
import re

from ctrl_ft.control.conditions import Condition
from ctrl_ft.exports import codes, ollama_engine, sampling
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.tokenizers.layout import any_of
from ctrl_ft.tokenizers.template import ARROW, MARK
from ctrl_ft.weights.pretrained import Pretrained

# Opens a loop over the messages, in which $last is true for the last one.
_EACH_MESSAGE = "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
# A message's content without a final space.
# Go's templates cannot subtract, so the length less one is that of the text without its first byte.
_HEALED = (
    "{{ if .Content }}{{ $n := len (slice .Content 1) }}"
    '{{ if eq (slice .Content $n) " " }}{{ slice .Content 0 $n }}{{ else }}{{ .Content }}{{ end }}{{ end }}'
)


def has_roles(model: Pretrained) -> bool:
    """Whether Ollama should lay messages out as chat turns. If not, `ollama run` continues the text it is given."""
    form = model.taught.form
    has_template = form == "conversations" or (form == "text" and "chat_template" in model.tokenizer.settings)
    return has_template and not model.taught.rewrites


def _emit(text: str) -> str:
    """A Go template action that emits `text` literally."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""


def _between(model: Pretrained, *roles: str) -> list[str]:
    """The texts that the model's template puts before, between and after messages of these roles, up to the reply."""
    messages = [{"role": role, "content": MARK} for role in roles]
    rendered = model.layout.template.render(messages, True).removeprefix(model.layout.beginning)
    if isinstance(model.tokenizer, HuggingFaceTokenizer):  # Ollama would keep the white space that these swallow.
        strips_left = any_of(model.tokenizer.stripping("lstrip"))
        strips_right = any_of(model.tokenizer.stripping("rstrip"))
        rendered = re.sub(rf"\s+(?={strips_left})|({strips_right})\s+", r"\1", rendered)
    if model.layout.heals:
        rendered = rendered.removesuffix(" ")
    return rendered.split(MARK)


def _with_roles(model: Pretrained) -> str:
    """A Go template that lays out a conversation as the model's own template does."""
    opening, to_reply = _between(model, "user")
    _, to_answer, to_question, _ = _between(model, "user", "assistant", "user")
    try:
        before_system, after_system, _ = _between(model, "system", "user")
    except (InputError, ValueError):  # The template refuses a system message, or leaves it out.
        before_system = opening
        after_system = "\n\n"
    system = _emit(before_system) + "{{ .System }}" + _emit(after_system)
    start = "{{ if .System }}" + system + "{{ else }}" + _emit(opening) + "{{ end }}"
    assistant = "{{ .Content }}{{ if not $last }}" + _emit(to_question) + "{{ end }}"
    user = "{{ .Content }}{{ if $last }}" + _emit(to_reply) + "{{ else }}" + _emit(to_answer) + "{{ end }}"
    message = '{{ if eq .Role "assistant" }}' + assistant + '{{ else if ne .Role "system" }}' + user + "{{ end }}"
    return start + _EACH_MESSAGE + message + "{{ end }}"


def _without_roles(model: Pretrained) -> str:
    """A Go template that emits only the last message, as a text to continue or to rewrite."""
    if model.taught.rewrites:
        prompt = "{{ .Content }}" + _emit(ARROW)
    elif model.layout.heals:
        prompt = _HEALED
    else:
        prompt = "{{ .Content }}"
    return _EACH_MESSAGE + "{{ if $last }}" + prompt + "{{ end }}{{ end }}"


def _parameters(model: Pretrained) -> list[str]:
    """The Modelfile's stop tokens and sampling defaults."""
    parameters = [f'stop "{model.tokenizer.pieces[index]}"' for index in model.tokenizer.ends]
    parameters.append("repeat_penalty 1")  # Ollama's default penalty would count against the end of each earlier turn.
    parameters += [f"{name} {value:g}" for name, value in sampling.defaults(model)._asdict().items()]
    return parameters


def raw_request(model: Pretrained, condition: Condition, gap: str) -> dict[str, object]:
    """An example of a request to Ollama's /api/generate that needs no template, since its prompt has the codes."""
    text = "It was"
    if has_roles(model) or model.taught.rewrites:
        text = model.layout.prompt(conversation.of("Hello!")).text
        if model.layout.heals:
            text = text.removesuffix(" ")
    code_text = codes.text_of(codes.in_a_chat(model), condition)
    return {"model": "NAME", "raw": True, "stream": False, "prompt": code_text + gap + text}


def modelfile(model: Pretrained, gap: str) -> str:
    """The text of a Modelfile for model.gguf, which generates under the model's default code, followed by `gap`.

    The code is part of the template, so that a client's system message cannot take its place.
    """
    code = codes.text_of(codes.in_a_chat(model), model.codes.default)
    messages = _with_roles(model) if has_roles(model) else _without_roles(model)
    lines = ["FROM ./model.gguf", f'TEMPLATE """{code}{gap}{messages}"""']
    lines += [f"PARAMETER {parameter}" for parameter in _parameters(model)]
    if ollama_engine.ignores_template(model.architecture):
        lines.append("# Ollama ignores TEMPLATE for this family. Send it a raw prompt, as README.md shows.")
    return "\n".join(lines) + "\n"
