"""What the HTTP routes accept, and their limits."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.weights.pretrained import Pretrained

MAX_BODY_BYTES = 1_000_000
MAX_TOKENS = 4096
MAX_SAMPLES = 64  # In one request.
MAX_QUEUE = 256  # Samples and attributions over all requests.
MAX_BLEND = 16
MAX_ATTRIBUTED_TOKENS = 100_000  # The text's tokens times the number of codes.

_Blend = str | dict[str, float] | None
_Stop = Annotated[str, Field(max_length=200)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool = False


class Completion(_Body):
    prompt: str | Annotated[list[str], Field(min_length=1)] = ""
    n: int | None = Field(1, ge=1, le=MAX_SAMPLES)
    max_tokens: int | None = Field(16, ge=0, le=MAX_TOKENS)
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    echo: bool | None = False
    user: str | None = None

    control_code: _Blend | list[_Blend] = None
    guidance: float | None = None
    plausibility: float | None = None
    top_k: int | None = None
    penalty: float | None = None

    # Clients send these of OpenAI's by habit. Any value that would have an effect is refused.
    best_of: Literal[1] | None = None
    frequency_penalty: float | None = Field(None, ge=0, le=0)
    presence_penalty: float | None = Field(None, ge=0, le=0)
    logit_bias: dict[str, float] | None = Field(None, max_length=0)
    logprobs: None = None
    suffix: Literal[""] | None = None

    def requests(self, model: Pretrained) -> list[Request]:
        prompts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        codes = self.control_code if isinstance(self.control_code, list) else [self.control_code] * len(prompts)
        if len(codes) != len(prompts):
            raise InputError("A list of control codes needs one for each prompt.")
        if len(prompts) * (self.n or 1) > MAX_SAMPLES:
            raise InputError(f"A request can ask for {MAX_SAMPLES} samples: its prompts times n. Split it.")
        if any(len(model.codes.weights(code)) > MAX_BLEND for code in codes):
            raise InputError(f"A blend can hold {MAX_BLEND} codes.")
        values = self.model_dump(include=set(config.Sampling.names()))
        values["seed"] = None if self.seed is None else (self.seed + 2**31) % 2**32 - 2**31
        asked = [pair for pair in zip(prompts, codes, strict=True) for _ in range(self.n or 1)]
        return make_requests(model, asked, config.Sampling(**values))


class Attribute(_Body):
    text: str
    prior: _Blend = None
