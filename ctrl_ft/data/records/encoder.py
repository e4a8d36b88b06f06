"""One passage as tokens, with what it teaches a model about layout."""

import array
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.reading.passages import Passage
from ctrl_ft.data.reading.plain_text import END_MARK, START_MARK
from ctrl_ft.data.records import split
from ctrl_ft.messages.errors import InputError
from ctrl_ft.privacy import stand_ins
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.layout import Example, Layout, Spans, any_of
from ctrl_ft.tokenizers.taught import Form, Taught


class Encoded(NamedTuple):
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


class Encoder:
    def __init__(self, tokenizer: Tokenizer, settings: config.Text) -> None:
        self._special = {tokenizer.pieces[index]: index for index in tokenizer.special}
        self._any_special = re.compile(any_of(self._special))
        self._tokenizer = tokenizer.teaching(tokenizer.special if settings.special_tokens else ())
        self._layout = Layout(self._tokenizer)
        self._unwritten = set(tokenizer.banned)

        self._keeps_marks = settings.document_separator == ""
        self._ends = {END_MARK: tokenizer.end_of_text} | {tokenizer.pieces[index]: index for index in tokenizer.ends}
        self._end_marks, self._start_marks = (
            tuple(self._ends),
            tuple(filter(None, (START_MARK, self._layout.beginning))),
        )

    def __call__(self, batch: list[Passage]) -> list[Encoded]:
        return [encoded for passage in batch for encoded in self._encoded(passage)]

    def _without_start(self, text: str) -> str:
        """The codes bring the token that begins a text, so one that was typed would be a second."""
        if self._keeps_marks or not text.startswith(self._start_marks):
            return text
        return text.removeprefix(next(filter(text.startswith, self._start_marks)))

    def _without_end(self, text: str) -> tuple[str, int | None]:
        """An end mark that was typed at the end is the end. Returns the text before it, and the token for it."""
        end = self._tokenizer.end_of_text
        while not self._keeps_marks and (bare := text.rstrip()).endswith(self._end_marks):
            mark = next(filter(bare.endswith, self._end_marks))
            text, end = bare.removesuffix(mark), self._ends[mark]
        return text, end

    def _laid_out(self, passage: Passage) -> tuple[list[Example], str]:
        """Its examples, and the user's text in them."""
        if passage.conversation:
            messages = [
                message | {"content": self._without_end(message["content"])[0]}
                if message["role"] == "assistant"
                else message
                for message in passage.conversation.messages
            ]
            conversation = dataclasses.replace(passage.conversation, messages=messages)
            return self._layout.examples(conversation), conversation.text
        text, end = self._without_end(passage.text) if passage.ends_document else (passage.text, None)
        prompt = passage.prompt.removeprefix(self._layout.beginning)
        text = text if prompt or passage.continues else self._without_start(text)
        return [self._layout.example(prompt, text, end, passage.continues)], prompt + text

    def _special_tokens(self, passage: Passage, examples: list[Example], text: str) -> tuple[set[int], list[str]]:
        """The special tokens that it teaches, and those that it spells out."""
        taught, spelled_out = set[int](), []
        for token in self._any_special.findall(text):
            index = self._special[token]
            if self._layout.reserved.fullmatch(token) if passage.conversation else index in self._tokenizer.special:
                spelled_out.append(token)
            else:
                taught.add(index)
        for ids, prompts in examples if passage.conversation else ():  # A template puts them in answers, as in a call.
            ends = [*(start for start, _ in prompts[1:]), len(ids)]
            for (_, start), end in zip(prompts, ends, strict=False):
                taught |= self._unwritten.intersection(ids[start:end])
        return taught, [token for token in spelled_out if not (self._keeps_marks and token == END_MARK)]

    def _encoded(self, passage: Passage) -> Iterator[Encoded]:
        try:
            examples, text = self._laid_out(passage)
        except InputError as error:
            raise InputError(f"{passage.origin}: {error}") from None
        taught, spelled_out = None, list[str]()
        if passage.conversation or passage.prompt or self._any_special.search(text):
            form: Form = "conversations" if passage.conversation else "prompts" if passage.prompt else "text"
            tokens, spelled_out = self._special_tokens(passage, examples, text)
            taught = Taught(form, tuple(tokens))
        # Wrapped another way, or with other stand-ins, it is the same text.
        said = " ".join(stand_ins.blanked(f"{passage.prompt} {passage.text}").split())
        digests = split.digest(said), split.twin_digest(said)
        for example in examples:
            is_last, unknown = example is examples[-1], self._tokenizer.unknown
            yield Encoded(
                passage.codes,
                array.array("i", example.ids).tobytes(),
                example.prompts,
                0 if unknown is None else example.ids.count(unknown),
                *digests,
                passage.ends_document and is_last,
                len(passage.text) * is_last,
                taught,
                spelled_out if is_last else (),
            )
