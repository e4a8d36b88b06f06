"""OpenAI's API, attribution and the playground, on FastAPI."""

import asyncio
import dataclasses
import functools
import secrets
import time
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import fastapi
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ctrl_ft.inference import attribution
from ctrl_ft.inference.requests import Logprob, Request
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.rewriting import edits, rewriter
from ctrl_ft.serving import origins, schemas, transport
from ctrl_ft.serving.answers import Answer, ChatAnswer, Json, TextAnswer
from ctrl_ft.serving.refusals import FAILURE, Refusal, blaming
from ctrl_ft.serving.rewrites import Rewrites
from ctrl_ft.serving.worker import Worker

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
_ROUTES = "GET /v1/models, and POST /v1/completions, /v1/chat/completions, /v1/rewrite and /v1/attribute"


async def _error(http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {http.method} {http.url.path[:200]}. This server has {_ROUTES}."
        error = Refusal(message, code="unknown_url", status=error.status_code)
    elif isinstance(error, InputError | ClientDisconnect):
        error = Refusal(str(error))
    refusal = error if isinstance(error, Refusal) else FAILURE
    return JSONResponse(refusal.body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)


class Routes:
    def __init__(self, worker: Worker, names: Sequence[str], flags: Mapping[str, str], api_key: str | None) -> None:
        """The model is listed under the first of `names`, and answers to them all. `flags` load it again."""
        self._worker, self._source, self._api_key = worker, worker.engine.source, api_key
        self._names, self._name, self._flags, self._started = names, names[0], flags, int(time.time())
        self._rewrites = Rewrites(worker, self._source)

    async def authorize(self, http: fastapi.Request) -> None:
        given = http.headers.get("authorization", "").encode("latin-1")
        if self._api_key and not secrets.compare_digest(given, f"Bearer {self._api_key}".encode()):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise Refusal(message, code="invalid_api_key", status=401)

    def _choices(self) -> list[str]:
        return [self._name, *(f"{self._name}:{code}" for code in self._source.codes.prefixes)]

    def _condition_in(self, model: str) -> str | None:
        """Of NAME or NAME:CONDITION. Any other name is refused, since its client would get text under no code."""
        if model in self._names:
            return None
        condition = next((model[len(name) + 1 :] for name in self._names if model.startswith(f"{name}:")), None)
        try:
            if condition is None:
                raise InputError(f"There is no model {model[:200]!r}. Ask for {console.listing(self._choices(), 20)}.")
            self._source.codes.weights(condition)
        except InputError as error:
            raise Refusal(str(error), "model", "model_not_found", 404) from None
        return condition

    def _shown_flags(self, http: fastapi.Request) -> Mapping[str, str]:
        """Paths are only for the playground on this machine."""
        if origins.is_local_page(http):
            return self._flags
        return {name: value for name, value in self._flags.items() if name != "base_model"} | {"model": self._names[-1]}

    def _described(self, name: str, http: fastapi.Request) -> Json:
        codes = self._source.codes
        entry = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "ctrl-ft",
            "root": self._names[-1],
        }
        if name not in self._names:
            return entry
        return entry | {
            "control_codes": list(codes.prefixes),
            "columns": {title: column.codes for title, column in codes.columns.items()},
            "ranges": {title: column.span for title, column in codes.columns.items() if column.span},
            "guidance": codes.default_guidance,
            "distilled": bool(codes.distilled),
            "distilled_codes": list(codes.distilled),
            "rewrites": self._source.taught.rewrites,
            "flags": self._shown_flags(http),
        }

    async def playground(self) -> Response:
        page = resources.files(__package__).joinpath("playground.html").read_bytes()
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    async def health(self) -> Any:
        return {"status": "ok", "queue": self._worker.load}

    async def models(self, http: fastapi.Request) -> Any:
        return {"object": "list", "data": [self._described(name, http) for name in self._choices()]}

    async def model(self, name: str, http: fastapi.Request) -> Any:
        self._condition_in(name)
        return self._described(name, http)

    async def _requests(self, body: schemas.Writing) -> list[Request]:
        self._worker.require_room(body.n)
        named = self._condition_in(body.model or self._name)
        body.control_code = named if body.control_code is None else body.control_code
        return await asyncio.to_thread(body.requests, self._source)

    async def _send(self, http: fastapi.Request, body: schemas.Writing, answer: Answer) -> Any:
        worker = self._worker if answer.requests[0].top_logprobs is None else await self._worker.exact()
        if body.stream:
            return transport.Stream(worker, answer, bool(body.stream_options and body.stream_options.include_usage))
        return await transport.unless_hung_up(http, transport.whole(worker, answer))

    async def _prompt_logprobs(
        self, worker: Worker, requests: Sequence[Request], n: int
    ) -> dict[Request, list[Logprob]]:
        """A prompt at a time, so that others are served in between."""
        engine, found = worker.engine, dict[Request, list[Logprob]]()
        if (longest := max(len(request.prompt_ids) for request in requests)) > engine.scorer.room:
            raise schemas.too_long(longest, engine.scorer.room, "prompt")
        for at in range(0, len(requests), n):
            if requests[at].prompt:
                logprobs = await worker.call(functools.partial(engine.prompt_logprobs, requests[at]))
                found |= dict.fromkeys(requests[at : at + n], logprobs)
        return found

    async def completions(self, http: fastapi.Request) -> Any:
        body = await transport.read_body(http, schemas.Completion)
        requests = await self._requests(body)
        echo: dict[Request, list[Logprob]] | None = {} if body.echo else None
        if body.echo and body.logprobs is not None:
            worker = await self._worker.exact()
            echo = await transport.unless_hung_up(http, self._prompt_logprobs(worker, requests, body.n))
        return await self._send(http, body, TextAnswer(self._name, self._source.tokenizer, requests, body.n, echo))

    async def chat(self, http: fastapi.Request) -> Any:
        body = await transport.read_body(http, schemas.ChatCompletion)
        answer = ChatAnswer(self._name, self._source.tokenizer, await self._requests(body), body.n)
        answer.continues = body.continue_final_message
        return await self._send(http, body, answer)

    async def rewrite(self, http: fastapi.Request) -> Any:
        body = await transport.read_body(http, schemas.Rewrite)
        named = self._condition_in(body.model or self._name)
        with blaming("control_code"):
            condition = rewriter.condition_for(self._source, named if body.control_code is None else body.control_code)
        found = await transport.unless_hung_up(http, self._rewrites.of(body.checked_text(), condition, body.sampling()))
        return {
            "text": found.text,
            "is_valid": not found.fault,
            "fault": found.fault,
            "edits": edits.changes(body.text, found.text),
        }

    async def attribute(self, http: fastapi.Request) -> Any:
        body, source = await transport.read_body(http, schemas.Attribute), self._source
        self._condition_in(body.model or self._name)
        limit = schemas.MAX_ATTRIBUTED_TOKENS // max(1, len(source.codes.prefixes))
        with blaming("prior"):
            source.codes.weights(body.prior)
        with blaming("text"):
            if len(await asyncio.to_thread(source.tokenizer.encode, body.text)) > limit:
                raise InputError(f"The text is over {limit:,} tokens. Send a part of it, or use the attribute command.")
        worker = await self._worker.exact()
        with blaming("text"):
            work = functools.partial(attribution.rank, source, [body.text], body.prior, worker.engine.score)
            (ranked,) = await transport.unless_hung_up(http, worker.call(work))
        return {"codes": list(map(dataclasses.asdict, ranked))}


def create_app(
    worker: Worker, names: Sequence[str], flags: Mapping[str, str], api_key: str | None, policy: origins.Policy
) -> fastapi.FastAPI:
    app = fastapi.FastAPI(openapi_url=None, dependencies=[fastapi.Depends(policy.check)])
    routes = Routes(worker, names, flags, api_key)
    if policy.allowed:
        app.add_middleware(CORSMiddleware, allow_origins=policy.allowed, allow_methods=["*"], allow_headers=["*"])
    for kind in (Refusal, HTTPException, InputError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error)
    app.get("/")(routes.playground)
    app.get("/health")(routes.health)
    v1 = fastapi.APIRouter(prefix="/v1", dependencies=[fastapi.Depends(routes.authorize)])
    v1.get("/models")(routes.models)
    v1.get("/models/{name:path}")(routes.model)
    v1.post("/completions")(routes.completions)
    v1.post("/chat/completions")(routes.chat)
    v1.post("/rewrite")(routes.rewrite)
    v1.post("/attribute")(routes.attribute)
    app.include_router(v1)
    return app
