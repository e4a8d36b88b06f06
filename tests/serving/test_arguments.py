"""A call has the types of its tool's schema, whatever notation the template writes it in.

Set CTRL_FT_TOKENIZERS to a folder of published tokenizers to run these on their templates too.
"""

import json
from pathlib import Path

import jsonschema
import pytest

from ctrl_ft.inference.constraints import schemas
from ctrl_ft.inference.constraints.constraint import Constraint
from ctrl_ft.inference.constraints.tools import Tools
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.layout import Layout
from tests.serving.calling import CALLS, PUBLISHED, accepted, follows, tokenizer_with, written

STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def one_value(schema, right, wrong, **root):
    return having(a=schema) | root, [{"a": value} for value in right], [{"a": value} for value in wrong]


SHELF = having(name=STRING) | {
    "properties": {"name": STRING, "within": {"type": "array", "items": {"$ref": "#/$defs/S"}}}
}
UNITS = {"$defs": {"Unit": {"enum": ["m", "ft"], "type": "string"}}}
# A schema, arguments that fit it, and arguments that do not.
CASES = {
    "union at the root": (
        {"oneOf": [having(do={"const": "off"}), having(do={"const": "dim"}, level=INTEGER)]},
        [{"do": "off"}, {"do": "dim", "level": 30}, {"level": 30, "do": "dim"}],
        [{}, {"do": "dim"}, {"do": "up"}],
    ),
    "union that decides a type": (
        {"anyOf": [having(a={"const": "n"}, b=INTEGER), having(a={"const": "s"}, b=STRING)]},
        [{"a": "n", "b": 5}, {"a": "s", "b": "5"}],
        [{"a": "n", "b": "x"}],
    ),
    "allOf at the root": ({"allOf": [having(a=INTEGER), having(b=STRING)]}, [{"a": 1, "b": "2"}], [{"a": 1}]),
    "reference at the root": (
        {"$ref": "#/$defs/S", "$defs": {"S": SHELF}},
        [{"name": "Verse"}, {"name": "a", "within": [{"name": "b", "within": []}, {"name": "c"}]}],
        [{}, {"name": "a", "within": [{}]}],
    ),
    "free keys": ({"type": "object", "additionalProperties": INTEGER}, [{}, {"é": 1, "b c": 2}], [{"a": "x"}]),
    "free keys beside listed ones": (
        having(a=STRING) | {"additionalProperties": INTEGER},
        [{"ab": 1, "a": "x"}, {"a": "x", "b": 2}],
        [{"b": 1}, {"a": "x", "b": "y"}],
    ),
    "keys by pattern": (
        {"type": "object", "patternProperties": {"^x_": INTEGER}, "additionalProperties": False},
        [{"x_1": 1}],
        [{"y": 1}, {"x_1": "a"}],
    ),
    "reference to a sibling": (
        having(start=having(town=STRING), end={"$ref": "#/properties/start"}),
        [{"start": {"town": "Oban"}, "end": {"town": "Tiree"}}],
        [{"start": {"town": "Oban"}, "end": {"town": 1}}],
    ),
    "reference to the root": (
        {"type": "object", "properties": {"n": INTEGER, "next": {"$ref": "#"}}},
        [{"n": 1, "next": {"n": 2, "next": {}}}],
        [{"next": {"n": "x"}}],
    ),
    "optional string": one_value({"anyOf": [STRING, NULL]}, [None, "Nonesuch", "5", "O'Brien", "Málaga 🐳", ""], []),
    "list of types": one_value({"type": ["integer", "null"]}, [None, -3], ["x", 1.5]),
    "string that looks typed": one_value(STRING, ["None", "true", "00501", "[1]"], []),
    "boolean": one_value({"type": "boolean"}, [True, False], [None, "yes"]),
    "pattern": one_value(STRING | {"pattern": r"^[A-Z]{2}\d$"}, ["AB1"], ["ab1", "AB12", "AB"]),
    "unanchored pattern": one_value(STRING | {"pattern": "@"}, ["a@b"], ["ab"]),
    "length or null": one_value(
        {"type": ["string", "null"], "minLength": 6, "maxLength": 7}, ["ééé ééé", None], ["abc", "a" * 8]
    ),
    "great length": one_value(STRING | {"minLength": 1, "maxLength": 2000}, ["high tide"], [""]),
    "date": one_value(STRING | {"format": "date"}, ["2024-02-29"], ["tomorrow"]),
    "const": one_value({"const": "it's"}, ["it's"], ["its"]),
    "enum behind a reference": one_value({"anyOf": [{"$ref": "#/$defs/Unit"}, NULL]}, ["ft", None], ["yd"], **UNITS),
    "mixed enum": one_value({"enum": ["auto", 1, True]}, ["auto", 1, True], [2, False, "x"]),
    "list": one_value(
        {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "minItems": 1, "maxItems": 2},
        [["m"], ["m", "ft"]],
        [[], ["yd"], ["m"] * 3],
        **UNITS,
    ),
    "tuple": one_value(
        {"type": "array", "prefixItems": [{"type": "boolean"}, {"type": "number"}], "minItems": 2, "maxItems": 2},
        [[True, 2.5]],
        [[True], [1, 2]],
    ),
    "anything": one_value({}, ["x", 1, None, [False, "y", {"k": None}], {"k": [1, "z"]}], []),
}


