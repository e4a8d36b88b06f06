"""Against a hub of our own on loopback, whose line breaks or which fails to answer."""

import hashlib
import http.server
import json
import shutil
import threading

import pytest
from huggingface_hub import constants, hf_hub_download

from ctrl_ft import api
from ctrl_ft.tokenizers import loading
from ctrl_ft.weights import folder as model_folder
from ctrl_ft.weights.opening import open_model
from tests import chat
from tests.support import random_model, run_command

COMMIT = "c" * 40


@pytest.fixture
def hub(tuned, tmp_path):
    folder, state = (
        api.export(model=tuned, format="huggingface", output=tmp_path / "served"),
        {"whole": False, "from": []},
    )
    weights = folder / "model.safetensors"
    size = int.from_bytes(weights.read_bytes()[:8], "little")
    header = weights.read_bytes()[8 : 8 + size] + b" " * 25_000_000  # The client keeps what it gets in large chunks.
    weights.write_bytes(len(header).to_bytes(8, "little") + header + weights.read_bytes()[8 + size :])

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            path = folder / self.path.rpartition("/")[2]
            body, start = (
                path.read_bytes() if path.is_file() else b"",
                int(self.headers.get("Range", "=0-").split("=")[1][:-1]),
            )
            self.send_response(404 if not body else 206 if start else 200)
            self.send_header("X-Error-Code", "" if body else "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body) - start))
            self.end_headers()
            if self.command == "GET" and path == weights:
                state["from"].append(start)
            if self.command == "GET":
                self.wfile.write(
                    body[start : None if state["whole"] or path != weights else max(start, 22_000_000 * (not start))]
                )

        do_GET = do_HEAD = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}, state
        server.shutdown()


@pytest.mark.slow
def test_a_download_that_breaks_off_gives_one_line_and_resumes(hub, tmp_path):
    (env, state), command = hub, ["export", "--model=some/model", "--format=ctrl_ft", f"--output={tmp_path}/out"]
    env |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "0"}
    broken = run_command(*command, env=env)
    assert (broken.returncode, broken.stderr.count("\n")) == (1, 1), broken.stderr
    assert "broke off" in broken.stderr

    state |= {"whole": True, "from": []}
    assert run_command(*command, env=env).returncode == 0
    assert len(state["from"]) == 1
    assert state["from"][0] > 10_000_000
    assert json.loads((tmp_path / "out/model.json").read_text())["codes"]["prefixes"]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """It serves a model whose template has a file of its own. A file in `statuses` gets that bare status."""
    source = random_model("llama", loading.load(chat.write_chatml(tmp_path)), layers=1, tied=False)
    model_folder.write(source, tmp_path / "model")
    served, statuses = api.export(model=tmp_path / "model", format="huggingface", output=tmp_path / "served"), {}
    (served / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    (served / "chat_template.jinja").write_text(chat.CHAT_ML)

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            path = served / self.path.rpartition("/")[2]
            status = statuses.get(path.name, 200 if path.is_file() else 404)
            body = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            if status == 200:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_GET = do_HEAD = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its tries.
        yield statuses, tmp_path / "cache/models--some--model/snapshots" / COMMIT, source
        server.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json", "tokenizer_config.json"])
def test_a_file_that_the_hub_does_not_answer_for_is_an_error_until_it_does(mirror, file):
    statuses, *_ = mirror
    statuses[file] = 503
    for part in ("weights", "tokenizer"):
        with pytest.raises(api.InputError, match=f"lacks {file}"):
            getattr(open_model("some/model"), part)
    statuses.clear()
    assert open_model("some/model").tokenizer.settings["chat_template"] == chat.CHAT_ML


def test_offline_a_file_that_the_cache_lacks_is_an_error(mirror, monkeypatch):
    _, snapshot, source = mirror
    assert open_model("some/model").fingerprint == source.fingerprint
    (snapshot / "chat_template.jinja").unlink()
    go_offline(monkeypatch)
    with pytest.raises(api.InputError, match=r"lacks chat_template\.jinja"):
        api.load("some/model").encode("a")


@pytest.mark.parametrize("fetched", ["by us", "as a whole repository", "by an earlier release"])
def test_not_found_means_none_and_offline_too(mirror, monkeypatch, fetched):
    statuses, snapshot, source = mirror
    statuses["chat_template.jinja"] = 404
    assert open_model("some/model").fingerprint == source.fingerprint
    if fetched != "by us":
        shutil.rmtree(snapshot.parents[1] / ".no_exist")
    if fetched == "as a whole repository":
        (snapshot / ".gitattributes").touch()
    if fetched == "by an earlier release":
        (snapshot / "generation_config.json").unlink()
    go_offline(monkeypatch)
    model = open_model("some/model")
    assert model.fingerprint == source.fingerprint
    assert "chat_template" not in model.tokenizer.settings


def test_weights_that_came_alone_do_not_excuse_the_hub(mirror):
    statuses, *_ = mirror
    hf_hub_download("some/model", "model.safetensors")
    statuses["chat_template.jinja"] = 503
    with pytest.raises(api.InputError, match=r"lacks chat_template\.jinja"):
        api.load("some/model").encode("a")
