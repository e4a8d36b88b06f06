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
from ctrl_ft.synthesis.form import Form
from ctrl_ft.weights.opening import open_model
from tests.support import WORDS, random_model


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
            stored(model, config.Hardware()),
            training,
            [Labelled(("Sums",), text) for text in real],
            kept=["2718 2718 99 31415"],
        )
        assert filters.rejections([(("Sums",), request) for request in requests]) == list(expected.values())


def finished(model, asked, **settings):
    """A condition and a finished request for each pair of a code and a text."""
    requests = make_requests(model, [("", code) for code, _ in asked], config.Sampling(**settings))
    for request, (_, text) in zip(requests, asked, strict=True):
        request.text, request.finish_reason = text, "stop"
    return [((code,), request) for (code, _), request in zip(asked, requests, strict=True)]


def test_a_row_that_is_unlike_any_real_one_in_length_is_rejected(tuned):
    rng, model = random.Random(0), open_model(str(tuned))
    real = [Labelled(("Sea",), " ".join(rng.choices(WORDS["Sea"], k=rng.randint(3, 5)))) for _ in range(100)]
    asked = [("Sea", "lash"), ("Sea", "ship sail " * 5)]
    with training_text([], model.tokenizer) as training:
        filters = Filters(stored(model, config.Hardware()), training, real, kept=[])
        assert filters.rejections(finished(model, asked)) == ["longer or shorter than any real row"] * 2
        assert "longer or shorter than any real row" not in filters.rejections(finished(model, asked, stop=["\n"]))


def test_a_sample_is_given_up_once_it_is_longer_than_any_real_row(tuned):
    model, real = open_model(str(tuned)), [Labelled(("Sea",), "ship sail")] * 50
    requests = make_requests(model, [("", "Sea")] * 2, config.Sampling(max_tokens=200, seed=0))
    for request in requests:
        request.least_tokens = 200
    with training_text([], model.tokenizer) as training:
        filters = Filters(stored(model, config.Hardware()), training, real, kept=[])
        Engine(model).finish(requests, gives_up=filters.is_too_long)
        assert [len(request.token_ids) for request in requests] == [16, 16]
        rejections = filters.rejections([(("Sea",), request) for request in requests])
    assert rejections == ["longer or shorter than any real row"] * 2


def test_what_is_asked_for_or_usual_under_a_rare_code_is_no_fault():
    model = random_model(names=("usual", "amounts"))
    real = [Labelled(("usual",), f"My card number {at} is lost") for at in range(197)]
    real += [Labelled(("amounts",), "20 pounds are gone")] * 3 + [
        Labelled(("usual",), "It is on my iPhone and YouTube")
    ]

    def fault(code, text, **settings):
        return Form(real).fault(*finished(model, [(code, text)], **settings)[0])

    assert fault("usual", "I paid by PayPal") == "garbled"
    assert fault("usual", "I paid by PayPal", must_include=["PayPal"]) is None
    assert fault("usual", "I saw it on YouTube") is None
    assert fault("usual", "35 pounds are gone") == "with an unusual first character"
    assert fault("amounts", "35 pounds are gone") is None
    assert [fault("usual", text) for text in ('It is lost."', "Ann said:\nIt is lost")] == ["garbled"] * 2
