"""A CPU writes in int8 or bfloat16, and its log-probabilities are float32's all the same."""

import httpx
import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.inference import loading
from ctrl_ft.inference.engine import Engine
from ctrl_ft.runtime import machine
from ctrl_ft.settings import config
from tests.serving.servers import serving_here
from tests.support import log_softmax, random_model, reference_logits

SOURCE, TEXT = random_model(layers=1, context=64), "ship sail 42"


def exact(ids):
    """`[tokens, vocabulary]`: the log-probabilities at the place of each of `ids`."""
    return log_softmax(reference_logits(SOURCE, SOURCE.codes.window("A", ids[:-1])))[-len(ids) :]


def chosen(ids):
    return exact(ids)[range(len(ids)), ids]


@pytest.fixture
def loaded(monkeypatch):
    """For each engine that has been loaded, whether it is exact. The CPU has bfloat16."""
    found, load = [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda own, *a, **k: load(own, *a, **k) or found.append(own.is_exact))
    monkeypatch.setattr(machine, "cpu_precisions", lambda: ["bfloat16", "float32"])
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    return found


def test_the_server_loads_float32_once_and_only_for_log_probabilities(loaded, monkeypatch):
    monkeypatch.setattr(loading, "_WORTH_ROUNDING", 0)
    with serving_here(SOURCE, precision="auto") as url:

        def post(path, **body):
            return httpx.post(f"{url}/v1/{path}", json=body, timeout=60).raise_for_status().json()

        asked = {"control_code": "A", "max_tokens": 3, "logit_bias": {"97": 100}}
        assert post("completions", prompt=TEXT, echo=True, **asked)["choices"][0]["text"] == f"{TEXT}aaa"
        assert loaded == [False]

        (choice,) = post("completions", prompt=TEXT, echo=True, logprobs=0, **asked)["choices"]
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(
            chosen(list(f"{TEXT}aaa".encode()))[1:], abs=1e-4
        )
        (choice,) = post("chat/completions", messages=[{"role": "user", "content": "Hi"}], logprobs=True, **asked)[
            "choices"
        ]
        expected = chosen(list(b"User: Hi\nAssistant:aaa"))[-3:]
        assert [token["logprob"] for token in choice["logprobs"]["content"]] == pytest.approx(expected, abs=1e-4)
        perplexities = {code["control_code"]: code["perplexity"] for code in post("attribute", text=TEXT)["codes"]}
        assert np.log(perplexities["A"]) == pytest.approx(-chosen(list(TEXT.encode())).mean(), abs=1e-5)
        assert loaded == [False, True]


def test_topn_and_attribute_load_only_float32(loaded):
    model = api.Model(SOURCE, config.Hardware())
    (sample,) = model.generate(TEXT, "A", topn=40, max_tokens=1, min_tokens=1)
    likeliest = np.argsort(-exact([*TEXT.encode(), 0])[-1])[:40]
    assert sample.likeliest == [[SOURCE.tokenizer.decode([index]) for index in likeliest]]
    perplexities = {code.control_code: code.perplexity for code in model.attribute(TEXT)}
    assert np.log(perplexities["A"]) == pytest.approx(-chosen(list(TEXT.encode())).mean(), abs=1e-5)
    assert loaded == [True]


def test_a_flag_keeps_its_precision_and_a_lack_of_memory_is_explained(loaded):
    for flags in ({"precision": "bfloat16"}, {"quantize": "int8"}):
        assert loading.load_exact(SOURCE, config.Hardware(**flags), None) is None
    with serving_here(SOURCE, precision="auto", memory_limit="1GB") as url:
        refused = httpx.post(f"{url}/v1/completions", json={"logprobs": 1})
        assert (refused.status_code, loaded) == (400, [False])
        assert "quantize" in refused.json()["error"]["message"]
