"""OpenAI's completions API, attribution and the playground, on FastAPI."""

import asyncio
import dataclasses
import json
import secrets
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from importlib import resources
from typing import Any, TypeVar

import fastapi
import pydantic
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ctrl_ft.inference import attribution
from ctrl_ft.inference.requests import Request
from ctrl_ft.messages.errors import InputError
from ctrl_ft.serving import schemas
from ctrl_ft.serving.worker import Worker

_Body = TypeVar("_Body", bound=pydantic.BaseModel)
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"


async def _error(_: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, InputError | ClientDisconnect):
        status, message = 400, str(error)
    else:
        status, message = 500, "The server failed. Its log has the cause."
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": None}}, status)


async def _body(http: fastapi.Request, schema: type[_Body]) -> _Body:
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        if len(data) > schemas.MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is over {schemas.MAX_BODY_BYTES:,} bytes.")
    try:
        return schema.model_validate_json(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0] if first['loc'] else 'The body'}: {first['msg']}.") from None


async def _unless_hung_up(http: fastapi.Request, work: Coroutine[Any, Any, Any]) -> Any:
    """Once the body is read, the only message left to receive is the client's disconnection."""
    task, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hang_up.cancel()


def _usage(requests: Sequence[Request], n: int) -> dict[str, int]:
    prompt, written = sum(len(r.prompt_ids) for r in requests) // n, sum(len(r.token_ids) for r in requests)
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _choice(index: int, text: str, finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, "text": text, "finish_reason": finish_reason, "logprobs": None}


def create_app(worker: Worker, name: str, api_key: str | None) -> fastapi.FastAPI:
    source, started = worker.engine.source, int(time.time())

    async def authorize(http: fastapi.Request) -> None:
        given = http.headers.get("authorization", "")
        if api_key and not secrets.compare_digest(given.encode(), f"Bearer {api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY.")

    def require_room(count: int) -> None:
        if worker.load + count > schemas.MAX_QUEUE:
            raise HTTPException(429, f"The queue holds {schemas.MAX_QUEUE} samples, and is full. Try again shortly.")

    app = fastapi.FastAPI(openapi_url=None)
    v1 = fastapi.APIRouter(prefix="/v1", dependencies=[fastapi.Depends(authorize)])
    for kind in (HTTPException, InputError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error)

    @app.get("/")
    async def playground() -> Response:
        page = resources.files(__package__).joinpath("playground.html").read_bytes()
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok", "queue": worker.load}

    @v1.get("/models")
    async def models() -> Any:
        ours: dict[str, Any] = {"control_codes": list(source.codes.prefixes), "guidance": source.codes.default_guidance}
        ours["columns"] = {name: column.codes for name, column in source.codes.columns.items()}
        return {
            "object": "list",
            "data": [{"id": name, "object": "model", "created": started, "owned_by": "ctrl-ft", **ours}],
        }

    @v1.post("/completions")
    async def completions(http: fastapi.Request) -> Any:
        body = await _body(http, schemas.Completion)
        requests = await asyncio.to_thread(body.requests, source)
        require_room(len(requests))
        head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": name,
        }

        def shown(request: Request, text: str) -> str:
            return request.prompt + text if body.echo else text

        async def whole() -> dict[str, Any]:
            require_room(len(requests))  # Again, since others may have joined before this task began.
            with worker.writing(requests) as pieces:
                async for _ in pieces:
                    pass
            choices = [_choice(index, shown(r, r.text), r.finish_reason) for index, r in enumerate(requests)]
            return {**head, "choices": choices, "usage": _usage(requests, body.n or 1)}

        async def events() -> AsyncIterator[str]:
            sent = dict.fromkeys(requests, 0)
            with worker.writing(requests) as pieces:
                async for request, text, finish_reason in pieces:
                    new = shown(request, text)[sent[request] :]
                    sent[request] += len(new)
                    yield _event({**head, "choices": [_choice(requests.index(request), new, finish_reason)]})
            if body.stream_options and body.stream_options.include_usage:
                yield _event({**head, "choices": [], "usage": _usage(requests, body.n or 1)})
            yield "data: [DONE]\n\n"

        if body.stream:
            return StreamingResponse(events(), media_type="text/event-stream")
        return await _unless_hung_up(http, whole())

    @v1.post("/attribute")
    async def attribute(http: fastapi.Request) -> Any:
        body = await _body(http, schemas.Attribute)
        limit = schemas.MAX_ATTRIBUTED_TOKENS // max(1, len(source.codes.prefixes))
        if len(await asyncio.to_thread(source.tokenizer.encode, body.text)) > limit:
            raise InputError(f"The text is over {limit:,} tokens. Send a part of it, or use the attribute command.")
        require_room(1)
        work = worker.call(lambda: attribution.attribute(source, [body.text], body.prior, worker.engine.score)[0])
        return {"codes": list(map(dataclasses.asdict, await _unless_hung_up(http, work)))}

    app.include_router(v1)
    return app
