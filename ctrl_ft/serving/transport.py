"""Read the bodies of requests, and send answers to a client that may hang up at any moment."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

import fastapi
import pydantic
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.requests import ClientDisconnect

from ctrl_ft.serving import schemas
from ctrl_ft.serving.answers import Answer
from ctrl_ft.serving.refusals import Refusal
from ctrl_ft.serving.worker import Piece, Worker

_Body = TypeVar("_Body", bound=pydantic.BaseModel)


async def read_body(http: fastapi.Request, schema: type[_Body]) -> _Body:
    """Read and validate a request's JSON body. Refuse one that is too large, or that does not fit the schema."""
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        if len(data) > schemas.MAX_BODY_BYTES:
            raise Refusal(f"The body is over {schemas.MAX_BODY_BYTES:,} bytes.", status=413)
    try:
        return schema.model_validate_json(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0])[:100] if first["loc"] else None
        problem = first["msg"].removeprefix("Value error, ")
        raise Refusal(f"{param or 'The body'}: {problem}.", param) from None


async def unless_hung_up(http: fastapi.Request, work: Coroutine[Any, Any, Any]) -> Any:
    """Return the result of `work`. If the client disconnects first, cancel it and raise `ClientDisconnect`."""
    task = asyncio.ensure_future(work)
    # Once the body is read, the only message left to receive is the client's disconnection.
    hang_up = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hang_up.cancel()


async def whole(worker: Worker, answer: Answer) -> Response:
    """Generate all of an answer's samples, and return them as one JSON response."""
    await worker.finish(answer.requests)
    return await asyncio.to_thread(lambda: JSONResponse(answer.whole()))


class Stream(StreamingResponse):
    """A response that sends an answer as server-sent events, while it is generated.

    It takes its places in the queue at once, and keeps them until it has been sent or its client has gone.
    """

    def __init__(self, worker: Worker, answer: Answer) -> None:
        self._answer = answer
        self._places = contextlib.ExitStack()
        pieces = self._places.enter_context(worker.generating(answer.requests))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # Or nginx would hold the events back.
        super().__init__(self._events(pieces), media_type="text/event-stream", headers=headers)

    async def __call__(self, *arguments: Any) -> None:
        with self._places:
            await super().__call__(*arguments)

    async def _events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        answer = self._answer
        yield "".join(map(answer.as_event, answer.first_chunks()))
        try:
            async for piece in pieces:
                yield "".join(map(answer.as_event, answer.chunks(piece)))
        except Exception:
            yield answer.as_event(answer.failure_chunk())
            raise
        yield answer.stream_ending()
