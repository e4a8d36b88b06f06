"""Against a hub of our own on loopback, whose line breaks."""

import hashlib
import http.server
import json
import threading

import pytest

from ctrl_ft import api
from tests.support import run_command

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
