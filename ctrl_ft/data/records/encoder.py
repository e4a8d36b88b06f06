"""One passage as tokens, with what it teaches a model about layout."""

import array
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.reading.passages import Passage
from ctrl_ft.data.reading.plain_text import END_MARK, START_MARK
from ctrl_ft.messages.errors import InputError
from ctrl_ft.privacy import surrogates
from ctrl_ft.settings import config
from ctrl_ft.text import digests
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.layout import Example, Layout, Spans, any_of
from ctrl_ft.tokenizers.taught import Form, Taught


class Encoded(NamedTuple):
    """One tokenized example of a passage, with what the builder needs to split and count it."""

    codes: Condition
    tokens: bytes  # int32, which crosses between processes much faster than many small arrays.
    prompts: Spans
    unknown_tokens: int
    digest: int
    twin_digest: int
    ends_document: bool
    characters: int
    taught: Taught | None  # None for plain text without special tokens.
    spelled_out: Sequence[str]  # The special tokens in it that stayed text.


def _form_of(passage: Passage) -> Form:
    if passage.conversation:
        return "conversations"
    return "prompts" if passage.prompt else "text"


class Encoder:
    """Tokenizes passages in the layout that the model is trained on. A conversation may give several examples."""

    def __init__(self, tokenizer: Tokenizer, settings: config.Text) -> None:
        self._special = {tokenizer.pieces[index]: index for index in tokenizer.special}
        self._any_special = re.compile(any_of(self._special))
        self._tokenizer = tokenizer.teaching(tokenizer.special if settings.special_tokens else ())
        self._layout = Layout(self._tokenizer)
        self._banned = set(tokenizer.banned)

        self._keeps_marks = settings.document_separator == ""
        self._ends = {END_MARK: tokenizer.end_of_text} | {tokenizer.pieces[index]: index for index in tokenizer.ends}
        self._end_marks = tuple(self._ends)
        self._start_marks = tuple(mark for mark in (START_MARK, self._layout.beginning) if mark)

    def __call__(self, batch: list[Passage]) -> list[Encoded]:
        return [encoded for passage in batch for encoded in self._encoded(passage)]

    def _without_start(self, text: str) -> str:
        """The text without a start mark that was typed before it. The codes bring one, so that would be a second."""
        if self._keeps_marks or not text.startswith(self._start_marks):
            return text
        mark = next(filter(text.startswith, self._start_marks))
        return text.removeprefix(mark)

    def _without_end(self, text: str) -> tuple[str, int | None]:
        """The text without the end marks that were typed after it, and its end token: the first of those, if any."""
        end = self._tokenizer.end_of_text
        if self._keeps_marks:
            return text, end
        stripped = text.rstrip()
        while stripped.endswith(self._end_marks):
            mark = next(filter(stripped.endswith, self._end_marks))
            text = stripped.removesuffix(mark)
            end = self._ends[mark]
            stripped = text.rstrip()
        return text, end

    def _laid_out(self, passage: Passage) -> tuple[list[Example], str]:
        """A passage's examples as token ids, and the user's own text in them."""
        if passage.conversation:
            messages = []
            for message in passage.conversation.messages:
                if message["role"] == "assistant":
                    content, _ = self._without_end(message["content"])
                    message = message | {"content": content}
                messages.append(message)
            conversation = dataclasses.replace(passage.conversation, messages=messages)
            return self._layout.examples(conversation), conversation.text
        text, end = self._without_end(passage.text) if passage.ends_document else (passage.text, None)
        prompt = passage.prompt.removeprefix(self._layout.beginning)
        if not prompt and not passage.continues:
            text = self._without_start(text)
        return [self._layout.example(prompt, text, end, passage.continues)], prompt + text

    def _banned_in_answers(self, example: Example) -> set[int]:
        """The tokens in a conversation's answers that are banned by default. A template puts some in a tool call."""
        ids, prompts = example
        starts = [end for _, end in prompts]
        ends = [*(start for start, _ in prompts[1:]), len(ids)]
        found: set[int] = set()
        for start, end in zip(starts, ends, strict=False):
            found |= self._banned.intersection(ids[start:end])
        return found

    def _special_tokens(self, passage: Passage, examples: list[Example], text: str) -> tuple[set[int], list[str]]:
        """The ids of the special tokens that a passage trains on, and the spellings of those that stay plain text."""
        trained: set[int] = set()
        spelled_out = []
        for token in self._any_special.findall(text):
            index = self._special[token]
            if passage.conversation:
                stays_text = bool(self._layout.reserved.fullmatch(token))
            else:
                stays_text = index in self._tokenizer.special
            if not stays_text:
                trained.add(index)
            elif not (self._keeps_marks and token == END_MARK):
                spelled_out.append(token)
        if passage.conversation:
            for example in examples:
                trained |= self._banned_in_answers(example)
        return trained, spelled_out

    def _encoded(self, passage: Passage) -> Iterator[Encoded]:
        try:
            examples, text = self._laid_out(passage)
        except InputError as error:
            raise InputError(f"{passage.origin}: {error}") from None
        taught = None
        spelled_out: list[str] = []
        if passage.conversation or passage.prompt or self._any_special.search(text):
            tokens, spelled_out = self._special_tokens(passage, examples, text)
            taught = Taught(_form_of(passage), tuple(tokens))
        # Wrapped another way, or with other fake values, it is the same text.
        normalized = " ".join(surrogates.blanked(f"{passage.prompt} {passage.text}").split())
        digest = digests.digest(normalized)
        twin_digest = digests.twin_digest(normalized)
        unknown = self._tokenizer.unknown
        for example in examples:
            is_last = example is examples[-1]  # What belongs to the whole passage is counted once, with its last.
            yield Encoded(
                codes=passage.codes,
                tokens=array.array("i", example.ids).tobytes(),
                prompts=example.prompts,
                unknown_tokens=0 if unknown is None else example.ids.count(unknown),
                digest=digest,
                twin_digest=twin_digest,
                ends_document=passage.ends_document and is_last,
                characters=len(passage.text) if is_last else 0,
                taught=taught,
                spelled_out=spelled_out if is_last else (),
            )
