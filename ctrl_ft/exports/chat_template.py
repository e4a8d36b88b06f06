"""The chat template of an export: the model's own, after the codes, as `Layout` and `Codes.window` lay them out."""

import string

from ctrl_ft.control.conditions import JOIN, value_of
from ctrl_ft.exports import codes
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.tokenizers.template import literal
from ctrl_ft.weights.pretrained import Pretrained

# It keeps to the part of Jinja that llama.cpp has too. A line break after a tag is trimmed.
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
_STRIP = """\
{% set stripped = namespace(text=laid_out) %}
{% for token in $rstrip if token in laid_out %}{% set joined %}{% for part in stripped.text.split(token) %}
{{ part if loop.first else token ~ part.lstrip() }}{% endfor %}{% endset %}{% set stripped.text = joined %}{% endfor %}
{% for token in $lstrip if token in laid_out %}{% set joined %}{% for part in stripped.text.split(token) %}
{{ part if loop.last else part.rstrip() ~ token }}{% endfor %}{% endset %}{% set stripped.text = joined %}{% endfor %}
{% set laid_out = stripped.text %}
"""
_TEXT = """\
{% set after_code = laid_out[$length:] if $beginning and laid_out.startswith($beginning) else laid_out %}
{{ $gap }}{{ after_code[:-1] if $heals and add_generation_prompt and after_code.endswith(" ") else after_code }}"""


def with_codes(model: Pretrained, gap: str = "", strips: bool = False) -> str:
    """The variable `control_code` chooses a code, or several joined by +. `gap` is put between them and the text.

    With `strips`, it drops the white space that tokens such as Phi's roles swallow, for a runtime that would keep it.
    """
    model = codes.in_a_chat(model)
    known, layout = model.codes.for_writing, model.layout
    joinable = [
        [name, f"{column}={value_of(column, name)}", codes.spell(model, known.own_ids(name))]
        for name, column in known.column_of.items()
    ]
    shared = [index for index in known.no_code if joinable and index in known.prefixes[joinable[0][0]]]
    values = {
        "texts": {"": codes.text_of(model, ())} | {name: codes.text_of(model, (name,)) for name in known.prefixes},
        "default": JOIN.join(known.default),
        "joinable": [spelling for *spellings, _ in joinable for spelling in spellings],
        "ordered": joinable,
        "choices": ", ".join(list(known.prefixes)[:20]),
        "start": codes.spell(model, shared[len(model.tokenizer.beginning) :]),
        "beginning": layout.beginning,
        "length": len(layout.beginning),
        "heals": layout.heals,
        "gap": gap,
    }
    if strips and isinstance(tokenizer := model.tokenizer, HuggingFaceTokenizer):
        values |= {"lstrip": tokenizer.stripping("lstrip"), "rstrip": tokenizer.stripping("rstrip")}
    stripping = _STRIP if values.get("lstrip") or values.get("rstrip") else ""
    before, after = (
        string.Template(part).substitute({name: literal(value) for name, value in values.items()})
        for part in ("{{ $beginning }}" + _CODES, stripping + _TEXT)
    )
    return f"{before}{{% set laid_out %}}{layout.template.source}{{% endset %}}\n{after}"
