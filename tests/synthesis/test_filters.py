import json
import random

from ctrl_ft import api
from ctrl_ft.control.conditions import Labelled
from ctrl_ft.data.records.decoding import training_text
from ctrl_ft.data.records.store import Records
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.labelling.opening import stored
from ctrl_ft.settings import config
from ctrl_ft.synthesis.filters import Filters
from ctrl_ft.weights.opening import open_model
from tests.support import WORDS


def test_each_kind_of_bad_row_is_named(tuned, tmp_path):
    """The rows are sums, which the model is sure of. Its belief in a few words of the sea is too near the limit."""
    real = [
        "1024 7",
        "sums to ada@sums.example at once",
        "31415 7 99 2718 42 365 1024 1024 7 86400 99 2718 2718 31415 7 365 42 99 86400 365 7 1024 42 31415",
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"text": text, "code": "Sums"}) for text in real))
    api.build_records(
        input=tmp_path / "t.jsonl", model="scratch", validation_fraction=0, keep_identifiers=True, output=tmp_path / "r"
    )
    model = open_model(str(tuned))
    expected = {
        "365 42 86400": None,
        "365, 42  86400!": "a duplicate, or nearly",
        "2718 2718 99 31415.": "a duplicate, or nearly",
        " ...": "empty",
        "1024 1024 10": "cut off",
        "42 \ufffd": "garbled",
        "42 sumsSums": "garbled",
        ", and 365": "with an unusual first character",
        "1024 7.": "copied from the training text",
        real[2][:41] + " 365": "copied from the training text",
        "99 Ada@Sums.example": "with an identifier from the training text",
        "wave sail shell": "attributed to another code",
    }
    requests = make_requests(model, [("", "Sums")] * len(expected), config.Sampling())
    for request, (text, rejection) in zip(requests, expected.items(), strict=True):
        request.text, request.finish_reason = text, "length" if rejection == "cut off" else "stop"
    with training_text([Records(tmp_path / "r")], model.tokenizer) as training:
        filters = Filters(
            Engine(model),
            stored(model, config.Hardware()),
            training,
            [Labelled(("Sums",), text) for text in real],
            kept=["2718 2718 99 31415"],
        )
        assert filters.rejections([(("Sums",), request) for request in requests]) == list(expected.values())


def test_a_row_that_is_unlike_any_real_one_in_length_or_fluency_is_rejected(tuned):
    rng, model = random.Random(0), open_model(str(tuned))
    real = [Labelled(("Sea",), " ".join(rng.choices(WORDS["Sea"], k=rng.randint(3, 5)))) for _ in range(100)]
    expected = {
        "lash": "longer or shorter than any real row",
        "ship sail " * 5: "longer or shorter than any real row",
        "ship lwsa ahpl ewv": "less fluent than any real row",
    }

    def rejections(**settings):
        requests = make_requests(model, [("", "Sea")] * len(expected), config.Sampling(**settings))
        for request, text in zip(requests, expected, strict=True):
            request.text, request.finish_reason = text, "stop"
        return filters.rejections([(("Sea",), request) for request in requests])

    with training_text([], model.tokenizer) as training:
        filters = Filters(
            Engine(model), stored(model, config.Hardware()), training, real[:60], kept=[], held_out=real[60:]
        )
        assert rejections() == list(expected.values())
        assert not set(rejections(stop=["\n"])) & set(expected.values())
