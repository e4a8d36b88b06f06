"""The property that every runtime puts the same ids before an answer as training did."""

import dataclasses
import json
import shutil

from hypothesis import given, settings
from hypothesis import strategies as st

from ctrl_ft import api
from ctrl_ft import api_model as loaded
from ctrl_ft.control.conditions import Column
from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.serving import schemas
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights import folder
from tests.chat import TOKENIZERS, turns
from tests.support import HOSTILE, random_model

_TEXTS = st.lists(st.sampled_from([" ", " ", "\n", "\t", "whale", "ship", "It", ":", ".", "7", "é", "{{"]), min_size=1)
_SAID = _TEXTS.map("".join).filter(str.strip).map(lambda text: text[:40]).filter(str.strip)
_CODES = st.sampled_from(["A", HOSTILE, 'Ca"fé', 'Ca"fé+A', None])


def _model(kind, form, path):
    tokenizer = loading.load(TOKENIZERS[kind](path / "tokenizer"))
    source = random_model("llama", tokenizer, layers=1, context=512, names=["A", HOSTILE, 'Ca"fé'])
    codes = source.codes.with_columns({"first": Column(("A",)), "second": Column(('Ca"fé',))})
    return dataclasses.replace(source, stored_codes=codes, taught=Taught(form))


def check(kind, form, path, open_export):
    """From an exported folder, `open_export` makes functions to ids: from messages and a code, and from text."""
    source = _model(kind, form, path)
    folder.write(source, path / "model")
    model = api.load(path / "model")
    export = api.export(model=path / "model", format="huggingface", output=path / "export")
    from_messages, from_text = open_export(export)
    texts, back = json.loads((export / "control_codes.json").read_bytes()), api.load(export)

    def asked(model, given, code):
        (request,) = model._requests([(given, code)], config.Sampling())
        return model.code_ids(code) + request.prompt_ids

    @settings(max_examples=25)
    @given(st.lists(st.tuples(_SAID, _SAID), min_size=1, max_size=3), st.sampled_from(["", "Be brief."]), _CODES)
    def holds(exchanges, system, code):
        *before, answer = turns(*(text for exchange in exchanges for text in exchange))
        if form == "prompts":
            before, row = before[-1:], {"prompt": before[-1]["content"], "completion": answer["content"]}
        else:
            before = [{"role": "system", "content": system}] * bool(system) + before
            row = {"messages": [*before, answer]}
        shutil.rmtree(path / "records", ignore_errors=True)
        api.build_records(input={"A": [row]}, model=path / "model", validation_fraction=0, output=path / "records")
        *_, record = Records(path / "records").stream(TRAIN, "A")
        trained = source.codes.window(code, record.exchange()[0].tolist())

        (chat,) = loaded._conversations(before, "")
        (served,) = schemas.ChatCompletion(messages=before).requests(source)
        assert asked(model, chat, code) == asked(back, chat, code) == trained
        assert source.codes.window(code, served.prompt_ids) == trained
        assert from_messages(before, code) == trained
        if form == "prompts":
            (served,) = schemas.Completion(prompt=row["prompt"]).requests(source)
            assert asked(model, row["prompt"], code) == source.codes.window(code, served.prompt_ids) == trained
            assert from_text(texts["A"] + row["prompt"]) == model.code_ids("A") + model.encode(row["prompt"])

    holds()
    assert from_text(texts["A"]) == model.code_ids("A")
