"""Listen on an address, and serve the routes until the process is interrupted."""

import contextlib
import contextvars
import ipaddress
import os
import socket
from pathlib import Path

import uvicorn

from ctrl_ft.inference.loading import Use, load_engine, load_exact
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.serving import origins
from ctrl_ft.serving.routes import create_app
from ctrl_ft.serving.worker import Worker
from ctrl_ft.settings import config
from ctrl_ft.weights.pretrained import Pretrained


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another {flag('port')} or {flag('host')}."
        ) from None


def exposure_warning(address: str, api_key: str | None) -> str | None:
    """Return a warning if other machines can reach the server without a key, or else None."""
    if api_key or ipaddress.ip_address(address).is_loopback:
        return None
    return f"Anyone who can reach {address} can use this model, and it can repeat its training text. Pass --api_key."


def _absolute(name: str) -> str | None:
    """Return a model's absolute path, or None if it is named as on the hub."""
    path = Path(name).expanduser()
    # The prefix of an original checkpoint is a path, though no file has it.
    is_in_a_folder = len(path.parts) > 1 and path.parent.is_dir()
    return str(path.resolve()) if path.exists() or is_in_a_folder else None


def names_of(settings: config.Serve) -> list[str]:
    """Return what clients may call the model: a short name, then any name on the hub. A local path is never shown."""
    given = settings.model or ""
    short = settings.served_model_name or Path(os.path.abspath(given)).name  # Of a link, its own name.
    if _absolute(given) or given == short:
        return [short]
    return [short, given]


def flags_of(settings: config.Serve) -> dict[str, str]:
    """Return the flags, by name, with which a command run from any folder loads the model as the server has."""
    flags = {}
    for name, given in (("model", settings.model), ("base_model", settings.base_model)):
        if given:
            flags[name] = _absolute(given) or given
    for name, value in (("precision", settings.precision), ("quantize", settings.quantize)):
        if value not in ("auto", "none"):
            flags[name] = value
    return flags


def worker_for(settings: config.Serve, source: Pretrained) -> Worker:
    """Load the model, and start the thread that generates with it."""
    engine = load_engine(source, settings, Use.GENERATING)
    return Worker(engine, settings, lambda: load_exact(source, settings, engine))


def serve(settings: config.Serve, source: Pretrained) -> None:
    """Load the model and serve it until the process is interrupted. The port is bound first, to fail early."""
    api_key = settings.api_key or os.environ.get("CTRL_FT_API_KEY")
    allowed = list(map(origins.checked, settings.allow_origin))
    with _listen(settings.host, settings.port) as listener, contextlib.closing(worker_for(settings, source)) as worker:
        address, port = listener.getsockname()[:2]
        warning = exposure_warning(address, api_key)
        if warning:
            console.warn(warning)
        is_private = ipaddress.ip_address(address).is_loopback and not api_key
        policy = origins.Policy(allowed, is_private)
        app = create_app(worker, names_of(settings), flags_of(settings), api_key, policy)
        host = f"[{address}]" if ":" in address else address
        console.say(f"Serving on http://{host}:{port}")
        with contextlib.suppress(KeyboardInterrupt):
            server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
            # In an empty context, errors name options as flags even if Python started the server. `blaming` needs that.
            contextvars.Context().run(server.run, [listener])
