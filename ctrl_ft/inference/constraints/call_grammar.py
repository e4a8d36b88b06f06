"""The grammar of an answer that may call tools, in llguidance's Lark syntax."""

import json
from collections.abc import Iterator

from ctrl_ft.inference.constraints import schemas, string_grammar
from ctrl_ft.inference.constraints.tools import Tools
from ctrl_ft.inference.constraints.value_grammar import Markup, ValueGrammar
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.calls import Onward
from ctrl_ft.tokenizers.template import literal


def _literal_or_nothing(text: str) -> str:
    return literal(text) if text else ""


def _endings(tools: Tools, before: str, onward: Onward) -> list[str]:
    """Return the ways in which a call can end after the text `before`: as the last one, or before another."""
    endings = [literal(before + onward.end)]
    if onward.call is not None and tools.is_parallel:
        endings.append(f"{literal(before + onward.call)} call")
    return endings


def _markup(tools: Tools, name: str) -> Markup:
    """Return the markup around the arguments of a call, from its tool's name on."""
    form = tools.form
    return Markup(
        before_the_first=literal(name + form.after_name.key),
        before_a_later=literal(form.after_value.key),
        before_a_value=literal(form.before_value),
        empty_endings=_endings(tools, name, form.after_name),
        endings=_endings(tools, "", form.after_value),
        listed_key=lambda key: literal(form.spelled_key(key)),
        free_key=lambda conditions: string_grammar.all_of([string_grammar.regex(form.key_pattern), *conditions]),
        value_end=form.value_end,
    )


def _call_rules(tools: Tools, rule: str, name: str) -> list[str]:
    """Return the rules for a call of one tool, with an alternative for each shape of its arguments."""
    values = ValueGrammar(rule, tools.form, tools.parameters[name])
    markup = _markup(tools, name)
    try:
        alternatives = [values.object(shape, markup) for shape in tools.argument_shapes[name]]
    except RecursionError:
        raise InputError(f"The schema of the tool {name} is nested too deeply to enforce. Simplify it.") from None
    return [f"{rule}: {' | '.join(alternatives)}", *values.rules]


def _strict_body_rules(tools: Tools) -> Iterator[str]:
    """Yield the rules for a body that, after any thought, is calls or else JSON that fits the answer's schema."""
    answers = [f"{literal(tools.form.opening)} call"]
    if tools.answer and not tools.is_required:
        answers.append(schemas.as_lark(json.loads(tools.answer)))
    yield f"answer: {' | '.join(answers)}"
    if not tools.thought:
        yield "body: answer"
        return
    begins, ends = tools.thought
    optional = "?" if begins else ""  # A thought that the prompt has opened must be closed.
    yield f"thought[lazy]: {_literal_or_nothing(begins)} TEXT {literal(ends)}"
    yield rf"body: (thought /\n{{1,2}}/?){optional} answer"


def _free_body_rules(tools: Tools) -> Iterator[str]:
    """Yield the rules for a body of free text, which may turn into calls: anywhere if they have a tag."""
    form = tools.form
    trigger = form.tag or form.opening
    text_before = "TEXT" if form.tag else ""
    rest_of_the_opening = form.opening.removeprefix(trigger)
    yield f"before_a_call[lazy]: {text_before} {literal(trigger)}"
    yield f"body: TEXT | before_a_call {_literal_or_nothing(rest_of_the_opening)} call"


def rules(tools: Tools) -> Iterator[str]:
    """Yield the grammar of a whole answer. Its top rule is `body`."""
    yield "TEXT: /(?s:.*)/"
    if tools.is_required or tools.answer:
        yield from _strict_body_rules(tools)
    else:
        yield from _free_body_rules(tools)
    yield "call: " + " | ".join(f"tool_{at}" for at in range(len(tools.parameters)))
    for at, name in enumerate(tools.parameters):
        yield from _call_rules(tools, f"tool_{at}", name)
