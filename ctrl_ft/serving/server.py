"""Listen on an address, and serve the routes until the process is interrupted."""

import contextlib
import ipaddress
import os
import socket
from pathlib import Path

import uvicorn

from ctrl_ft.inference.loading import Use, load_engine, load_exact
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.serving import origins
from ctrl_ft.serving.routes import create_app
from ctrl_ft.serving.worker import Worker
from ctrl_ft.settings import config
from ctrl_ft.weights.pretrained import Pretrained


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from None


def exposure_warning(address: str, api_key: str | None) -> str | None:
    if api_key or ipaddress.ip_address(address).is_loopback:
        return None
    return f"Anyone who can reach {address} can use this model, and it can repeat its training text. Pass --api_key."


def _absolute(name: str) -> str | None:
    """None for a name on the hub. The prefix of an original checkpoint is a path, though no file has it."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() or (len(path.parts) > 1 and path.parent.is_dir()) else None


def names_of(settings: config.Serve) -> list[str]:
    """What clients may call the model: a short name, and its name on the hub. A local path is never shown."""
    given = settings.model or ""
    short = settings.served_model_name or Path(os.path.abspath(given)).name  # Of a link, its own name.
    return [short] if _absolute(given) else list(dict.fromkeys([short, given]))


def flags_of(settings: config.Serve) -> dict[str, str]:
    """Those with which a command loads the model as the server has, from any folder."""
    models = {name: _absolute(given) or given for name in ("model", "base_model") if (given := getattr(settings, name))}
    numerics = {"precision": settings.precision, "quantize": settings.quantize}
    return models | {name: value for name, value in numerics.items() if value not in ("auto", "none")}


def worker_for(settings: config.Serve, source: Pretrained) -> Worker:
    engine = load_engine(source, settings, Use.WRITING)
    return Worker(engine, lambda: load_exact(source, settings, engine))


def serve(settings: config.Serve, source: Pretrained) -> None:
    api_key = settings.api_key or os.environ.get("CTRL_FT_API_KEY")
    allowed = list(map(origins.checked, settings.allow_origin))
    with _listen(settings.host, settings.port) as listener, contextlib.closing(worker_for(settings, source)) as worker:
        address, port = listener.getsockname()[:2]
        if warning := exposure_warning(address, api_key):
            console.warn(warning)
        policy = origins.Policy(allowed, is_private=ipaddress.ip_address(address).is_loopback and not api_key)
        app = create_app(worker, names_of(settings), flags_of(settings), api_key, policy)
        console.say(f"Serving on http://{f'[{address}]' if ':' in address else address}:{port}")
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])
