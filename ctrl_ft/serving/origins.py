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
from ctrl_ft.messages.flags import flag
from ctrl_ft.serving.refusals import Refusal

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip", "via")


def checked(origin: str) -> str:
    """Return an allowed origin as a browser spells it. Raises `InputError` unless it is "*", or a scheme and a host."""
    if origin == "*":
        return origin
    scheme, _, host = origin.lower().rstrip("/").partition("://")
    if not host or "/" in host:
        raise InputError(
            f"{flag('allow_origin')} takes a scheme and a host, such as https://example.org, not {origin!r}."
        )
    return f"{scheme}://{host}"


def _host_of(origin: str) -> str:
    return origin.partition("://")[2]


def _is_loopback(host: str) -> bool:
    try:
        name = urllib.parse.urlsplit(f"//{host}").hostname or ""
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def is_local_page(http: fastapi.Request) -> bool:
    """Whether a request comes from the server's own page, in a browser on this machine.

    A proxy's requests come from loopback too, and nginx by default adds no header to say so. But the page that it
    serves has another address than the one in `Host`.
    """
    if not http.client or any(name in http.headers for name in _PROXY_HEADERS):
        return False
    host = http.headers.get("host", "")
    referer = http.headers.get("referer", "")
    is_own = referer.startswith(f"http://{host}/") and _is_loopback(host)
    return is_own and ipaddress.ip_address(http.client.host).is_loopback


@dataclass(frozen=True)
class Policy:
    """The hosts and origins that a server answers. Only a private server refuses any."""

    allowed: Sequence[str] = ()
    is_private: bool = True  # Whether it listens on loopback without a key.

    async def check(self, http: fastapi.Request) -> None:
        """Refuse a request to a private server if its Host or its Origin is foreign and not allowed."""
        if not self.is_private:
            return
        host = http.headers.get("host", "localhost").lower()
        if not _is_loopback(host) and host not in map(_host_of, self.allowed):
            raise _foreign(f"the host {host[:200]!r}", f"http://{host[:200]}")
        origin = http.headers.get("origin")
        if origin is None or _host_of(origin) == host:
            return
        if origin not in self.allowed and "*" not in self.allowed:
            raise _foreign(f"pages of {origin[:200]!r}", origin[:200])


def _foreign(what: str, origin: str) -> Refusal:
    message = (
        f"This server has no key, so it does not answer {what}. "
        f"Start it with {flag('api_key')} or {flag('allow_origin', origin)}."
    )
    return Refusal(message, code="forbidden_origin", status=403)
