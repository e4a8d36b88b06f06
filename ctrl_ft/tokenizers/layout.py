"""The one layout of a prompt and its answer as token ids. `Codes.window` puts the codes before them.

Training calls `example` and `examples`, and generation calls `prompt`. They tokenize a prompt in the same function,
so the ids before an answer are the same in training and in use.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from ctrl_ft.tokenizers import template
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.calls import CallForm
from ctrl_ft.tokenizers.conversation import Conversation
from ctrl_ft.tokenizers.taught import Form
from ctrl_ft.tokenizers.template import MARK, ChatTemplate

Spans = tuple[tuple[int, int], ...]
_BREAK = "\ufdd2"  # A noncharacter. It is put inside a special token that a message spells, which so stays text.
_CACHED_TURNS = 4096


class Example(NamedTuple):
    """The token ids of one training example."""

    ids: list[int]
    prompts: Spans  # The (start, end) of each span that is read but left out of the loss.


class Prompt(NamedTuple):
    """A prompt that is ready for generation, as text and as token ids."""

    text: str
    ids: list[int]
    is_healed: bool = False  # Whether its last space is left out of the ids, for the answer to begin with.
    stops: tuple[str, ...] = ()  # The texts that end an answer to it.


def any_of(texts: Iterable[str]) -> str:
    """A regular expression that matches any of these texts, the longest first. Without texts, it never matches."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def _own_template(form: Form, rewrites: bool) -> str | None:
    """The chat template to use in place of the model's, or None to use the model's."""
    if rewrites:
        return template.REWRITING
    return template.BARE if form == "prompts" else None


class Layout:
    """Turns prompts, answers and conversations into token ids, in the same way for training and for generation."""

    def __init__(self, tokenizer: Tokenizer, form: Form = "conversations", rewrites: bool = False) -> None:
        self._tokenizer = tokenizer
        self._form = form
        self.template = ChatTemplate(tokenizer.settings, _own_template(form, rewrites))
        self.heals = len(tokenizer.spaced) > 1
        self.beginning = "".join(tokenizer.pieces[index] for index in tokenizer.beginning)  # The codes bring it.

        ends = any_of(tokenizer.pieces[index] for index in tokenizer.ends)
        self._end = re.compile(ends)
        self._before_an_end = re.compile(rf"(?<!\s)(?={ends})")
        reserved = {tokenizer.pieces[index] for index in (*tokenizer.special, *tokenizer.ends)}
        self.reserved = re.compile(any_of(reserved - {template.THINK, template.END_THINK}))  # For the template alone.
        # Each prompt of a conversation repeats the turns before it.
        self._turn_ids = functools.lru_cache(_CACHED_TURNS)(tokenizer.encode_markup)

    @functools.cached_property
    def calls(self) -> CallForm | None:
        """The syntax of this model's tool calls, or None if its template has none."""
        return CallForm.of(self.template, [self._tokenizer.pieces[index] for index in self._tokenizer.ends])

    def prompt(self, given: str | Conversation, heals: bool = True) -> Prompt:
        """Tokenize a text or a conversation as a prompt for generation.

        A trailing space is left out of the ids, and the answer begins with it (token healing). A space is part of the
        word after it, and one that stands alone misleads a model. `heals=False` keeps the space of a plain text.
        """
        if isinstance(given, str):
            is_healed = heals and self.heals and given.endswith(" ")
            text = given[:-1] if is_healed else given
            ids = self._tokenizer.encode(text.removeprefix(self.beginning))
            return Prompt(given, ids.tolist(), is_healed)
        rendered = self._render(given.mapped(self._escaped))
        stops = () if self._tokenizer.ends or self._form == "prompts" else ("\nUser:",)
        return self._rendered_prompt(rendered)._replace(stops=stops)

    def example(self, prompt: str, answer: str, end: int | None, continues: bool = False) -> Example:
        """Tokenize a plain prompt, which may be empty, and its answer as one training example.

        `end` is the token to put after the answer, if any. Pass `continues` for a later part of a document.
        """
        asked = self.prompt(prompt) if prompt else Prompt("", [])
        if asked.is_healed:
            answer = f" {answer}"
        ids = asked.ids + self._tokenizer.encode(answer, continues or bool(prompt)).tolist()
        if end is not None:
            ids.append(end)
        prompts = ((0, len(asked.ids)),) if asked.ids else ()
        return Example(ids, prompts)

    def examples(self, conversation: Conversation) -> list[Example]:
        """Tokenize a conversation for training.

        That usually gives one example. It gives more where the template rewrites earlier turns as new ones are added.
        """
        escaped = conversation.mapped(self._escaped)
        self.template.require_a_place_for_everything(escaped)
        examples: list[Example] = []
        for index in escaped.learned:
            prompt, whole = self._exchange(*self.template.exchange(escaped, index))
            extends_the_last = bool(examples) and prompt[: len(examples[-1].ids)] == examples[-1].ids
            earlier = examples.pop() if extends_the_last else Example([], ())
            prompts = earlier.prompts
            if len(prompt) > len(earlier.ids):
                prompts += ((len(earlier.ids), len(prompt)),)
            examples.append(Example(whole, prompts))
        return examples

    def _render(self, conversation: Conversation) -> str:
        """The text of a conversation, up to where the model's reply begins."""
        if not conversation.continues:
            return self.template.render(conversation.messages, True, conversation.variables)
        *before, last = conversation.messages
        marked = last | {"content": last["content"] + MARK}
        prompt, answer = self.template.exchange(
            dataclasses.replace(conversation, messages=[*before, marked]), len(before)
        )
        return (prompt + answer).partition(MARK)[0]

    def _exchange(self, rendered: str, answer: str) -> tuple[list[int], list[int]]:
        """The ids of a rendered prompt, and those of the prompt with its answer, up to the token that ends it."""
        prompt = self._rendered_prompt(rendered)
        end = self._end.search(answer)
        if end:
            answer = answer[: end.end()]
        whole = self._ids(rendered.removeprefix(self.beginning) + answer)
        if whole[: len(prompt.ids)] != prompt.ids:
            # A token would span the prompt's end and the answer's start, where no model can generate it.
            if prompt.is_healed:
                answer = f" {answer}"
            whole = prompt.ids + self._ids(answer, continues=True)
        if not end and self._tokenizer.end_of_text is not None:
            whole = [*whole, self._tokenizer.end_of_text]
        return prompt.ids, whole

    def _escaped(self, text: str) -> str:
        """A message's text with `_BREAK` inside each special token that it spells, so that it is encoded as text."""
        clean = text.replace(_BREAK, "").replace(MARK, "")
        return self.reserved.sub(lambda token: token[0][:1] + _BREAK + token[0][1:], clean)

    def _rendered_prompt(self, rendered: str) -> Prompt:
        text = rendered.removeprefix(self.beginning)
        is_healed = self.heals and text.endswith(" ")
        ids = self._ids(text[:-1] if is_healed else text)
        return Prompt(text.replace(_BREAK, ""), ids, is_healed)

    def _ids(self, rendered: str, continues: bool = False) -> list[int]:
        """Encode rendered text turn by turn, so that each turn can be cached. It is also cut at each `_BREAK`."""
        ids: list[int] = []
        for part in rendered.split(_BREAK):
            for turn in self._before_an_end.split(part):
                if turn:
                    ids += self._turn_ids(turn, continues)
                    continues = True
        return ids
