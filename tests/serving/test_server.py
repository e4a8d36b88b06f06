import concurrent.futures
import json

import httpx
import openai
import pytest

from ctrl_ft import api
from ctrl_ft.messages.flags import flag
from ctrl_ft.serving import origins, schemas, server, worker
from ctrl_ft.settings import config
from tests.serving.servers import serving, serving_here
from tests.support import HOSTILE, random_model, wait_until

KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def url(tuned):
    with serving(tuned, api_key="secret") as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)


def test_the_openai_client_gets_what_the_library_writes(client, tuned):
    model, *coded = client.models.list()
    assert [entry.id for entry in coded] == [f"tuned:{code}" for code in model.control_codes]
    assert str(tuned.parent) not in model.to_json()
    assert set(model.control_codes) == {"Sea", "Sums", HOSTILE}
    asked = {"model": model.id, "prompt": ["wha", "4"], "n": 2, "max_tokens": 30, "seed": 5, "temperature": 0.9}
    asked |= {"extra_body": {"control_code": "Sea:0.7,Sums:0.3", "guidance": 2, "top_k": 40}}
    library = api.load(tuned, precision="float32")
    expected = library.generate(
        ["wha", "4"], "Sea:0.7,Sums:0.3", samples=2, max_tokens=30, seed=5, temperature=0.9, guidance=2
    )

    whole = client.completions.create(**asked)
    assert [(c.text, c.finish_reason) for c in whole.choices] == [(s.text, s.finish_reason) for s in expected]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, sum(len(s.token_ids) for s in expected))
    *chunks, last = client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    streamed = ["".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == i) for i in range(4)]
    assert streamed == [sample.text for sample in expected]
    assert len(chunks) > 4
    assert last.usage == whole.usage


def test_a_seeded_answer_does_not_depend_on_what_it_is_batched_with(client):
    def ask(n):
        extra = {"control_code": ["Sea", "Sums", None][n % 3], "guidance": 1 + n % 2, "top_k": n % 4}
        return (
            client.completions.create(
                model="tuned", prompt="ship " * n, max_tokens=20 + 9 * n, seed=n, extra_body=extra
            )
            .choices[0]
            .text
        )

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == list(map(ask, range(12)))


HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("path", "body", "status", "param", "message"),
    [
        ("completions", {"control_code": "See"}, 400, "control_code", "Did you mean Sea"),
        ("completions", {"model": "tuned:See"}, 404, "model", "Did you mean Sea"),
        ("completions", {"model": "Sea"}, 404, "model", "tuned:Sea"),
        ("chat/completions", HELLO | {"model": "other:Sea"}, 404, "model", "Ask for tuned"),
        ("completions", {"prompt": "a" * 99}, 400, "prompt", "99 tokens"),
        ("completions", {"min_tokens": 9, "max_tokens": 8}, 400, "min_tokens", "min_tokens"),
        ("chat/completions", HELLO | {"continue_final_message": True}, 400, "continue_final_message", "assistant"),
        ("completions", {"max_tokens": schemas.MAX_TOKENS + 1}, 400, "max_tokens", "max_tokens"),
        ("completions", {"prompt": ["a"] * 33, "n": 2}, 400, "n", "64 samples"),
        ("completions", {"temperature": -1}, 400, "temperature", "temperature"),
        ("completions", {"logprobs": 21}, 400, "logprobs", "logprobs"),
        ("completions", {"promt": "a"}, 400, "promt", "promt"),
        ("completions", {"prompt": [1, 257]}, 400, "prompt", "257 is no token"),
        ("completions", {"logit_bias": {"-1": 1}}, 400, "logit_bias", "-1 is no token"),
        ("completions", {"prompt": "a" * 99, "echo": True, "logprobs": 0}, 400, "prompt", "99 tokens"),
        ("completions", "{", 400, None, "JSON"),
        ("completions", {"prompt": "a" * schemas.MAX_BODY_BYTES}, 413, None, "bytes"),
        ("chat/completions", {"messages": [{"content": "Hi"}]}, 400, "messages", "without a role"),
        ("chat/completions", {"messages": HELLO["messages"] * 9}, 400, "messages", "Shorten"),
        ("chat/completions", HELLO | {"tools": [{}]}, 400, "tools", "tools"),
        ("attribute", {"text": " "}, 400, "text", "empty"),
        ("attribute", {"text": "a" * 40_000}, 400, "text", "tokens"),
        ("nothing", {}, 404, None, "Not Found: POST /v1/nothing. This server has"),
    ],
    ids=range(23),
)
def test_a_bad_request_gets_openais_error_shape(url, path, body, status, param, message):
    response = httpx.post(f"{url}/v1/{path}", content=body if isinstance(body, str) else json.dumps(body), headers=KEY)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    assert message in response.json()["error"]["message"]


