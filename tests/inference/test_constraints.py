"""A model with random weights knows nothing of these forms, so whatever holds is the constraint's doing."""

import dataclasses
import json
import re

import pytest

from ctrl_ft import api, generate
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import loading
from tests.support import random_model, write_tokenizer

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
    with pytest.raises(api.InputError, match="Raise --max_tokens"):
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
        ({"regex": "(a"}, "--regex cannot be enforced"),
        ({"json_schema": {"type": "nothing"}}, "--json_schema cannot be enforced"),
        ({"json_schema": "{nonsense"}, "takes a JSON object"),
        ({"json_schema": "no-such-file.json"}, "Cannot read"),
        ({"regex": "a", "stop": "b"}, "Drop --must_include and --stop"),
        ({"must_include": "Whale", "ban": "hal"}, "--ban rules out"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused(settings, message):
    with pytest.raises(api.InputError, match=message):
        model_of().generate("", "A", **settings)
