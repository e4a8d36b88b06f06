"""Which web pages may call the server.

Any page that a user opens can send requests to loopback, and can read the answers if its own name is made to resolve
there. A model can repeat its training text, so a server that no key protects answers only its own page.
"""

import ipaddress
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass

import fastapi

from ctrl_ft.messages.errors import InputError
from ctrl_ft.serving.refusals import Refusal


def checked(origin: str) -> str:
    """As a browser spells it."""
    scheme, _, host = origin.lower().rstrip("/").partition("://")
    if origin != "*" and (not host or "/" in host):
        raise InputError(f"--allow_origin takes a scheme and a host, such as https://example.org, not {origin!r}.")
    return origin if origin == "*" else f"{scheme}://{host}"


def _is_loopback(host: str) -> bool:
    try:
        name = urllib.parse.urlsplit(f"//{host}").hostname or ""
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def is_local_page(http: fastapi.Request) -> bool:
    """Whether the server's own page asks, from this machine.

    A proxy's requests come from loopback too, and nginx by default adds no header to say so. But the page that it
    serves has another address than the one in `Host`.
    """
    if not http.client or any(name in http.headers for name in ("forwarded", "x-forwarded-for", "x-real-ip", "via")):
        return False
    host, referer = http.headers.get("host", ""), http.headers.get("referer", "")
    is_own = referer.startswith(f"http://{host}/") and _is_loopback(host)
    return is_own and ipaddress.ip_address(http.client.host).is_loopback


@dataclass(frozen=True)
class Policy:
    allowed: Sequence[str] = ()
    is_private: bool = True  # Whether it listens on loopback without a key.

    async def check(self, http: fastapi.Request) -> None:
        if not self.is_private:
            return
        host, origin = http.headers.get("host", "localhost").lower(), http.headers.get("origin")
        if not _is_loopback(host) and host not in (allowed.partition("://")[2] for allowed in self.allowed):
            raise _foreign(f"the host {host[:200]!r}", f"http://{host[:200]}")
        if origin is not None and origin.partition("://")[2] != host and not {origin, "*"}.intersection(self.allowed):
            raise _foreign(f"pages of {origin[:200]!r}", origin[:200])


def _foreign(what: str, origin: str) -> Refusal:
    message = (
        f"This server has no key, so it does not answer {what}. Start it with --api_key or --allow_origin {origin}."
    )
    return Refusal(message, code="forbidden_origin", status=403)
