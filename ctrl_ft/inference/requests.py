"""A text to be generated: what was asked for, and what has been generated so far."""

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
    """The log-probability of one token, and those of the likeliest tokens at its position, by id."""

    value: float
    likeliest: dict[int, float]


@dataclass(frozen=True)
class Bias:
    """The logit biases and penalties of OpenAI's API. The penalties count generated tokens, and not the prompt's."""

    by_token: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0


@dataclass(eq=False)
class Request:
    """One sample to generate: its prompt, code and settings, and its result, which an engine fills in."""

    prompt: str
    control_code: Blend
    settings: config.Sampling
    prompt_ids: list[int]
    codes: Codes  # The plain ones, or the distilled ones.
    mixture: dict[Condition, RowWeights]  # The rows of the model that it takes, and the weights of their logits.
    plausibility: float
    min_p: float
    seed: int
    repeat: int  # How many requests for the same prompt and code came before it.
    least_tokens: int = 0  # To generate before it may end, if its code tells its length.
    top_logprobs: int | None = None  # If set, `logprobs` are kept, each with this many of the likeliest tokens.
    is_healed: bool = False  # The prompt's last space is left out of its ids, for the first new token to begin with.
    bias: Bias = field(default_factory=Bias)
    constraint: Constraint | None = None
    token_ids: list[int] = field(default_factory=list)  # The generated tokens.
    sampled_ids: list[int] = field(default_factory=list)  # Those, and the end token or the stop string that ended them.
    taken_back: int = 0  # How many tokens a constraint has rejected after they were sampled.
    logprobs: list[Logprob] = field(default_factory=list)
    text: str = ""  # Only what is certain to stay, so it can be streamed.
    finish_reason: str | None = None
    fault: str | None = None  # Once it is finished: why it does not meet its constraints.

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the generated text together."""
        return len(self.prompt_ids) + len(self.token_ids)

    @property
    def is_valid(self) -> bool:
        return self.fault is None

    def offsets(self) -> list[tuple[int, float, int]]:
        """Return the sparse changes to the next logits, as (token, bias to add, times generated).

        Counts are listed only under a frequency or presence penalty. A token may have several entries.
        """
        biases = list(self.bias.by_token.items())
        if self.constraint:
            biases += self.constraint.biases()
        entries = [(token, value, 0) for token, value in biases]
        if self.bias.frequency_penalty or self.bias.presence_penalty:
            entries += [(token, 0, count) for token, count in collections.Counter(self.token_ids).items()]
        return entries

    def ids_from(self, start: int) -> list[int]:
        """Return the prompt's ids followed by the generated ones, without the first `start` of them."""
        return self.prompt_ids[start:] + self.token_ids[max(0, start - len(self.prompt_ids)) :]

    def _text_of(self, ids: list[int], tokenizer: Tokenizer) -> str:
        """Decode generated ids. After token healing, their first space is the prompt's, and is left out."""
        text = tokenizer.decode(ids, self.prompt)
        return text[1:] if self.is_healed else text

    def finish(self, text: str, reason: str) -> None:
        """End the request with its final text, and check it against any constraints.

        An invalid sample never has the reason "stop". The reason is set last, since other threads watch it.
        """
        self.fault = self.constraint.fault(text, reason) if self.constraint else None
        self.text = text
        self.finish_reason = "content_filter" if self.fault and reason == "stop" else reason

    def cancel(self) -> None:
        """Mark the request as cancelled, unless it has finished. The scheduler drops it at its next step."""
        if not self.finish_reason:
            self.finish_reason = "cancelled"

    def extend(self, tokens: list[int], tokenizer: Tokenizer) -> None:
        """Append newly sampled tokens, as far as any constraint accepts them. Finish the request if they end it."""
        first_new = len(self.token_ids)
        constraint = self.constraint
        if constraint:
            accepted = constraint.accept(tokens, lambda new: self._text_of(self.token_ids + new, tokenizer))
            self.taken_back += len(tokens) - len(accepted)
            tokens = accepted
        end = next((at for at, token in enumerate(tokens) if token in tokenizer.ends), len(tokens))
        self.sampled_ids += tokens[: end + 1]
        self.token_ids += tokens[:end]
        del self.logprobs[len(self.sampled_ids) :]

        before_the_stop = self._cut_at_a_stop_string(first_new, tokenizer)
        if before_the_stop is not None:
            self.finish(before_the_stop, "stop")
            return
        text = self._text_of(self.token_ids, tokenizer).rstrip("\ufffd")  # Without part of a character.
        has_an_end_token = end < len(tokens)
        cannot_go_on = constraint is not None and (constraint.is_complete or constraint.is_stuck)
        if has_an_end_token or cannot_go_on:
            self.finish(text, "stop")
        elif len(self.token_ids) >= self.settings.max_tokens:
            self.finish(text, "length")
        else:
            self.text = _without_a_partial_stop(text, self.settings.stop)

    def _cut_at_a_stop_string(self, first_new: int, tokenizer: Tokenizer) -> str | None:
        """If the text now holds a stop string, drop its tokens and return the text before it. Otherwise return None."""
        stops = self.settings.stop
        if not stops:
            return None

        def decode(count: int | None = None) -> str:
            return self._text_of(self.token_ids[:count], tokenizer)

        text = decode()
        earliest = len(decode(self.settings.min_tokens))
        if self.constraint:
            earliest = max(earliest, self.constraint.protected_length(text))
        if not any(stop in text[earliest:] for stop in stops):
            return None
        # Token by token, so that the result does not depend on how many came at once.
        for count in range(first_new, len(self.token_ids) + 1):
            text = decode(count)
            positions = [text.index(stop, earliest) for stop in stops if stop in text[earliest:]]
            if positions:
                text = text[: min(positions)]
                break
        del self.sampled_ids[count:]
        while count > self.settings.min_tokens and decode(count - 1).startswith(text):
            count -= 1
        del self.token_ids[count:]
        return text


