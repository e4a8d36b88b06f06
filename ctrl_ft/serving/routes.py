"""OpenAI's API, attribution and the playground, on FastAPI."""

import asyncio
import dataclasses
import functools
import os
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

from ctrl_ft.inference.requests import Logprob, Request
from ctrl_ft.labelling import attribution
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.rewriting import rewriter
from ctrl_ft.serving import origins, rewrites, schemas, transport
from ctrl_ft.serving.answers import Answer, ChatAnswer, Json, TextAnswer
from ctrl_ft.serving.labelling import ServedLabeller
from ctrl_ft.serving.refusals import FAILURE, Refusal, blaming
from ctrl_ft.serving.response_answer import ResponseAnswer
from ctrl_ft.serving.response_request import ResponseRequest
from ctrl_ft.serving.worker import Worker

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)
_ROUTES = "GET /v1/models, and POST /v1/completions, /v1/chat/completions, /v1/responses, /v1/rewrite and /v1/attribute"


def _refusal_for(http: fastapi.Request, error: Exception) -> Refusal:
    """Return the refusal that answers any exception. That of an unexpected one reveals nothing of its cause."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {http.method} {http.url.path[:200]}. This server has {_ROUTES}."
        return Refusal(message, code="unknown_url", status=error.status_code)
    if isinstance(error, InputError | ClientDisconnect):
        return Refusal(str(error))
    return FAILURE


class Routes:
    """The handlers of the HTTP routes, for one model."""

    def __init__(self, worker: Worker, names: Sequence[str], flags: Mapping[str, str], api_key: str | None) -> None:
        """The model is listed under the first of `names`, and answers to them all. `flags` would load it again."""
        self._worker = worker
        self._source = worker.engine.source
        self._names = names
        self._name = names[0]
        self._flags = flags
        self._api_key = api_key
        self._started = int(time.time())
        self._labeller = ServedLabeller(worker)

    async def authorize(self, http: fastapi.Request) -> None:
        """Refuse a request that lacks the server's API key, if it has one."""
        given = http.headers.get("authorization", "").encode("latin-1")
        if self._api_key and not secrets.compare_digest(given, f"Bearer {self._api_key}".encode()):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise Refusal(message, code="invalid_api_key", status=401)

    def _without_paths(self, message: str) -> str:
        """Return a message in which the local paths of the model and of its base are replaced by their names."""
        base = self._flags.get("base_model", "")
        names = {base: os.path.basename(base), self._flags.get("model", ""): self._name, self._source.name: self._name}
        for path in sorted(filter(os.path.isabs, names), key=len, reverse=True):
            message = message.replace(path, names[path])
        return message

    async def error(self, http: fastapi.Request, error: Exception) -> Response:
        """Answer any exception with an error in OpenAI's form."""
        refusal = _refusal_for(http, error)
        shown = Refusal(self._without_paths(str(refusal)), refusal.param, refusal.code, refusal.status)
        headers = {"Retry-After": "1"} if shown.status == 429 else None
        return JSONResponse(shown.body, shown.status, headers)

    def _model_ids(self) -> list[str]:
        """Return the ids that /v1/models lists: NAME, and NAME:CODE for each code."""
        return [self._name, *(f"{self._name}:{code}" for code in self._source.codes.prefixes)]

    def _condition_in(self, model: str) -> str | None:
        """Return the CONDITION of a model id NAME:CONDITION, or None for NAME alone.

        Any other id is refused, since its client would get text under no code.
        """
        if model in self._names:
            return None
        prefixes = (f"{name}:" for name in self._names)
        condition = next((model.removeprefix(prefix) for prefix in prefixes if model.startswith(prefix)), None)
        try:
            if condition is None:
                known = console.listing(self._model_ids(), 20)
                raise InputError(f"There is no model {model[:200]!r}. Ask for {known}.")
            self._source.codes.weights(condition)
        except InputError as error:
            raise Refusal(str(error), "model", "model_not_found", 404) from None
        return condition

    def _shown_flags(self, http: fastapi.Request) -> Mapping[str, str]:
        """Return the flags that load the model. They hold local paths only for the playground on this machine."""
        if origins.is_local_page(http):
            return self._flags
        shown = {name: value for name, value in self._flags.items() if name != "base_model"}
        shown["model"] = self._names[-1]
        return shown

    def _described(self, name: str, http: fastapi.Request) -> Json:
        """Return a model id's entry in /v1/models. That of the bare name also describes the codes."""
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
        return HTMLResponse(page, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})

    async def health(self) -> Any:
        return {"status": "ok", "queue": self._worker.load}

    async def models(self, http: fastapi.Request) -> Any:
        return {"object": "list", "data": [self._described(name, http) for name in self._model_ids()]}

    async def model(self, name: str, http: fastapi.Request) -> Any:
        self._condition_in(name)  # Refuses an unknown id.
        return self._described(name, http)

    async def _requests(self, body: schemas.Generation) -> list[Request]:
        """Check and tokenize a body's samples, off the event loop. Without a code, they take that of the model id."""
        self._worker.require_room(body.n)
        named = self._condition_in(body.model or self._name)
        if body.control_code is None:
            body.control_code = named
        return await asyncio.to_thread(body.requests, self._source)

    async def _send(self, http: fastapi.Request, body: schemas.Generation, answer: Answer) -> Any:
        """Generate the answer's samples, and return the response, streamed if the body asks for that."""
        has_logprobs = answer.requests[0].top_logprobs is not None
        worker = await self._worker.exact() if has_logprobs else self._worker
        if body.stream:
            answer.streams_usage = bool(body.stream_options and body.stream_options.include_usage)
            return transport.Stream(worker, answer)
        return await transport.unless_hung_up(http, transport.whole(worker, answer))

    async def _prompt_logprobs(
        self, worker: Worker, requests: Sequence[Request], n: int
    ) -> dict[Request, list[Logprob]]:
        """Map each request that has a prompt to the log-probabilities of its tokens. Each `n` requests share one.

        The prompts are scored one at a time, so that other clients are served in between.
        """
        engine = worker.engine
        longest = max(len(request.prompt_ids) for request in requests)
        if longest > engine.scorer.room:
            raise schemas.too_long(longest, engine.scorer.room, "prompt")
        found: dict[Request, list[Logprob]] = {}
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
        answer = TextAnswer(self._name, self._source.tokenizer, requests, body.n, echo)
        return await self._send(http, body, answer)

    async def chat(self, http: fastapi.Request) -> Any:
        body = await transport.read_body(http, schemas.ChatCompletion)
        requests = await self._requests(body)
        answer = ChatAnswer(self._name, self._source.tokenizer, requests, body.n)
        answer.continues = body.continue_final_message
        return await self._send(http, body, answer)

    async def responses(self, http: fastapi.Request) -> Any:
        body = await transport.read_body(http, ResponseRequest)
        requests = await self._requests(body)
        answer = ResponseAnswer(self._name, self._source.tokenizer, requests, body.echoed())
        return await self._send(http, body, answer)

    async def rewrite(self, http: fastapi.Request) -> Any:
        body = await transport.read_body(http, schemas.Rewrite)
        named = self._condition_in(body.model or self._name)
        code = named if body.control_code is None else body.control_code
        with blaming("control_code"):
            condition = rewriter.condition_for(self._source, code)
        text = body.checked_text()
        sampling = body.sampling()
        work = rewrites.rewrite(self._worker, await self._labeller.get(), text, condition, sampling)
        found = await transport.unless_hung_up(http, work)
        return {
            "text": found.text,
            "is_valid": not found.fault,
            "fault": found.fault,
            "faults": [{"sentence": sentence, "fault": fault} for sentence, fault in found.faults],
            "edits": found.changes,
        }

    async def attribute(self, http: fastapi.Request) -> Any:
        body = await transport.read_body(http, schemas.Attribute)
        source = self._source
        self._condition_in(body.model or self._name)  # Refuses an unknown id.
        limit = schemas.MAX_ATTRIBUTED_TOKENS // max(1, len(source.codes.prefixes))
        with blaming("prior"):
            odds = attribution.prior_odds(source.codes, body.prior)
        with blaming("text"):
            ids = await asyncio.to_thread(source.tokenizer.encode, body.text)
            if len(ids) > limit:
                raise InputError(f"The text is over {limit:,} tokens. Send a part of it, or use the attribute command.")
            await asyncio.to_thread(attribution.require_text, source, [body.text])
        labeller = await self._labeller.get()
        worker = await self._worker.exact()
        work = functools.partial(attribution.rank, source, labeller, worker.engine.score, odds, [body.text])
        (ranked,) = await transport.unless_hung_up(http, worker.call(work))
        return {"codes": list(map(dataclasses.asdict, ranked))}


def create_app(
    worker: Worker, names: Sequence[str], flags: Mapping[str, str], api_key: str | None, policy: origins.Policy
) -> fastapi.FastAPI:
    """Build the application. Every route checks the origin, and those under /v1 also need the API key."""
    app = fastapi.FastAPI(openapi_url=None, dependencies=[fastapi.Depends(policy.check)])
    routes = Routes(worker, names, flags, api_key)
    if policy.allowed:
        app.add_middleware(CORSMiddleware, allow_origins=policy.allowed, allow_methods=["*"], allow_headers=["*"])
    for kind in (Refusal, HTTPException, InputError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, routes.error)
    app.get("/")(routes.playground)
    app.get("/health")(routes.health)
    v1 = fastapi.APIRouter(prefix="/v1", dependencies=[fastapi.Depends(routes.authorize)])
    v1.get("/models")(routes.models)
    v1.get("/models/{name:path}")(routes.model)
    v1.post("/completions")(routes.completions)
    v1.post("/chat/completions")(routes.chat)
    v1.post("/responses")(routes.responses)
    v1.post("/rewrite")(routes.rewrite)
    v1.post("/attribute")(routes.attribute)
    app.include_router(v1)
    return app
