"""Build an export's chat template: the codes and then the model's own, as `Codes.window` and `Layout` lay them out."""

import string
from collections.abc import Mapping
from typing import Any

from ctrl_ft.control.conditions import JOIN, value_of
from ctrl_ft.exports import codes
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.tokenizers.template import literal
from ctrl_ft.weights.pretrained import Pretrained

_MOST_CHOICES_SHOWN = 20  # In the error for an unknown code.

# These fragments keep to the part of Jinja that llama.cpp has too. A line break after a tag is trimmed.
# Each $name is replaced by a Jinja literal, and `laid_out` is what the model's own template has rendered.

# Emits the text of the code that `control_code` names, or of several that are joined by +.
_CODES = """\
{% set code_texts = $texts %}
{% set code_name = $default if control_code is not defined or control_code is none else control_code | string %}
{% if code_name in code_texts %}
{{ code_texts[code_name] }}{% else %}
{% set code_parts = code_name.split("+") %}
{% for part in code_parts %}{% if part not in $joinable %}
{{ raise_exception("There is no control_code " ~ code_name ~ ". Choose from: " ~ $choices) }}{% endif %}{% endfor %}
{{ $start }}{% for entry in $ordered %}{% if entry[0] in code_parts or entry[1] in code_parts %}
{{ entry[2] }}{% endif %}{% endfor %}
{% endif %}
"""
# Drops the white space that follows each token of $rstrip, and that precedes each of $lstrip.
_STRIP = """\
{% set stripped = namespace(text=laid_out) %}
{% for token in $rstrip if token in laid_out %}{% set joined %}{% for part in stripped.text.split(token) %}
{{ part if loop.first else token ~ part.lstrip() }}{% endfor %}{% endset %}{% set stripped.text = joined %}{% endfor %}
{% for token in $lstrip if token in laid_out %}{% set joined %}{% for part in stripped.text.split(token) %}
{{ part if loop.last else part.rstrip() ~ token }}{% endfor %}{% endset %}{% set stripped.text = joined %}{% endfor %}
{% set laid_out = stripped.text %}
"""
# Emits the conversation without the start token, which came before the codes, and without a space that is healed.
_TEXT = """\
{% set after_code = laid_out[$length:] if $beginning and laid_out.startswith($beginning) else laid_out %}
{{ $gap }}{{ after_code[:-1] if $heals and add_generation_prompt and after_code.endswith(" ") else after_code }}"""


def _filled(fragment: str, values: Mapping[str, Any]) -> str:
    return string.Template(fragment).substitute({name: literal(value) for name, value in values.items()})


def _codes_fragment(model: Pretrained) -> str:
    """The part of the template that emits the start token and the codes."""
    known = model.codes.for_generation
    ordered = []  # For each code that can be combined with others: its two spellings, and its own text.
    joinable = []
    for name, column in known.column_of.items():
        spellings = [name, f"{column}={value_of(column, name)}"]
        ordered.append([*spellings, codes.spell(model, known.own_ids(name))])
        joinable += spellings
    first_prefix = known.prefixes[joinable[0]] if joinable else ()
    shared_start = [index for index in known.no_code if index in first_prefix]
    texts = {"": codes.text_of(model, ())} | {name: codes.text_of(model, (name,)) for name in known.prefixes}
    values = {
        "beginning": model.layout.beginning,
        "texts": texts,
        "default": JOIN.join(known.default),
        "joinable": joinable,
        "ordered": ordered,
        "choices": ", ".join(list(known.prefixes)[:_MOST_CHOICES_SHOWN]),
        "start": codes.spell(model, shared_start[len(model.tokenizer.beginning) :]),
    }
    return _filled("{{ $beginning }}" + _CODES, values)


def _strip_fragment(model: Pretrained) -> str:
    """The part of the template that drops the white space that some tokens swallow. It is empty if none does."""
    tokenizer = model.tokenizer
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return ""
    tokens = {"lstrip": tokenizer.stripping("lstrip"), "rstrip": tokenizer.stripping("rstrip")}
    return _filled(_STRIP, tokens) if any(tokens.values()) else ""


def with_codes(model: Pretrained, gap: str = "", strips: bool = False) -> str:
    """The Jinja source of the model's chat template, changed to put a control code before the conversation.

    The template's variable `control_code` chooses a code, or several joined by +. `gap` is put between them and the
    text. With `strips`, it drops the white space that tokens such as Phi's roles swallow, for a runtime that keeps it.
    """
    model = codes.in_a_chat(model)
    layout = model.layout
    values = {"beginning": layout.beginning, "length": len(layout.beginning), "heals": layout.heals, "gap": gap}
    fragments = [
        _codes_fragment(model),
        "{% set laid_out %}" + layout.template.source + "{% endset %}\n",
        _strip_fragment(model) if strips else "",
        _filled(_TEXT, values),
    ]
    return "".join(fragments)
