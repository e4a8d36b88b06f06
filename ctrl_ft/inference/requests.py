"""A text to be written: what was asked for, and what has been written so far."""

import collections
import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ctrl_ft.control.codes import Blend, Codes
from ctrl_ft.control.conditions import Condition
from ctrl_ft.control.guidance import RowWeights, mixture
from ctrl_ft.inference.constraints.constraint import Constraint
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.conversation import Conversation
from ctrl_ft.tokenizers.layout import Prompt
from ctrl_ft.weights.pretrained import Pretrained

Given = str | Conversation | tuple[int, ...]  # A prompt as text, as messages, or as ids.


class Logprob(NamedTuple):
    value: float
    likeliest: dict[int, float]


@dataclass(frozen=True)
class Bias:
    """What OpenAI's API adds to the logits. The penalties are on the tokens that have been written."""

    by_token: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0


@dataclass(eq=False)
class Request:
    prompt: str
    control_code: Blend
    settings: config.Sampling
    prompt_ids: list[int]
    codes: Codes  # The plain ones, or the distilled ones.
    mixture: dict[Condition, RowWeights]
    plausibility: float
    min_p: float
    seed: int
    repeat: int  # How many requests for the same prompt and code came before it.
    top_logprobs: int | None = None  # If set, `logprobs` are kept, each with this many of the likeliest tokens.
    is_healed: bool = False  # The prompt's last space is left out of its ids, for the first new token to begin with.
    bias: Bias = field(default_factory=Bias)
    constraint: Constraint | None = None
    token_ids: list[int] = field(default_factory=list)
    drawn: list[int] = field(default_factory=list)  # Those, and the end token or the stop string that ended them.
    taken_back: int = 0  # The count of the tokens that a constraint has refused after they were drawn.
    logprobs: list[Logprob] = field(default_factory=list)
    text: str = ""  # Only what is certain to stay, so it can be streamed.
    finish_reason: str | None = None
    fault: str | None = None  # Once it is finished: why it does not meet its constraints.

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)

    @property
    def is_valid(self) -> bool:
        return self.fault is None

    def offsets(self) -> list[tuple[int, float, int]]:
        """Tokens, each with what to add to its logit, and how often it has been written if that is penalized."""
        is_counted = self.bias.frequency_penalty or self.bias.presence_penalty
        added = [*self.bias.by_token.items(), *(self.constraint.biases() if self.constraint else ())]
        counts = collections.Counter(self.token_ids if is_counted else ())
        return [(token, value, 0) for token, value in added] + [(token, 0, count) for token, count in counts.items()]

    def ids_from(self, start: int) -> list[int]:
        return self.prompt_ids[start:] + self.token_ids[max(0, start - len(self.prompt_ids)) :]

    def _text_of(self, ids: list[int], tokenizer: Tokenizer) -> str:
        return tokenizer.decode(ids, self.prompt)[self.is_healed :]

    def finish(self, text: str, reason: str) -> None:
        """The reason is set last, since other threads watch it. An invalid sample never has the reason "stop"."""
        self.text, self.fault = text, self.constraint.fault(text, reason) if self.constraint else None
        self.finish_reason = "content_filter" if self.fault and reason == "stop" else reason

    def extend(self, tokens: list[int], tokenizer: Tokenizer) -> None:
        before, constraint = len(self.token_ids), self.constraint
        if constraint:
            offered, tokens = (
                tokens,
                constraint.accept(tokens, lambda new: self._text_of(self.token_ids + new, tokenizer)),
            )
            self.taken_back += len(offered) - len(tokens)
        end = next((at for at, token in enumerate(tokens) if token in tokenizer.ends), len(tokens))
        self.drawn += tokens[: end + 1]
        self.token_ids += tokens[:end]
        del self.logprobs[len(self.drawn) :]
        if (stopped := self._cut_at_a_stop_string(before, tokenizer)) is not None:
            return self.finish(stopped, "stop")
        text = self._text_of(self.token_ids, tokenizer).rstrip("\ufffd")  # Without part of a character.
        if end < len(tokens) or (constraint and (constraint.is_complete or constraint.is_stuck)):
            return self.finish(text, "stop")
        if len(self.token_ids) >= self.settings.max_tokens:
            return self.finish(text, "length")
        begun = [n for stop in self.settings.stop for n in range(1, len(stop)) if text.endswith(stop[:n])]
        self.text = text[: len(text) - max(begun, default=0)]

    def _cut_at_a_stop_string(self, first_new: int, tokenizer: Tokenizer) -> str | None:
        """If the text holds one: drop its tokens, and return the text before it."""
        if not (stops := self.settings.stop):
            return None

        def decode(count: int | None = None) -> str:
            return self._text_of(self.token_ids[:count], tokenizer)

        text = decode()
        earliest = max(len(decode(self.settings.min_tokens)), self.constraint.uncut(text) if self.constraint else 0)
        if not any(stop in text[earliest:] for stop in stops):
            return None
        # Token by token, so that the result does not depend on how many came at once.
        for count in range(first_new, len(self.token_ids) + 1):
            text = decode(count)
            if places := [text.index(stop, earliest) for stop in stops if stop in text[earliest:]]:
                text = text[: min(places)]
                break
        del self.drawn[count:]
        while count > self.settings.min_tokens and decode(count - 1).startswith(text):
            count -= 1
        del self.token_ids[count:]
        return text