@pytest.fixture(scope="module", params=[*CALLS, *PUBLISHED], ids=lambda manner: Path(manner).name)
def tokenizer(request, tmp_path_factory):
    if request.param in CALLS:
        return tokenizer_with(CALLS[request.param], tmp_path_factory.mktemp("tokenizer"))
    tokenizer = loading.load(request.param)
    if not Layout(tokenizer).calls:
        pytest.skip("its template has no place for calls")
    return tokenizer


@pytest.mark.parametrize("case", CASES)
def test_arguments_are_allowed_and_read_back_if_and_only_if_they_fit(tokenizer, case):
    schema, right, wrong = CASES[case]
    tools = Tools(Layout(tokenizer).calls, {"tide": schema}, is_required=True)
    for arguments in right + wrong:
        fits = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).is_valid(arguments)
        assert fits == (arguments in right)
        text = written(tokenizer, tools, ("tide", arguments))
        assert accepted(tokenizer, tools, text) == fits, text
        if fits:
            ((_, read),) = tools.read(text)
            assert json.dumps(read, sort_keys=True) == json.dumps(arguments, sort_keys=True)
            assert tools.fault(text) is None


@pytest.fixture(scope="module")
def in_json(tmp_path_factory):
    """It has tokens that run into an escape, and out of one."""
    merges = [("\\", "u"), ('"', "\\"), ("e", "d"), ("ed", "k"), ("0", "0")]
    return tokenizer_with(CALLS["JSON"], tmp_path_factory.mktemp("tokenizer"), merges=merges)


@pytest.mark.parametrize("is_old_llguidance", [False, True])
@pytest.mark.parametrize("bounds", [{}, {"maxLength": 9}, {"pattern": "^[^,]+$"}], ids=str)
def test_any_character_can_be_an_escape(in_json, bounds, is_old_llguidance, monkeypatch):
    if is_old_llguidance:
        monkeypatch.setattr(schemas, "_escape_options", dict)
    schema = having(town=STRING | bounds)
    tools = Tools(Layout(in_json).calls, {"tide": schema})
    settings = config.Sampling.of(json_schema=schema)
    for town in ("Málaga", "Reykjavík", "İzmir", "青岛", "🐳🐳!", "\x1b\\u00e1", "\\users"):
        arguments = json.dumps({"town": town})
        text = f'See C:\\users. <|call|>{{"name": "tide", "arguments": {arguments}}}'
        assert accepted(in_json, tools, text), town
        assert tools.read(text) == [("tide", {"town": town})]
        assert follows(in_json, Constraint(in_json, settings, "Hi", False), arguments), town
    too_long_and_with_a_comma = r'{"town": "Reykjav\u00edk\u002c"}'
    assert follows(in_json, Constraint(in_json, settings, "Hi", False), too_long_and_with_a_comma) == (not bounds)
    assert not follows(in_json, Constraint(in_json, settings, "Hi", False), r'{"town": "\ud83d!"}')


def test_an_escape_does_not_get_round_a_ban(in_json):
    settings = config.Sampling.of(json_schema=STRING, ban=["Málaga"])
    for town, is_allowed in (("Málaga", False), ("Mérida", True)):
        assert follows(in_json, Constraint(in_json, settings, "Hi", False), json.dumps(town)) == is_allowed


def test_a_python_string_takes_either_quote_and_any_escape(tmp_path):
    tokenizer = tokenizer_with(CALLS["Python"], tmp_path)
    tools = Tools(Layout(tokenizer).calls, {"tide": having(town=STRING)})
    for spelling in (r"'M\xe1laga'", r'"M\u00e1laga"', r"'M\U000000e1laga'"):
        text = f"<calls>tide(town={spelling})</calls>"
        assert accepted(tokenizer, tools, text)
        assert tools.read(text) == [("tide", {"town": "Málaga"})]
    assert "half of a character" in tools.fault(r"<calls>tide(town='\ud83d')</calls>")


def test_a_backslash_in_a_string_without_escapes_is_only_a_backslash(tmp_path):
    tokenizer = tokenizer_with(CALLS["XML"], tmp_path)
    tools = Tools(Layout(tokenizer).calls, {"tide": having(path=STRING | {"pattern": r"^C:\\[a-z]+$"})})
    text = written(tokenizer, tools, ("tide", {"path": r"C:\users"}))
    assert accepted(tokenizer, tools, text)
    assert tools.read(text) == [("tide", {"path": r"C:\users"})]
