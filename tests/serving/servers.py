"""The server as a command, and in this process, which starts sooner."""

import contextlib
import signal
import socket
import threading

import uvicorn

from ctrl_ft.serving.origins import Policy
from ctrl_ft.serving.routes import create_app
from ctrl_ft.serving.server import flags_of, names_of, worker_for
from ctrl_ft.settings import config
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
def serving_here(source, api_key=None, port=0, allowed=(), **options):
    settings = config.Serve(**{"model": source.name, "precision": "float32"} | options)
    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        contextlib.closing(worker_for(settings, source)) as worker,
    ):
        app = create_app(worker, names_of(settings), flags_of(settings), api_key, Policy(allowed, not api_key))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
