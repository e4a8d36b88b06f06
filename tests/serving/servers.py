"""The server as a command, and in this process, which starts sooner."""

import contextlib
import signal
import socket
import threading
from pathlib import Path

import uvicorn

from ctrl_ft.inference.engine import Engine
from ctrl_ft.serving.origins import Policy
from ctrl_ft.serving.routes import create_app
from ctrl_ft.serving.worker import Worker
from tests.support import start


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


@contextlib.contextmanager
def serving_here(source, api_key=None, port=0, allowed=()):
    names, policy = [Path(source.name).name], Policy(allowed, is_private=not api_key)
    with socket.create_server(("127.0.0.1", port)) as listener, contextlib.closing(Worker(Engine(source))) as worker:
        server = uvicorn.Server(uvicorn.Config(create_app(worker, names, api_key, policy), log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