def _without_a_partial_stop(text: str, stops: Sequence[str]) -> str:
    """Remove the longest ending of `text` that could still grow into a stop string."""
    held_back = 0
    for stop in stops:
        for length in range(1, len(stop)):
            if text.endswith(stop[:length]):
                held_back = max(held_back, length)
    return text[: len(text) - held_back]


def _tokenized(model: Pretrained, given: Given, heals: bool) -> Prompt:
    """Return a prompt's text and ids, whether it was given as text, as messages or as ids."""
    if isinstance(given, tuple):
        return Prompt(model.tokenizer.decode_prompt(given), list(given))
    return model.layout.prompt(given, heals)


class _Steering(NamedTuple):
    """The fields of a `Request` that say how its code steers it."""

    codes: Codes
    mixture: dict[Condition, RowWeights]
    plausibility: float
    min_p: float


def _steering(model: Pretrained, given: Given, code: Blend, settings: config.Sampling, has_logprobs: bool) -> _Steering:
    """Choose between distilled codes and guidance for one request, and fill in the defaults that follow from that."""
    codes = model.codes
    blend = codes.weights(code)
    is_rewrite = model.taught.rewrites and isinstance(given, Conversation)  # That is learned under the plain codes.
    has_default_steering = settings.guidance is None and settings.plausibility is None
    is_distilled = has_default_steering and not has_logprobs and codes.is_distilled(blend) and not is_rewrite

    if settings.guidance is not None:
        guidance = settings.guidance
    elif is_distilled or is_rewrite:
        guidance = 1
    else:
        guidance = codes.default_guidance

    plausibility = 0.0
    if blend and guidance > 1:
        plausibility = codes.default_plausibility if settings.plausibility is None else settings.plausibility
    default_min_p = codes.distilled_min_p if is_distilled else 0.0
    return _Steering(
        codes=codes.for_generation if is_distilled else codes,
        mixture=mixture(blend, guidance, codes.baseline),
        plausibility=plausibility,
        min_p=default_min_p if settings.min_p is None else settings.min_p,
    )


def _with_stops(settings: config.Sampling, stops: tuple[str, ...]) -> config.Sampling:
    """Add a prompt's own stop strings to the settings, unless a schema or a regex decides where the text ends."""
    if not stops or settings.json_schema or settings.regex:
        return settings
    return dataclasses.replace(settings, stop=settings.stop + stops)


def _least_tokens(model: Pretrained, code: Blend, prompt_tokens: int, settings: config.Sampling) -> int:
    """The tokens that a sample lacks for the length that its code asks for. Constraints decide a length themselves."""
    least = model.codes.least_tokens
    if not least or settings.is_constrained:
        return 0
    blend = model.codes.weights(code)
    wanted = sum(weight * least.get(name, 0) for condition, weight in blend.items() for name in condition)
    written = prompt_tokens if model.taught.form == "text" else 0
    return min(max(round(wanted) - written, 0), settings.max_tokens)


def make_requests(
    model: Pretrained, asked: Sequence[tuple[Given, Blend]], settings: config.Sampling, top_logprobs: int | None = None
) -> list[Request]:
    """Check and tokenize (prompt, code) pairs, and return a `Request` for each.

    This needs no weights, so a typo is reported at once.
    """
    seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
    distinct = {given for given, _ in asked}
    prompts = {given: _tokenized(model, given, heals=settings.max_tokens > 0) for given in distinct}
    repeats: collections.Counter[tuple[str, str]] = collections.Counter()
    requests = []
    for given, code in asked:
        prompt, ids, is_healed, stops = prompts[given]
        steering = _steering(model, given, code, settings, has_logprobs=top_logprobs is not None)
        if not ids and not all(map(model.codes.window, steering.mixture)):  # Some row would have no token at all.
            ids = [model.opening]
        request = Request(
            prompt=prompt,
            control_code=code,
            settings=_with_stops(settings, stops),
            prompt_ids=ids,
            codes=steering.codes,
            mixture=steering.mixture,
            plausibility=steering.plausibility,
            min_p=steering.min_p,
            seed=seed,
            repeat=repeats[prompt, str(code)],
            least_tokens=_least_tokens(model, code, len(ids), settings),
            top_logprobs=top_logprobs,
            is_healed=is_healed,
            constraint=Constraint(model.tokenizer, settings, prompt, is_healed) if settings.is_constrained else None,
        )
        if not settings.max_tokens:
            request.finish("", "length")
        repeats[prompt, str(code)] += 1
        requests.append(request)
    return requests
