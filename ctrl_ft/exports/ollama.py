"""Ollama's Modelfile. Its template is in Go's language, so it is put together from what the model's own renders."""

import json
import re

from ctrl_ft.exports import codes
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.tokenizers.layout import any_of
from ctrl_ft.tokenizers.template import ARROW, MARK
from ctrl_ft.weights.pretrained import Pretrained

_EACH_MESSAGE = "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
# Go's templates cannot subtract, so the length less one is that of the text without its first byte.
_HEALED = (
    "{{ if .Content }}{{ $n := len (slice .Content 1) }}"
    '{{ if eq (slice .Content $n) " " }}{{ slice .Content 0 $n }}{{ else }}{{ .Content }}{{ end }}{{ end }}'
)


def has_roles(model: Pretrained) -> bool:
    """Without them, `ollama run` continues the text that it is given."""
    form = model.taught.form
    has_template = form == "conversations" or (form == "text" and "chat_template" in model.tokenizer.settings)
    return has_template and not model.taught.rewrites


def _text(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""


def _between(model: Pretrained, *roles: str) -> list[str]:
    """What the model's template puts before, between and after messages of these roles, up to the reply."""
    messages = [{"role": role, "content": MARK} for role in roles]
    rendered = model.layout.template.render(messages, True).removeprefix(model.layout.beginning)
    if isinstance(model.tokenizer, HuggingFaceTokenizer):  # Ollama would keep the white space that these swallow.
        left, right = any_of(model.tokenizer.stripping("lstrip")), any_of(model.tokenizer.stripping("rstrip"))
        rendered = re.sub(rf"\s+(?={left})|({right})\s+", r"\1", rendered)
    return (rendered.removesuffix(" ") if model.layout.heals else rendered).split(MARK)


def _with_roles(model: Pretrained) -> str:
    opening, to_reply = _between(model, "user")
    _, to_answer, to_question, _ = _between(model, "user", "assistant", "user")
    try:
        before_system, after_system, _ = _between(model, "system", "user")
    except (InputError, ValueError):  # The template refuses a system message, or leaves it out.
        before_system, after_system = opening, "\n\n"
    return (
        f"{{{{ if .System }}}}{_text(before_system)}{{{{ .System }}}}{_text(after_system)}"
        f"{{{{ else }}}}{_text(opening)}{{{{ end }}}}{_EACH_MESSAGE}"
        '{{ if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}' + _text(to_question) + "{{ end }}"
        '{{ else if ne .Role "system" }}{{ .Content }}'
        "{{ if $last }}" + _text(to_reply) + "{{ else }}" + _text(to_answer) + "{{ end }}{{ end }}{{ end }}"
    )


def _bare(model: Pretrained) -> str:
    content = _HEALED if model.layout.heals and not model.taught.rewrites else "{{ .Content }}"
    return _EACH_MESSAGE + "{{ if $last }}" + content + _text(ARROW * model.taught.rewrites) + "{{ end }}{{ end }}"


def modelfile(model: Pretrained, gap: str) -> str:
    """The code is part of the template, so that a client's system message cannot take its place."""
    code = codes.text_of(codes.in_a_chat(model), model.codes.default) + gap
    template = code + (_with_roles(model) if has_roles(model) else _bare(model))
    parameters = [f'stop "{model.tokenizer.pieces[index]}"' for index in model.tokenizer.ends]
    parameters.append("repeat_penalty 1")  # Ollama's default penalty would count against the end of each earlier turn.
    parameters += ["temperature 0"] * model.taught.rewrites
    if model.codes.distilled_min_p:
        parameters.append(f"min_p {model.codes.distilled_min_p:g}")
    return f'FROM ./model.gguf\nTEMPLATE """{template}"""\n' + "".join(f"PARAMETER {each}\n" for each in parameters)
