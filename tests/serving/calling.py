"""Templates that each write a tool call in the manner of one family, and the means to replay a call."""

import os
from pathlib import Path

from ctrl_ft.inference.constraints.constraint import Constraint
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import conversation, loading
from ctrl_ft.tokenizers.template import ChatTemplate
from tests import chat

_EACH = "{% for key, value in f.arguments.items() %}"
_OWN_QUOTES = (
    "{% macro spelled(x) %}{% if x is string %}<q>{{ x }}<q>{% elif x is mapping %}{{ '{' }}"
    "{% for key in x %}{{ key }}:{{ spelled(x[key]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is iterable %}[{% for item in x %}{{ spelled(item) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
CALLS = {
    "JSON": "<|call|>{{ f | tojson }}",
    "XML": "<call>\n<function={{ f.name }}>\n"
    + _EACH
    + "<parameter={{ key }}>\n{{ value | tojson if value is iterable and value is not string else value }}"
    "\n</parameter>\n{% endfor %}</call>",
    "own quotes": _OWN_QUOTES + "<|call|>{{ f.name }}{{ spelled(f.arguments) }}",
    "Python": "{{ '<calls>' if loop.first else ', ' }}{{ f.name }}("
    + _EACH
    + "{{ key }}={{ value | pprint }}{{ ', ' if not loop.last }}{% endfor %}){{ '</calls>' if loop.last }}",
}
PUBLISHED = sorted(Path(os.environ["CTRL_FT_TOKENIZERS"]).iterdir()) if os.environ.get("CTRL_FT_TOKENIZERS") else []


def tokenizer_with(call, path, reply=chat.REPLY, merges=(("Ġ", "w"), ("Ġ", "s"))):
    template = (
        "{{ tools | map(attribute='function.name') | join(' ') if tools }}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}"
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + call + "{% endfor %}"
        "{{ '<|im_end|>\\n' }}{% endfor %}" + reply
    )
    return loading.load(chat.write_chatml(path, template, "<|im_end|>", merges=list(merges)))


def written(tokenizer, tools, *calls):
    """The text of these (name, arguments) calls, as the tokenizer's template renders them."""
    listed = [{"id": "a1b2c3d4e", "name": name, "arguments": arguments} for name, arguments in calls]
    functions = [{"name": name, "description": "Tides.", "parameters": each} for name, each in tools.parameters.items()]
    offered = [{"type": "function", "function": function} for function in functions]
    messages = [*chat.turns("When?"), {"role": "assistant", "tool_calls": listed}]
    said = conversation.read(messages, variables={"tools": offered})
    text = ChatTemplate(tokenizer.settings).exchange(said, 1)[1].rpartition("</think>")[2]
    for end in tokenizer.ends:
        text = text.partition(tokenizer.pieces[end])[0]
    return text.strip()


def follows(tokenizer, constraint, text):
    """Whether a constraint allows each token of a text in turn, and then the end."""
    ids = []
    for token in [*tokenizer.encode_markup(text, continues=True), tokenizer.ends[0]]:
        if not constraint.accept([token], lambda new: tokenizer.decode(ids + new, "Hi")):
            return False
        ids.append(token)
    return True


def accepted(tokenizer, tools, text):
    return follows(tokenizer, Constraint(tokenizer, config.Sampling(), "Hi", False, tools), text)
