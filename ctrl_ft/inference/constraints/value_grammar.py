"""The arguments of one tool, as rules in llguidance's Lark syntax, in the notation of the model's template.

llguidance compiles JSON by itself. Other notations get their lists, objects and strings from here.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ctrl_ft.inference.constraints import notation, references, schemas, shapes, string_grammar
from ctrl_ft.inference.constraints.references import Schema
from ctrl_ft.inference.constraints.string_grammar import all_of, one_of, regex
from ctrl_ft.inference.constraints.tools import MOST_PARAMETERS
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.calls import PYTHON_QUOTE, CallForm
from ctrl_ft.tokenizers.template import literal

_MOST_RULES = 10_000  # For one tool.
_COMMA = "/, ?/"
_COLON = "/: ?/"


class Markup(NamedTuple):
    """What stands around the members of an object. All are terminals, except the endings."""

    before_the_first: str
    before_a_later: str
    before_a_value: str
    empty_endings: Sequence[str]  # Each is the whole of an object that has no members.
    endings: Sequence[str]
    listed_key: Callable[[str], str]
    free_key: Callable[[list[str]], str]  # It takes the terminals that the key's text must match.
    value_end: str = ""  # As plain text.


def _constants(shape: Schema) -> list[str]:
    """Return JSON's and Python's spellings of the booleans or the null that a shape allows."""
    return [spelling for spelling, value in notation.CONSTANTS.items() if shapes.could_be(value, shape)]


class ValueGrammar:
    """Collects in `rules` the grammar of one tool's arguments. The name of each rule starts with `prefix`."""

    def __init__(self, prefix: str, form: CallForm, root: Schema) -> None:
        self.rules: list[str] = []
        self._prefix = prefix
        self._form = form
        self._root = root
        self._numbers = itertools.count()
        self._values: dict[tuple[str, str], str] = {}  # Each schema has one rule, so that it can refer to itself.

    def _new_name(self) -> str:
        number = next(self._numbers)
        if number > _MOST_RULES:
            raise InputError(f"A tool's schema needs over {_MOST_RULES:,} rules to enforce. Simplify it.")
        return f"{self._prefix}_{number}"

    def _rule(self, body: str, options: str = "") -> str:
        name = self._new_name()
        self.rules.append(f"{name}{options}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        """Name a sequence of terminals as one. The lexer never backtracks, so rivals with one start must be whole."""
        name = self._new_name().upper()
        self.rules.append(f"{name}: {body}")
        return name

    def _json(self, schema: Any) -> str:
        standalone = references.standalone(schema if isinstance(schema, dict) else {}, self._root)
        return self._rule(schemas.as_lark(standalone, is_lenient=True))

    def _value(self, schema: Any, end: str = "") -> str | None:
        """Return the rule for a value and the text `end` after it, or None if no value fits the schema."""
        key = json.dumps(schema), end
        if key in self._values:
            return self._values[key]
        found = shapes.of(schema, self._root)
        if not found:
            return None
        name = self._new_name()
        self._values[key] = name
        if self._form.quote is None:
            body = f"{self._json(schema)} {literal(end)}"
        elif self._form.quote:
            body = f"({' | '.join(map(self._quoted, found))}) {literal(end)}"
        else:
            body = " | ".join(self._unquoted(found, end))
        self.rules.append(f"{name}: {body}")
        return name

    def _unquoted(self, found: list[Schema], end: str) -> Iterator[str]:
        """Yield the alternatives for a value whose strings have no quotes, and whose lists and objects are JSON."""
        as_json = []
        for shape in found:
            if shape["type"] == "string":
                yield self._rule(string_grammar.raw(shape, "", end), "[lazy]")
            elif shape["type"] in ("boolean", "null"):
                yield self._rule(one_of([spelling + end for spelling in _constants(shape)]), "[lazy]")
            else:
                as_json.append(shape)
        if as_json:
            yield f"{self._json({'anyOf': as_json})} {literal(end)}"

    def _quoted(self, shape: Schema) -> str:
        """Return the expression for a value of one shape, in a notation whose strings have quotes."""
        kind = shape["type"]
        if kind == "string":
            return self._string(shape)
        if kind in ("boolean", "null"):
            return one_of(_constants(shape))
        if "enum" in shape:
            return self._json(shape)
        if kind == "array" and not isinstance(shape.get("items"), list):
            return self._list(shape)
        if kind == "object" and len(shapes.properties(shape)) <= MOST_PARAMETERS:
            return self.object(shape, self._nested_markup(), is_open="properties" not in shape)
        return self._json(shape)

    def _string(self, shape: Schema) -> str:
        quote = self._form.quote or ""
        in_pythons_quotes = self._terminal(string_grammar.python(shape))
        if quote == PYTHON_QUOTE:
            return in_pythons_quotes
        in_own_quotes = self._rule(string_grammar.raw(shape, quote, quote), "[lazy]")
        return f"{in_own_quotes} | {in_pythons_quotes}"

    def _list(self, shape: Schema) -> str:
        """Return the rule for a list: its `prefixItems`, and then any number of its `items`, within its bounds."""
        least = int(shape.get("minItems", 0))
        most = int(shape["maxItems"]) if "maxItems" in shape else None
        further = self._value(shape.get("items", True))
        leading = [self._value(schema) for schema in shape.get("prefixItems", ())] or [further]
        possible = list(itertools.takewhile(bool, leading))[:most]

        rest = ""
        if further and len(possible) == len(leading) and len(possible) != most:
            at_least = max(least - len(possible), 0)
            at_most = "" if most is None else most - len(possible)
            rest = f"({_COMMA} {further}){{{at_least},{at_most}}}"
        for at, item in reversed(list(enumerate(possible))):
            comma = _COMMA if at else ""
            optional = "?" if at >= least else ""
            rest = f"({comma} {item} {rest}){optional}"
        return self._rule(f'"[" {rest} "]"')

    def _nested_markup(self) -> Markup:
        """Return the markup of an object within an argument. A template with its own quotes leaves keys bare."""
        has_bare_keys = self._form.quote != PYTHON_QUOTE

        def listed_key(key: str) -> str:
            spellings = string_grammar.python_spellings(key)
            if has_bare_keys and notation.is_bare_key(key):
                spellings.append(key)
            return one_of(spellings)

        def free_key(conditions: list[str]) -> str:
            spellings = [string_grammar.in_pythons_quotes(lambda _: conditions)]
            if has_bare_keys:
                spellings.append(all_of([regex(notation.BARE_KEY), *conditions]))
            return f"({' | '.join(spellings)})"

        return Markup('"{"', _COMMA, _COLON, ['"{}"'], ['"}"'], listed_key, free_key)

    def _free_members(self, shape: Schema, is_open: bool) -> Iterator[tuple[list[str], Any]]:
        """Yield each kind of key that an object allows but does not list: the terminals it matches, and its schema."""
        listed = list(shapes.properties(shape))
        conditions = [f"~{one_of(listed)}"] if listed else []
        name_shapes = shapes.of(shape.get("propertyNames", True), self._root)
        names = [string_grammar.text(each) for each in name_shapes if each["type"] == "string"]
        if not names:
            return
        conditions.append(f"({' | '.join(names)})")

        patterns = shape.get("patternProperties", {})
        for pattern, schema in patterns.items():
            yield [*conditions, string_grammar.searching(pattern)], schema
        asks_for_others = "propertyNames" in shape or shape.get("minProperties", 0) > len(listed)
        is_open = (is_open or asks_for_others) and not patterns
        others = shape.get("additionalProperties", shape.get("unevaluatedProperties", is_open))
        yield conditions + [f"~{string_grammar.searching(pattern)}" for pattern in patterns], others

    def object(self, shape: Schema, markup: Markup, is_open: bool = False) -> str:
        """Return the rule for an object whose keys come in any order, and each listed one at most once.

        If it `is_open`, it takes other keys even though its shape does not ask for them. The rule for the rest of
        an object takes a bit set, which says which of the listed keys have come.
        """
        listed = shapes.properties(shape)
        required = len(set(shape.get("required", ())))
        rest = self._new_name()
        openings = [] if required or shape.get("minProperties") else list(markup.empty_endings)
        continuations = []

        def add(key: str, schema: Any, after_the_first: str, after_a_later: str) -> None:
            value = self._value(schema, markup.value_end)
            if value:
                first = self._terminal(f"{markup.before_the_first} {key} {markup.before_a_value}")
                later = self._terminal(f"{markup.before_a_later} {key} {markup.before_a_value}")
                openings.append(f"{first} {value} {rest}{after_the_first}")
                continuations.append(f"{later} {value} {rest}{after_a_later}")

        for at, (key, schema) in enumerate(listed.items()):
            add(markup.listed_key(key), schema, f"::{1 << at}", f"::set_bit({at}) %if bit_clear({at})")
        has_bits = bool(continuations)
        no_bits = "::0" if has_bits else ""
        same_bits = "::_" if has_bits else ""
        for conditions, schema in self._free_members(shape, is_open):
            add(markup.free_key(conditions), schema, no_bits, same_bits)

        if not openings or (required and not has_bits):
            raise InputError("A tool's schema has an object that no value can fit. Fix it.")
        has_required = f" %if is_ones([0:{required}])" if required else ""
        continuations += [ending + has_required for ending in markup.endings]
        self.rules.append(f"{rest}{same_bits} : {' | '.join(continuations)}")
        return self._rule(" | ".join(openings))
