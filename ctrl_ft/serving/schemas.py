"""What the HTTP routes accept, and their limits."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, model_validator

from ctrl_ft.inference.requests import Bias, Given, Request, make_requests
from ctrl_ft.rewriting import segments
from ctrl_ft.serving.refusals import Refusal, blaming
from ctrl_ft.serving.tools import ToolFields
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import conversation
from ctrl_ft.weights.pretrained import Pretrained

MAX_BODY_BYTES = 1_000_000
MAX_TOKENS = 4096  # Or the model's context, if that is more.
MAX_SAMPLES = 64  # In one request.
MAX_BLEND = 16  # Codes in one blend.
MAX_ATTRIBUTED_TOKENS = 100_000  # The text's tokens times the number of codes.
MAX_SENTENCES = 32  # In a text to rewrite.
MAX_REWRITTEN_CHARACTERS = 10_000
_COMPLETION_TOKENS = 16  # OpenAI's default for max_tokens.

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Blend = str | StrictInt | StrictFloat | dict[str, float] | None
_Stop = Annotated[str, Field(max_length=200)]
_Ids = Annotated[list[StrictInt], Field(min_length=1)]
Length = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Field(ge=0, le=20)]


def room(model: Pretrained) -> int:
    """Return how many tokens of text fit in the model's context beside its longest codes."""
    return model.architecture.context - model.codes.longest


def too_long(tokens: int, limit: int, param: str) -> Refusal:
    """Return the refusal of a prompt that has more tokens than `limit`."""
    message = f"The prompt has {tokens:,} tokens, and there is room for {limit:,}. Shorten it."
    return Refusal(message, param, "context_length_exceeded")


def _require_known(ids: Sequence[int], model: Pretrained, param: str) -> None:
    """Refuse token ids that are not in the model's vocabulary."""
    size = len(model.tokenizer)
    unknown = [index for index in ids if not 0 <= index < size]
    if unknown:
        raise Refusal(f"{unknown[0]} is no token: this model's go from 0 to {size - 1}.", param)


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        """Drop the fields that are null. Clients send that for every field that they know and the user has not set."""
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class _NamedSchema(BaseModel):
    body: dict[str, Any] = Field(default_factory=dict, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def to_enforce(self) -> dict[str, Any] | None:
        """Return the JSON schema that the text must fit, or None for free text."""
        if self.type == "text":
            return None
        if self.type == "json_object":
            return {"type": "object"}
        if self.json_schema is None:
            raise Refusal("A response_format of the type json_schema needs the field json_schema.", "response_format")
        return self.json_schema.body


class Generation(_Body, abc.ABC):
    """The fields that the bodies of completions and chat completions share."""

    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    max_tokens: Length | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, max_length=1024)
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    response_format: ResponseFormat | None = None

    control_code: _Blend | list[_Blend] = None
    guidance: float | None = None
    plausibility: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    penalty: float | None = None
    repetition_penalty: float | None = None  # vLLM's name for it.
    min_tokens: Length | None = None
    regex: str | None = Field(None, max_length=10_000)
    must_include: list[_Stop] | None = Field(None, max_length=64)
    ban: list[_Stop] | None = Field(None, max_length=10_000)

    @abc.abstractmethod
    def requests(self, model: Pretrained) -> list[Request]:
        """Check the body, and return a request for each sample that it asks for: `n` for each prompt."""

    def _sampling(self, model: Pretrained, max_tokens: int) -> config.Sampling:
        """Return the body's sampling settings, with `max_tokens` as a default. As at OpenAI, there is no top-k."""
        defaults = {"max_tokens": max(max_tokens, self.min_tokens or 0), "top_k": 0, "penalty": self.repetition_penalty}
        values = self.model_dump(include=set(config.Sampling.names()), exclude_none=True)
        if self.response_format:  # Always an object, and so never the path of a file on this machine.
            values["json_schema"] = self.response_format.to_enforce()
        if self.top_k == -1:  # That is how vLLM's clients turn it off.
            del values["top_k"]
        if self.seed is not None:
            values["seed"] = (self.seed + 2**31) % 2**32 - 2**31  # Wrapped into an int32.
        most = max(MAX_TOKENS, model.architecture.context)
        for name in ("max_tokens", "min_tokens"):
            if values.get(name, 0) > most:
                raise Refusal(f"{name} can be at most {most:,}.", name)
        with blaming():
            return config.Sampling.of(**defaults | values)

    def _requests(
        self, model: Pretrained, prompts: Sequence[Given], sampling: config.Sampling, top_logprobs: int | None
    ) -> list[Request]:
        """Return `n` requests for each prompt, under its code and with the body's logit biases."""
        codes = self.control_code if isinstance(self.control_code, list) else [self.control_code] * len(prompts)
        if len(codes) != len(prompts):
            raise Refusal("A list of control codes needs one for each prompt.", "control_code")
        if len(prompts) * self.n > MAX_SAMPLES:
            raise Refusal(f"A request can ask for {MAX_SAMPLES} samples: its prompts times n. Split it.", "n")
        with blaming("control_code"):
            if any(len(model.codes.weights(code)) > MAX_BLEND for code in codes):
                raise Refusal(f"A blend can hold {MAX_BLEND} codes.", "control_code")
        _require_known(list(self.logit_bias or {}), model, "logit_bias")
        bias = Bias(self.logit_bias or {}, self.frequency_penalty or 0, self.presence_penalty or 0)
        asked = [pair for pair in zip(prompts, codes, strict=True) for _ in range(self.n)]
        with blaming("prompt"):
            requests = make_requests(model, asked, sampling, top_logprobs)
        promotes_a_token = any(value > 0 for value in bias.by_token.values())
        for request in requests:
            request.bias = bias
            if self.plausibility is None and promotes_a_token:
                request.plausibility = 0.0  # The cutoff would rule out the very token.
        return requests


