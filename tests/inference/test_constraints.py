"""A model with random weights knows nothing of these forms, so whatever holds is the constraint's doing."""

import dataclasses
import json
import re
import subprocess
import sys
import unicodedata

import jsonschema
import llguidance
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrl_ft import api, generate
from ctrl_ft.inference.constraints import grammar, schemas
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import loading
from tests.support import ENVIRONMENT, random_model, write_tokenizer

FIELDS = {"name": {"type": "string", "maxLength": 4}, "size": {"enum": [1, 20]}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def model_of(tokenizer=None, **traits):
    source = random_model(tokenizer=tokenizer, layers=1, context=128, **traits)
    floored = dataclasses.replace(source.codes, default_plausibility=0.9)  # Only the likeliest token is left.
    return api.Model(dataclasses.replace(source, stored_codes=floored), config.Hardware())


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def model(request, tmp_path_factory):
    is_bytes = request.param == "bytes"
    return model_of(
        None if is_bytes else loading.load(write_tokenizer(tmp_path_factory.mktemp("words"), request.param))
    )


@pytest.mark.parametrize("prompt", ["", "It is", "It is "])
def test_every_sample_fits_its_schema_or_its_regex_despite_the_floor(model, prompt):
    for sample in model.generate(prompt, "A", samples=4, json_schema=SCHEMA, max_tokens=80, seed=0):
        found = json.loads(sample.text)
        assert (list(found), found["size"] in (1, 20), len(found["name"]) <= 4) == (["name", "size"], True, True)
        assert (sample.finish_reason, sample.is_valid) == ("stop", True)
    for sample in model.generate(prompt, "A", samples=4, regex=r" ?é/(whale|ship)\d{1,3}", seed=0):
        assert re.fullmatch(r" ?é/(whale|ship)\d{1,3}", sample.text)


def test_required_words_are_whole_even_with_just_enough_tokens_and_a_stop_cannot_cut_them(model):
    for max_tokens, stop in ((12, ()), (40, "l")):
        for sample in model.generate(
            "", "A", samples=8, must_include=["whale", "a b"], max_tokens=max_tokens, stop=stop
        ):
            assert all(re.search(rf"(?<![A-Za-z0-9]){word}(?![A-Za-z0-9])", sample.text) for word in ("whale", "a b"))
            assert sample.is_valid
    with pytest.raises(api.InputError, match="max_tokens to that or more"):
        model.generate("", "A", must_include="harpoon", max_tokens=2)


def test_banned_text_is_never_written_in_any_case_or_spelling(model):
    settings = {"regex": "(wha|le|WHA|LE| ){12}", "samples": 16, "seed": 0, "plausibility": 0, "temperature": 9}
    assert any("whale" in sample.text.lower() for sample in model.generate("", "A", **settings))
    samples = model.generate("", "A", ban="Whale", **settings)
    assert not any("whale" in sample.text.lower() for sample in samples)
    (sample,) = model.generate("", "A", regex="a.c", ban="c")
    assert (sample.finish_reason, sample.is_valid) == ("content_filter", False)


def test_ctrls_tokenizer_takes_words_and_refuses_forms(ctrl_tokenizer):
    model = model_of(ctrl_tokenizer, family="ctrl")
    for sample in model.generate("", "A", samples=4, must_include="ship", ban="wave", max_tokens=30, seed=0):
        assert "ship" in sample.text.split()
        assert "wave" not in sample.text
    with pytest.raises(api.InputError, match="white space"):
        model.generate("", "A", regex="a")


def test_a_sample_that_runs_out_of_tokens_says_so_and_fails_the_command(tuned, tmp_path, capsys):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    flags = [f"--model={tuned}", "--prompt=", f"--json_schema={tmp_path / 'schema.json'}", "--max_tokens=5", "--json"]
    assert generate.main(flags) == 1
    output, errors = capsys.readouterr()
    assert [json.loads(output)[key] for key in ("text", "finish_reason", "is_valid")] == ['{"nam', "length", False]
    assert "Raise --max_tokens" in errors


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"json_schema": {"type": "nothing"}}, "json_schema cannot be enforced"),
        ({"json_schema": "{nonsense"}, "takes a JSON object"),
        ({"json_schema": "no-such-file.json"}, "Cannot read"),
        ({"regex": "a", "stop": "b"}, "says all that a sample holds"),
        ({"must_include": "Whale", "ban": "hal"}, "ban rules out"),
        ({"ban": list(map(str, range(10_001)))}, "up to 10,000 phrases"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused(settings, message):
    with pytest.raises(api.InputError, match=message):
        model_of().generate("", "A", **settings)


def test_thousands_of_bans_leave_whole_samples(model):
    banned = [
        f"{first}{second}{third}"
        for first in "whalesip"
        for second in "abcdefghijklmnopqrst"
        for third in "wh aeiou.lnprst1"
    ]
    samples = model.generate("", "A", samples=4, ban=banned, min_tokens=40, max_tokens=40, plausibility=0, seed=0)
    assert len(banned) > 2500
    assert all(sample.is_valid and len(sample.token_ids) == 40 for sample in samples)
    assert not any(phrase in sample.text.lower() for sample in samples for phrase in banned)


def test_a_token_that_is_taken_back_leaves_the_text_that_a_mask_would_have_given():
    model = model_of()
    greedy = {"temperature": 0, "guidance": 1, "min_tokens": 12, "max_tokens": 12, "regex": None}
    (free,) = model.generate("", "A", **greedy | {"regex": "[a-z]+"})
    pair = next(free.text[at : at + 2] for at in range(3, 10) if free.text[at] != free.text[at + 1])
    without = f"([a-z--{pair[0]}]|{pair[0]}+[a-z--{pair}])*{pair[0]}*"
    (masked,) = model.generate("", "A", **greedy | {"regex": without})
    (banned,) = model.generate("", "A", **greedy | {"regex": "[a-z]+"}, ban=pair)
    assert free.text != banned.text == masked.text


@pytest.mark.parametrize(
    ("ban", "spellings"),
    [
        ("don't", "don’t|DON'T|dont"),
        ("cafe\u0301", "café|CAFE\u0301|tea"),
        ("istanbul", "İstanbul|ｉstanbul|istambul"),
    ],
)
def test_a_ban_holds_for_every_spelling_of_its_text(model, ban, spellings):
    samples = model.generate("", "A", samples=12, regex=spellings, ban=ban, plausibility=0, temperature=9, seed=0)
    assert {sample.text for sample in samples if sample.is_valid} == {spellings.split("|")[-1]}


def test_a_required_word_stands_alone_in_any_script_and_gets_no_space_in_one_that_has_none():
    model = model_of()
    for sample in model.generate("", "A", samples=16, must_include="кот", max_tokens=40, plausibility=0, seed=0):
        assert sample.is_valid
        assert "кот" in re.findall(r"[^\W_]+", sample.text)  # An underscore is no letter, as in _кот_.
    (sample,) = model.generate("我们去", "A", must_include="公园", max_tokens=6)
    assert sample.text == "公园"


def test_digits_are_ascii_in_a_regex(model):
    samples = model.generate("", "A", samples=8, regex=r"\d{4}", ban=list("012345678"), plausibility=0, seed=0)
    assert {sample.text for sample in samples} == {"9999"}


def test_an_object_gets_only_its_listed_keys_unless_the_schema_asks_for_others(model):
    person = {"type": "object", "properties": {"age": {"enum": [7]}}, "required": ["age"]}
    nested = {"$defs": {"Person": person}, "type": "array", "items": {"$ref": "#/$defs/Person"}, "minItems": 1}
    samples = model.generate("", "A", samples=8, json_schema=nested | {"maxItems": 1}, plausibility=0, seed=0)
    assert [json.loads(sample.text) for sample in samples] == [[{"age": 7}]] * 8
    merged = {"$defs": {"Person": person}, "allOf": [{"$ref": "#/$defs/Person"}, {"properties": {"name": {}}}]}
    for schema in (merged, person | {"additionalProperties": True}, person | {"required": ["age", "name"]}):
        assert jsonschema.Draft202012Validator(schemas.closed(schema)).is_valid({"age": 7, "name": "x"})


def test_a_schema_of_hundreds_of_keys_is_followed(model):
    wide = {"type": "object", "properties": {f"f{n}": {"type": "boolean"} for n in range(700)}, "required": ["f699"]}
    (sample,) = model.generate("", "A", json_schema=wide, max_tokens=12)
    assert sample.text.startswith('{"f')
    assert len(sample.token_ids) == 12


def test_a_matcher_that_hits_a_limit_gives_an_invalid_sample_with_the_cause(model, monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", llguidance.LLParserLimits(max_items_in_row=50))
    wide = {"type": "object", "properties": {f"f{n}": {"type": "boolean"} for n in range(100)}}
    (sample,) = model.generate(
        "", "A", json_schema={"prefixItems": [{"const": 1}, wide], "type": "array", "minItems": 2}
    )
    assert (sample.is_valid, sample.finish_reason) == (False, "content_filter")
    assert "too complex" in sample.fault


def test_a_text_that_the_matcher_wrongly_let_through_is_not_valid(model):
    lenient = {"x-guidance": {"lenient": True}, "type": "integer", "minimum": 1, "maximum": 1, "not": {"const": 1}}
    (sample,) = model.generate("", "A", json_schema=lenient)
    assert (sample.text, sample.is_valid, sample.finish_reason) == ("1", False, "content_filter")


PHRASES = st.sampled_from(["a", "le", "whale", "кот", "т", "公园", "园", "दिल", "ข้าว", "é", "it's", "٣", "e ", "Σ"])
PATTERNS = st.lists(
    st.sampled_from([r"\d{1,2}", "[а-я]{1,2}", "(公|园)", r"\w", "whale|le", " ?", "[^\n]", "é?"]),
    min_size=1,
    max_size=3,
).map(lambda parts: "".join(f"(?:{part})" for part in parts))
SCHEMAS = st.recursive(
    st.sampled_from(
        [{"type": "boolean"}, {"type": "integer", "minimum": -9, "maximum": 99}, {"type": "string", "maxLength": 2}]
    )
    | st.lists(PHRASES, min_size=1, max_size=3, unique=True).map(lambda values: {"enum": values})
    | PATTERNS.map(lambda pattern: {"type": "string", "pattern": f"^{pattern}$"}),
    lambda inner: (
        inner.map(lambda item: {"type": "array", "items": item, "maxItems": 2})
        | st.dictionaries(PHRASES, inner, max_size=2).map(
            lambda keys: {"type": "object", "properties": keys, "required": list(keys)}
        )
    ),
    max_leaves=3,
)


def stands_alone(phrase, text):
    def is_a_letter(character):
        return unicodedata.category(character)[0] in "LN" and unicodedata.east_asian_width(character) != "W"

    if phrase in ("公园", "园", "ข้าว"):
        return phrase in text
    sides = (
        (f" {text}"[found.start()], f"{text} "[found.start() + len(phrase)])
        for found in re.finditer(f"(?={phrase})", text)
    )
    return any(not is_a_letter(before) and (phrase[-1] == " " or not is_a_letter(after)) for before, after in sides)


def test_every_sample_that_is_called_valid_passes_an_independent_check(model):
    verdicts = []

    @settings(max_examples=40)
    @given(
        form=st.fixed_dictionaries({"json_schema": SCHEMAS})
        | st.fixed_dictionaries({"regex": PATTERNS})
        | st.fixed_dictionaries({"must_include": st.lists(PHRASES, max_size=2)}),
        ban=st.lists(PHRASES, max_size=3),
        prompt=st.sampled_from(["", "It is ", "我们"]),
    )
    def check(form, ban, prompt):
        ban = [phrase for phrase in ban if not any(phrase in word for word in form.get("must_include", ()))]
        for sample in model.generate(prompt, "A", samples=3, max_tokens=36, plausibility=0, seed=0, ban=ban, **form):
            verdicts.append(sample.is_valid)
            if not sample.is_valid:
                assert sample.fault and sample.finish_reason != "stop"
                continue
            assert not any(phrase.casefold() in unicodedata.normalize("NFC", sample.text).casefold() for phrase in ban)
            assert all(stands_alone(phrase, sample.text) for phrase in form.get("must_include", ()))
            if "regex" in form:  # Python's \w has no marks.
                assert re.fullmatch(form["regex"].replace(r"\d", "[0-9]").replace(r"\w", r"[^\s!-/]"), sample.text)
            if "json_schema" in form:
                jsonschema.validate(json.loads(sample.text), form["json_schema"])

    check()
    assert sum(verdicts) > 0.7 * len(verdicts)


def test_nothing_but_a_schema_or_a_regex_needs_llguidance(monkeypatch):
    script = "import sys; sys.modules['llguidance'] = sys.modules['jsonschema_rs'] = None; import ctrl_ft.api"
    subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, check=True)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert model_of().generate("", "A", ban="a", must_include="b", max_tokens=4)[0].is_valid
    with pytest.raises(api.InputError, match=r"pip install '\.\[constraints\]'"):
        model_of().generate("", "A", regex="a")
