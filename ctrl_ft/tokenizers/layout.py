"""The one layout of a prompt and its answer as token ids. `Codes.window` puts the codes before them.

Training calls `example` and `examples`, and all that writes calls `prompt`. They split a prompt in the same function,
so the ids before an answer are the same when it is taught and when it is asked for.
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


class Example(NamedTuple):
    ids: list[int]
    prompts: Spans  # The stretches that are read and not learned.


class Prompt(NamedTuple):
    text: str
    ids: list[int]
    is_healed: bool = False  # Whether its last space is left out of the ids, for the answer to begin with.
    stops: tuple[str, ...] = ()  # The texts that end an answer to it.


def any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Layout:
    def __init__(self, tokenizer: Tokenizer, form: Form = "conversations", rewrites: bool = False) -> None:
        self._tokenizer, self._form = tokenizer, form
        own = template.REWRITING if rewrites else template.BARE if form == "prompts" else None
        self.template = ChatTemplate(tokenizer.settings, own)
        self.heals = len(tokenizer.spaced) > 1
        self.beginning = "".join(tokenizer.pieces[index] for index in tokenizer.beginning)  # The codes bring it.

        ends = any_of(tokenizer.pieces[index] for index in tokenizer.ends)
        self._end, self._before_an_end = re.compile(ends), re.compile(rf"(?<!\s)(?={ends})")
        reserved = {tokenizer.pieces[index] for index in (*tokenizer.special, *tokenizer.ends)}
        self.reserved = re.compile(any_of(reserved - {template.THINK, template.END_THINK}))  # For the template alone.
        self._turn_ids = functools.lru_cache(4096)(tokenizer.encode_markup)  # Each prompt repeats the turns before it.

    @functools.cached_property
    def calls(self) -> CallForm | None:
        return CallForm.of(self.template, [self._tokenizer.pieces[index] for index in self._tokenizer.ends])

    def prompt(self, given: str | Conversation, heals: bool = True) -> Prompt:
        """A space is part of the word after it, and a model is misled by one that stands alone. So it is healed."""
        if isinstance(given, str):
            is_healed = heals and self.heals and given.endswith(" ")
            text = given[: len(given) - is_healed].removeprefix(self.beginning)
            return Prompt(given, self._tokenizer.encode(text).tolist(), is_healed)
        guarded = given.mapped(self._guarded)
        if given.continues:
            *before, last = guarded.messages
            begun = dataclasses.replace(guarded, messages=[*before, last | {"content": last["content"] + MARK}])
            rendered = "".join(self.template.exchange(begun, len(before))).partition(MARK)[0]
        else:
            rendered = self.template.render(guarded.messages, True, guarded.variables)
        stops = () if self._tokenizer.ends or self._form == "prompts" else ("\nUser:",)
        return self._rendered_prompt(rendered)._replace(stops=stops)

    def example(self, prompt: str, answer: str, end: int | None, continues: bool = False) -> Example:
        """A text, which `continues` if it is a later part of a document. `end` is the token to put after it."""
        asked = self.prompt(prompt) if prompt else Prompt("", [])
        ids = self._tokenizer.encode(" " * asked.is_healed + answer, continues or bool(prompt)).tolist()
        return Example(asked.ids + ids + ([] if end is None else [end]), ((0, len(asked.ids)),) if asked.ids else ())

    def examples(self, conversation: Conversation) -> list[Example]:
        """One for the whole conversation, or more where the template rewrites earlier turns as it goes on."""
        guarded, examples = conversation.mapped(self._guarded), list[Example]()
        self.template.require_a_place_for_everything(guarded)
        for at in guarded.learned:
            prompt, whole = self._exchange(*self.template.exchange(guarded, at))
            goes_on = bool(examples) and prompt[: len(examples[-1].ids)] == examples[-1].ids
            known, prompts = examples.pop() if goes_on else ([], ())
            unlearned = [(len(known), len(prompt))] if len(prompt) > len(known) else []
            examples.append(Example(whole, (*prompts, *unlearned)))
        return examples

    def _exchange(self, rendered: str, answer: str) -> tuple[list[int], list[int]]:
        """The ids of a prompt, and those of the prompt with its answer, up to the token that ends it."""
        prompt, end = self._rendered_prompt(rendered), self._end.search(answer)
        answer = answer[: end.end()] if end else answer
        whole = self._ids(rendered.removeprefix(self.beginning) + answer)
        if whole[: len(prompt.ids)] != prompt.ids:  # A token would lie across the seam, where no model can write it.
            whole = prompt.ids + self._ids(" " * prompt.is_healed + answer, continues=True)
        if not end and self._tokenizer.end_of_text is not None:
            whole = [*whole, self._tokenizer.end_of_text]
        return prompt.ids, whole

    def _guarded(self, text: str) -> str:
        clean = text.replace(_BREAK, "").replace(MARK, "")
        return self.reserved.sub(lambda token: token[0][:1] + _BREAK + token[0][1:], clean)

    def _rendered_prompt(self, rendered: str) -> Prompt:
        text = rendered.removeprefix(self.beginning)
        is_healed = self.heals and text.endswith(" ")
        return Prompt(text.replace(_BREAK, ""), self._ids(text[: len(text) - is_healed]), is_healed)

    def _ids(self, rendered: str, continues: bool = False) -> list[int]:
        turns = (turn for part in rendered.split(_BREAK) for turn in self._before_an_end.split(part) if turn)
        return [index for at, turn in enumerate(turns) for index in self._turn_ids(turn, continues or at > 0)]