class Completion(Generation):
    """The body of /v1/completions."""

    prompt: str | _Ids | Annotated[list[str] | list[_Ids], Field(min_length=1)] | None = None
    echo: bool | None = False
    logprobs: _TopLogprobs | None = None

    # Clients send these by habit. Any value that would have an effect is refused.
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None

    def _prompts(self, model: Pretrained) -> list[Given]:
        """Return the prompts as a list. The field may hold one text, one list of ids, or a list of either."""
        given: Any = self.prompt or ""
        is_one = isinstance(given, str) or isinstance(given[0], int)
        prompts: list[Given] = []
        for prompt in [given] if is_one else given:
            if isinstance(prompt, str):
                prompts.append(prompt)
            else:
                _require_known(prompt, model, "prompt")
                prompts.append(tuple(prompt))
        return prompts

    def requests(self, model: Pretrained) -> list[Request]:
        prompts = self._prompts(model)
        sampling = self._sampling(model, _COMPLETION_TOKENS)
        requests = self._requests(model, prompts, sampling, self.logprobs)
        longest = max(len(request.prompt_ids) for request in requests)
        if longest > room(model):
            raise too_long(longest, room(model), "prompt")
        return requests


class ChatCompletion(Generation, ToolFields):
    """The body of /v1/chat/completions."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: Length | None = None
    logprobs: bool | None = False
    top_logprobs: _TopLogprobs | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Effort | None = None

    # Clients send these by habit. Any value that would have an effect is refused.
    modalities: list[Literal["text"]] | None = None
    store: Literal[False] | None = None
    metadata: dict[str, str] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def _variables(self, model: Pretrained) -> dict[str, Any]:
        """Return the variables for the chat template: the tools, whether to think, and the client's own."""
        variables: dict[str, Any] = {}
        tools = self.shown_tools(model)
        if tools:
            variables["tools"] = tools
        if self.reasoning_effort:
            variables |= model.layout.template.thinking_variables(self.reasoning_effort)
        return variables | self.chat_template_kwargs

    def _conversation(self, model: Pretrained) -> conversation.Conversation:
        if self.add_generation_prompt == self.continue_final_message:
            message = "A reply either begins a turn or continues the final message. Drop add_generation_prompt."
            raise Refusal(message, "add_generation_prompt")
        try:
            found = conversation.read(self.messages, variables=self._variables(model), keeps_broken_calls=True)
        except ValueError as error:
            raise Refusal(f"The conversation {error}.", "messages") from None
        if self.continue_final_message and found.messages[-1]["role"] != "assistant":
            raise Refusal("The final message must be the assistant's, to be continued.", "continue_final_message")
        return dataclasses.replace(found, continues=self.continue_final_message)

    @model_validator(mode="after")
    def _with_the_code_of_an_exported_template(self) -> Self:
        """Also take the code from `chat_template_kwargs`, where clients of an exported model send it."""
        code = self.chat_template_kwargs.pop("control_code", None)
        if self.control_code is None and code is not None:
            self.control_code = str(code)
        return self

    def requests(self, model: Pretrained) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        chat = self._conversation(model)
        with blaming("messages"):
            length = len(model.layout.prompt(chat).ids)
        if length >= room(model):
            raise too_long(length, room(model) - 1, "messages")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if model.taught.rewrites and self.temperature is None:
            self.temperature = 0
        sampling = self._sampling(model, min(MAX_TOKENS, room(model) - length))
        top_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        requests = self._requests(model, [chat], sampling, top_logprobs)
        if not chat.continues:
            for request in requests:
                self.constrain_to_the_tools(model, request)
        return requests


class Rewrite(_Body):
    """The body of /v1/rewrite."""

    text: str = Field(max_length=MAX_REWRITTEN_CHARACTERS)
    control_code: str | StrictInt | None = None
    temperature: float | None = None
    guidance: float | None = None
    seed: int | None = None

    def checked_text(self) -> str:
        """Return the text, or refuse it if it has too many sentences."""
        if len(segments.sentences(self.text)) > MAX_SENTENCES:
            raise Refusal(f"The text has over {MAX_SENTENCES} sentences. Split it, or use the rewrite command.", "text")
        return self.text

    def sampling(self) -> config.Sampling:
        with blaming():
            return config.Rewording.of(**self.model_dump(include={"temperature", "guidance", "seed"}))


class Attribute(_Body):
    """The body of /v1/attribute."""

    text: str
    prior: _Blend = None
