"""Put fake values in the place of personal identifiers, before any text becomes a record."""

import collections
import dataclasses
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ctrl_ft.data.reading.passages import Passage
from ctrl_ft.messages import console
from ctrl_ft.privacy import captions, identifiers, personal
from ctrl_ft.privacy.kinds import Found, Kind
from ctrl_ft.privacy.stand_ins import StandIns
from ctrl_ft.storage import json_text
from ctrl_ft.tokenizers.conversation import Conversation

_EXAMPLES = 2  # Of each kind.
_MOST_PASSAGES = 1000  # Of one document that are held in memory, to be searched together.


def _stays(found: Found) -> bool:
    """Whether an identifier that only the answers of a row have is trained on as it is.

    It may be a fact that is being taught, such as a help desk's address. A card number never is.
    """
    return found.kind != "card number"


def _to_replace(found: Sequence[list[Found]], are_answers: Sequence[bool]) -> list[list[Found]]:
    """Return the identifiers of each text of a row, without those that stay."""
    asked = {
        each.key for its_own, is_answer in zip(found, are_answers, strict=True) if not is_answer for each in its_own
    }
    return [[each for each in its_own if each.key in asked or not _stays(each)] for its_own in found]


def _documents(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Yield the passages of each document together. A very long document comes in several parts."""
    document: list[Passage] = []
    for passage in passages:
        document.append(passage)
        if passage.ends_document or len(document) >= _MOST_PASSAGES:
            yield document
            document = []
    if document:
        yield document


def _as_text(value: Any) -> str:
    """Return a field of a message as text. Tool calls become JSON, in which a key can say what its number is."""
    return value if isinstance(value, str) else json_text.dumps(value)


class Anonymizer:
    """The same passages always get the same fake values, so records can be built again."""

    def __init__(self) -> None:
        self._stand_ins = StandIns(random.Random(0))
        self._counts = collections.Counter[Kind]()
        self._examples = collections.defaultdict[Kind, set[str]](set)

    def __call__(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        context = ""
        for document in _documents(passages):
            last = document[-1]
            if last.conversation:
                conversation = self._in_a_conversation(last.conversation)
                yield last._replace(text=conversation.text, conversation=conversation)
            elif last.prompt:
                prompt, text = self._in_a_row([last.prompt, last.text], are_answers=[False, True])
                yield last._replace(prompt=prompt, text=text)
            elif len(document) == 1 and not personal.may_hold_one(last.text):  # Most rows are so.
                yield last
            else:
                yield from self._in_plain_text(document, context)
            context = "" if last.ends_document else last.text[-captions.CONTEXT :]
            if last.ends_document:
                self._stand_ins.forget()

    def _in_plain_text(self, passages: list[Passage], context: str) -> list[Passage]:
        """Return neighbouring passages with fake values. `context` is the text before the first."""
        texts = [passage.text for passage in passages]
        contexts = [context] + [text[-captions.CONTEXT :] for text in texts[:-1]]
        found = self._stand_ins.find(texts, contexts)
        if not any(found):
            return passages
        texts = self._replace(texts, contexts, found)
        return [passage._replace(text=text) for passage, text in zip(passages, texts, strict=True)]

    def _in_a_conversation(self, conversation: Conversation) -> Conversation:
        messages = [dict(message) for message in conversation.messages]
        fields = [(message, name) for message in messages for name in message if name != "role"]
        texts = [_as_text(message[name]) for message, name in fields]
        replaced = self._in_a_row(texts, are_answers=[message["role"] == "assistant" for message, _ in fields])
        for (message, name), old, new in zip(fields, texts, replaced, strict=True):
            if new != old:
                message[name] = new if isinstance(message[name], str) else json_text.DECODER.decode(new)
        return dataclasses.replace(conversation, messages=messages)

    def _in_a_row(self, texts: list[str], are_answers: list[bool]) -> list[str]:
        """Return the texts of a pair or a conversation with fake values, which are the same in all of them."""
        contexts = [""] * len(texts)
        found = self._stand_ins.find(texts, contexts)
        if not any(found):
            return texts
        return self._replace(texts, contexts, _to_replace(found, are_answers))

    def _replace(self, texts: list[str], contexts: list[str], found: list[list[Found]]) -> list[str]:
        """Return the texts with fake values in place of what was `found` in each, and count those."""
        for text, its_own in zip(texts, found, strict=True):
            for start, end, kind, _ in its_own:
                self._counts[kind] += 1
                if len(self._examples[kind]) < _EXAMPLES:
                    self._examples[kind].add(identifiers.masked(text[start:end]))
        return self._stand_ins.replace(texts, contexts, found)

    def report(self) -> None:
        if self._counts:
            console.say(
                f"Stand-ins replace {self._counts.total():,} personal identifiers. --keep_identifiers keeps them."
            )
        for kind, count in self._counts.most_common():
            console.say(f"  {kind}: {count:,}, such as {' and '.join(sorted(self._examples[kind]))}")
