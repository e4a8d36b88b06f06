import concurrent.futures
import contextlib
import json
import signal

import httpx
import openai
import pytest

from ctrl_ft import api
from ctrl_ft.serving import schemas, server
from ctrl_ft.weights import folder
from tests.support import HOSTILE, random_model, start, wait_until

KEY = {"Authorization": "Bearer secret"}


@contextlib.contextmanager
def serving(model, **options):
    with start("serve", {"model": model, "port": 0, "precision": "float32", **options}) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving on http://127.0.0.1:"), line + process.stderr.read()
            yield line.split()[-1]
        finally:
            process.send_signal(signal.SIGINT)
        assert not process.stderr.read()


@pytest.fixture(scope="module")
def url(tuned):
    with serving(tuned, api_key="secret") as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)


def test_the_openai_client_gets_what_the_library_writes(client, tuned):
    (model,) = client.models.list()
    assert set(model.control_codes) == {"Sea", "Sums", HOSTILE}
    asked = {"model": model.id, "prompt": ["wha", "4"], "n": 2, "max_tokens": 30, "seed": 5, "temperature": 0.9}
    asked |= {"extra_body": {"control_code": "Sea:0.7,Sums:0.3", "guidance": 2}}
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
            client.completions.create(model="m", prompt="ship " * n, max_tokens=20 + 9 * n, seed=n, extra_body=extra)
            .choices[0]
            .text
        )

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == list(map(ask, range(12)))


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("completions", {"control_code": "See"}, 400, "Did you mean Sea"),
        ("completions", {"max_tokens": schemas.MAX_TOKENS + 1}, 400, "max_tokens"),
        ("completions", {"prompt": ["a"] * 33, "n": 2}, 400, "64 samples"),
        ("completions", {"temperature": -1}, 400, "temperature"),
        ("completions", {"logprobs": 2}, 400, "logprobs"),
        ("completions", {"promt": "a"}, 400, "promt"),
        ("completions", "{", 400, "JSON"),
        ("completions", {"prompt": "a" * schemas.MAX_BODY_BYTES}, 413, "bytes"),
        ("attribute", {"text": " "}, 400, "empty"),
        ("attribute", {"text": "a" * 40_000}, 400, "tokens"),
        ("nothing", {}, 404, "Not Found"),
    ],
    ids=range(11),
)
def test_a_bad_request_gets_openais_error_shape(url, path, body, status, message):
    response = httpx.post(f"{url}/v1/{path}", content=body if isinstance(body, str) else json.dumps(body), headers=KEY)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_the_key_guards_the_api_and_its_absence_is_warned_of(url):
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").models.list()
    assert httpx.get(f"{url}/health").json()["status"] == "ok"
    assert "--api_key" in server.exposure_warning("0.0.0.0", None)
    assert server.exposure_warning("0.0.0.0", "key") is server.exposure_warning("::1", None) is None


def test_a_full_queue_is_refused_and_hanging_up_frees_it(ctrl_tokenizer, tmp_path):
    folder.write(random_model("ctrl", ctrl_tokenizer, layers=6), tmp_path / "endless")  # CTRL has no end of text.
    body = {"n": 64, "max_tokens": 4096, "control_code": "A"}
    with serving(tmp_path / "endless") as url, httpx.Client(base_url=url, timeout=60) as client:

        def queue():
            return client.get("/health").json()["queue"]

        with contextlib.ExitStack() as streams:
            for _ in range(4):
                streams.enter_context(client.stream("POST", "/v1/completions", json=body | {"stream": True}))
            wait_until(lambda: queue() == schemas.MAX_QUEUE)
            assert client.post("/v1/completions", json={}).status_code == 429
        wait_until(lambda: queue() == 0, seconds=10)
        with pytest.raises(httpx.ReadTimeout):
            client.post("/v1/completions", json=body, timeout=1)
        wait_until(lambda: queue() == 0, seconds=10)
        assert client.post("/v1/completions", json={}).json()["usage"]["completion_tokens"] == 16


def test_the_playground_writes_blends_and_attributes_and_markup_stays_text(url, browser):
    page, requested = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    page.fill("#key", "secret")
    page.press("#key", "Enter")
    page.wait_for_selector("#first option", state="attached")
    page.fill("#prompt", HOSTILE)
    page.fill("#blend", "0.25")
    page.wait_for_selector("#samples[aria-busy=false] article")
    assert page.locator("article h3").all_inner_texts() == [HOSTILE, "Sea", "Sums", f"75% {HOSTILE} + 25% Sea"]
    assert all(text.startswith(HOSTILE) and text != HOSTILE for text in page.locator("article p").all_inner_texts())

    page.fill("#text", "1024 365 42 86400")
    page.click("#attribute button")
    assert page.locator("#ranking span").first.inner_text() == "Sums"
    assert page.evaluate("[window.hacked, document.scripts.length, document.body.scrollWidth <= 375]") == [
        None,
        1,
        True,
    ]
    assert all(address.startswith(url) for address in requested)