def _laid_out(model: Pretrained, given: Given, heals: bool) -> Prompt:
    if isinstance(given, tuple):
        return Prompt(model.tokenizer.decode_prompt(given), list(given))
    return model.layout.prompt(given, heals)


def make_requests(
    model: Pretrained, asked: Sequence[tuple[Given, Blend]], settings: config.Sampling, top_logprobs: int | None = None
) -> list[Request]:
    """Check and tokenize (prompt, code) pairs. This needs no weights, so a typo is reported at once."""
    seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
    repeats: collections.Counter[tuple[str, str]] = collections.Counter()
    codes, requests = model.codes, []
    prompts = {given: _laid_out(model, given, settings.max_tokens > 0) for given in {given for given, _ in asked}}
    guidance = codes.default_guidance if settings.guidance is None else settings.guidance
    floor = codes.default_plausibility if settings.plausibility is None else settings.plausibility
    may_be_distilled = settings.guidance is None and settings.plausibility is None and top_logprobs is None
    for given, code in asked:
        (prompt, ids, is_healed, stops), blend = prompts[given], codes.weights(code)
        is_rewrite = model.taught.rewrites and isinstance(given, Conversation)  # That is learned under the plain codes.
        is_distilled = may_be_distilled and codes.is_distilled(blend) and not is_rewrite
        strength = 1 if is_distilled or (is_rewrite and settings.guidance is None) else guidance
        min_p = codes.distilled_min_p if is_distilled else 0.0
        rows, plausibility = mixture(blend, strength, codes.baseline), floor if blend and strength > 1 else 0.0
        if not ids and not all(map(codes.window, rows)):
            ids = [model.opening]
        has_form = settings.json_schema or settings.regex
        sampling = dataclasses.replace(settings, stop=settings.stop + stops) if stops and not has_form else settings
        request = Request(
            prompt=prompt,
            control_code=code,
            settings=sampling,
            prompt_ids=ids,
            codes=codes.for_writing if is_distilled else codes,
            mixture=rows,
            plausibility=plausibility,
            min_p=min_p if settings.min_p is None else settings.min_p,
            seed=seed,
            repeat=repeats[prompt, str(code)],
            top_logprobs=top_logprobs,
            is_healed=is_healed,
            constraint=Constraint(model.tokenizer, settings, prompt, is_healed) if settings.is_constrained else None,
        )
        if not settings.max_tokens:
            request.finish("", "length")
        repeats[prompt, str(code)] += 1
        requests.append(request)
    return requests