def test_the_key_guards_the_api_and_its_absence_is_warned_of(url):
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").models.list()
    assert httpx.get(f"{url}/health").json()["status"] == "ok"
    assert "--api_key" in server.exposure_warning("0.0.0.0", None)
    assert server.exposure_warning("0.0.0.0", "key") is server.exposure_warning("::1", None) is None


def test_without_a_key_only_its_own_page_and_the_allowed_origins_are_answered():
    with serving_here(random_model(), allowed=[origins.checked("https://App.example/")]) as url:
        own, client = url.removeprefix("http://"), httpx.Client(base_url=url)
        expected = {
            (own, None): 200,
            (own, url): 200,
            ("localhost:1", "http://localhost:1"): 200,
            ("[::1]:1", None): 200,
            (own, "https://app.example"): 200,
            ("app.example", "https://app.example"): 200,
            (own, "https://other.example"): 403,
            (own, "http://localhost:3000"): 403,
            (own, "null"): 403,
            ("other.example", "http://other.example"): 403,
            ("localhost.other.example", None): 403,
        }
        for (host, origin), status in expected.items():
            response = client.get("/v1/models", headers={"Host": host} | ({"Origin": origin} if origin else {}))
            assert response.status_code == status, (host, origin)
            assert ("access-control-allow-origin" in response.headers) == (origin == "https://app.example")
        asking = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
        assert client.options("/v1/completions", headers=asking).status_code == 200
    with pytest.raises(api.InputError, match="a scheme and a host"):
        origins.checked("app.example")


def test_a_model_goes_by_its_short_name_and_its_name_on_the_hub(tuned, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tuned.parent))
    assert server.names_of(config.Serve(model="~/tuned")) == ["tuned"]
    assert server.names_of(config.Serve(model=tuned / "model.ckpt-9")) == ["model.ckpt-9"]
    assert server.flags_of(config.Serve(model="~/tuned", quantize="int8")) == {"model": str(tuned), "quantize": "int8"}
    assert server.names_of(config.Serve(model=tuned, served_model_name="gpt")) == ["gpt"]
    (tmp_path / "latest").symlink_to(tuned)
    assert server.names_of(config.Serve(model=tmp_path / "latest")) == ["latest"]
    assert server.names_of(config.Serve(model="owner/name")) == ["name", "owner/name"]


def test_a_full_queue_is_refused_and_hanging_up_frees_it(ctrl_tokenizer):
    endless = random_model("ctrl", ctrl_tokenizer, layers=6)  # CTRL has no end of text.
    body = {"n": 64, "max_tokens": 4096, "control_code": "A"}
    with serving_here(endless) as url, httpx.Client(base_url=url, timeout=60) as client:

        def queue():
            return client.get("/health").json()["queue"]

        def stream(_):
            return client.send(
                client.build_request("POST", "/v1/completions", json=body | {"stream": True}), stream=True
            )

        with concurrent.futures.ThreadPoolExecutor(12) as pool:
            streams = list(pool.map(stream, range(12)))
        assert sorted(response.status_code for response in streams) == [200] * 4 + [429] * 8
        assert queue() == worker.MAX_QUEUE
        assert client.post("/v1/completions", json={}).status_code == 429
        for response in streams:
            response.close()
        wait_until(lambda: queue() == 0, seconds=10)
        with pytest.raises(httpx.ReadTimeout):
            client.post("/v1/completions", json=body, timeout=1)
        wait_until(lambda: queue() == 0, seconds=10)
        assert client.post("/v1/completions", json={}).json()["usage"]["completion_tokens"] == 16


def test_ten_thousand_phrases_can_be_banned():
    assert len(schemas.Completion(ban=["word"] * 10_000).ban) == 10_000
    with pytest.raises(ValueError, match="at most 10000"):
        schemas.Completion(ban=["word"] * 10_001)


def test_a_server_that_python_starts_still_names_options_as_flags(tuned, monkeypatch):
    """A refusal finds its field by the flag that its message begins with."""
    spelled = []
    monkeypatch.setattr(server.uvicorn.Server, "run", lambda self, sockets: spelled.append(flag("regex")))
    api.serve(model=tuned, port=0, precision="float32")
    assert spelled == ["--regex"]
