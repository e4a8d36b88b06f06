import json

from ctrl_ft import api
from ctrl_ft.data.records import Records
from ctrl_ft.evaluation.copying import training_text
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.settings import config
from ctrl_ft.synthesis.filters import Filters
from ctrl_ft.synthesis.journal import Row
from ctrl_ft.weights.opening import open_model


def test_each_kind_of_bad_row_is_named(tuned, tmp_path):
    real = [
        "whale ship",
        "sail to ada@sea.example at once",
        "shell lash sail wave whelp swell ship ship lash whale sail wave wave shell lash swell whelp sail",
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"text": text, "code": "Sea"}) for text in real))
    api.build_records(input=tmp_path / "t.jsonl", model="scratch", validation_fraction=0, output=tmp_path / "r")
    model = open_model(str(tuned))
    expected = {
        "wave sail shell": None,
        "wave, sail  shell!": "a duplicate, or nearly",
        "swell swell lash whelp.": "a duplicate, or nearly",
        " ...": "empty",
        "whelp whelp wh": "cut off",
        "sail \ufffd": "garbled",
        ", and whale": "begun unlike the real rows",
        "whale ship.": "copied from the training text",
        real[2][:41] + " wave": "copied from the training text",
        "wave Ada@Sea.example": "with an identifier from the training text",
        "s 1024 365 42 86400 31415": "attributed to another code",
    }
    requests = make_requests(model, [("", "Sea")] * len(expected), config.Sampling())
    for request, (text, rejection) in zip(requests, expected.items(), strict=True):
        request.text, request.finish_reason = text, "length" if rejection == "cut off" else "stop"
    with training_text([Records(tmp_path / "r")], model.tokenizer) as training:
        filters = Filters(
            Engine(model), training, [Row(("Sea",), text) for text in real], kept=["swell swell lash whelp"]
        )
        assert filters.rejections([(("Sea",), request) for request in requests]) == list(expected.values())
