"""Errors, in the shape that OpenAI's clients read."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from ctrl_ft.messages.errors import InputError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class Refusal(Exception):
    """An error that the server sends to its client. `param` is the field of the request that is at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


FAILURE = Refusal("The server failed. Its log has the cause.", status=500)


@contextlib.contextmanager
def blaming(param: str | None = None) -> Iterator[None]:
    """Turn an `InputError` in the block into a `Refusal` of the request's field `param`.

    If the error's message begins with a flag, the field of that name is blamed instead.
    """
    try:
        yield
    except InputError as error:
        named = re.match(r"--(\w+)", str(error))
        message = str(error).removeprefix("--")
        raise Refusal(message, named[1] if named else param) from None
