"""A text to be written: what was asked for, and what has been written so far."""

import collections
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from ctrl_ft.control.codes import Blend
from ctrl_ft.control.conditions import Condition
from ctrl_ft.control.guidance import Weights, mixture
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.weights.pretrained import Pretrained


@dataclass(eq=False)
class Request:
    prompt: str
    control_code: Blend
    settings: config.Sampling
    prompt_ids: list[int]
    mixture: dict[Condition, Weights]
    plausibility: float
    seed: int
    repeat: int  # How many requests for the same prompt and code came before it.
    shown: int = 0
    token_ids: list[int] = field(default_factory=list)
    likeliest: list[list[int]] = field(default_factory=list)
    text: str = ""  # Only what is certain to stay, so it can be streamed.
    finish_reason: str | None = None

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.token_ids

    def extend(self, tokens: list[int], tokenizer: Tokenizer) -> None:
        before = len(self.token_ids)
        if tokenizer.end_of_text in tokens:
            tokens, self.finish_reason = tokens[: tokens.index(tokenizer.end_of_text)], "stop"
        self.token_ids += tokens
        if len(self.token_ids) >= self.settings.max_tokens:
            self.finish_reason = self.finish_reason or "length"

        text, stops = tokenizer.decode(self.token_ids, self.prompt), self.settings.stop
        if any(stop in text for stop in stops):
            # Token by token, so that the result does not depend on how many came at once.
            for count in range(before + 1, len(self.token_ids) + 1):
                text = tokenizer.decode(self.token_ids[:count], self.prompt)
                if places := [text.index(stop) for stop in stops if stop in text]:
                    text, self.finish_reason = text[: min(places)], "stop"
                    break
            while count and tokenizer.decode(self.token_ids[: count - 1], self.prompt).startswith(text):
                count -= 1
            del self.token_ids[count:]
        elif not self.finish_reason:  # Hold back half a character, and what may yet become a stop string.
            text = text.rstrip("\ufffd")
            held = [n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
            text = text[: len(text) - max(held, default=0)]
        self.text = text


def make_requests(
    model: Pretrained, asked: Sequence[tuple[str, Blend]], settings: config.Sampling, shown: int = 0
) -> list[Request]:
    """Check and tokenize (prompt, code) pairs. This needs no weights, so a typo is reported at once."""
    seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
    repeats: collections.Counter[tuple[str, str]] = collections.Counter()
    codes, requests = model.codes, []
    guidance = codes.default_guidance if settings.guidance is None else settings.guidance
    floor = codes.default_plausibility if settings.plausibility is None else settings.plausibility
    for prompt, code in asked:
        if not isinstance(prompt, str):
            raise InputError(f"A prompt must be text, not {prompt!r}.")
        blend, ids = codes.weights(code), model.tokenizer.encode(prompt).tolist()
        rows, plausibility = mixture(blend, guidance), floor if blend and guidance > 1 else 0.0
        if not ids and not all(map(codes.window, rows)):
            ids = [model.tokenizer.opening]
        request = Request(prompt, code, settings, ids, rows, plausibility, seed, repeats[prompt, str(code)], shown)
        request.finish_reason = None if settings.max_tokens else "length"
        repeats[prompt, str(code)] += 1
        requests.append(request)
    return requests
