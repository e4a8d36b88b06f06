"""Put fake values in the place of personal identifiers, before any text becomes a record."""

import collections
import dataclasses
import functools
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

from ctrl_ft.data.reading.passages import Passage
from ctrl_ft.data.records import spool
from ctrl_ft.messages import console
from ctrl_ft.privacy import answers, captions, census, identifiers, personal
from ctrl_ft.privacy.kinds import Found, Kind
from ctrl_ft.privacy.surrogates import Surrogates
from ctrl_ft.storage import json_text
from ctrl_ft.tokenizers.conversation import Conversation

_EXAMPLES = 2  # Of each kind.
_LISTED_FACTS = 8
_MOST_PASSAGES = 1000  # Of one document that are held in memory, to be searched together.


class _Facts:
    """Decides which of the identifiers that only an answer gives are facts, such as a help desk's address."""

    def __init__(self) -> None:
        self._survey = answers.Survey()
        self._rows_with = collections.Counter[str]()  # For each key, the answers that have that identifier.

    def count(self, passage: Passage) -> None:
        prompt, answer = passage.exchange()
        if prompt:
            self._survey.add(prompt, answer)
            self._rows_with.update({found.key for found in personal.find(answer)})

    @functools.cached_property
    def _is_support_log(self) -> bool:
        return self._survey.is_support_log()

    def is_a_fact(self, found: Found, passage: Passage) -> bool:
        """It follows the rule for names in answers. A card number never is one."""
        if found.kind == "card number":
            return False
        if self._rows_with[found.key] >= census.threshold(self._survey.count):
            return True
        messages = passage.conversation.messages if passage.conversation else []
        calls = json_text.dumps([message.get("tool_calls") for message in messages])
        if any(each.key == found.key for each in personal.find(calls, known={found.key})):  # They act for the asker.
            return False
        return answers.teaches_facts(*passage.exchange(), self._is_support_log)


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
        self._surrogates = Surrogates(random.Random(0))
        self._counts = collections.Counter[Kind]()
        self._examples = collections.defaultdict[Kind, set[str]](set)
        self._facts = _Facts()
        self._kept: dict[str, str] = {}  # The spelling of each identifier that stays, by its key.

    def _counted(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        """The same passages. From the first answer on they are read twice, since its rule depends on all the others."""
        remaining = iter(passages)
        for passage in remaining:
            if passage.prompt or passage.conversation:
                yield from spool.after_a_first_pass(itertools.chain([passage], remaining), self._facts.count)
            else:
                yield passage

    def __call__(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        context = ""
        for document in _documents(self._counted(passages)):
            last = document[-1]
            if last.conversation:
                conversation = self._in_a_conversation(last, last.conversation)
                yield last._replace(text=conversation.text, conversation=conversation)
            elif last.prompt:
                prompt, text = self._in_a_row(last, [last.prompt, last.text], are_answers=[False, True])
                yield last._replace(prompt=prompt, text=text)
            elif len(document) == 1 and not personal.may_hold_one(last.text):  # Most rows are so.
                yield last
            else:
                yield from self._in_plain_text(document, context)
            context = "" if last.ends_document else last.text[-captions.CONTEXT :]
            if last.ends_document:
                self._surrogates.forget()

    def _in_plain_text(self, passages: list[Passage], context: str) -> list[Passage]:
        """Return neighbouring passages with fake values. `context` is the text before the first."""
        texts = [passage.text for passage in passages]
        contexts = [context] + [text[-captions.CONTEXT :] for text in texts[:-1]]
        found = self._surrogates.find(texts, contexts)
        if not any(found):
            return passages
        texts = self._replace(texts, contexts, found)
        return [passage._replace(text=text) for passage, text in zip(passages, texts, strict=True)]

    def _in_a_conversation(self, row: Passage, conversation: Conversation) -> Conversation:
        messages = [dict(message) for message in conversation.messages]
        fields = [(message, name) for message in messages for name in message if name != "role"]
        texts = [_as_text(message[name]) for message, name in fields]
        are_answers = [message["role"] == "assistant" for message, _ in fields]
        replaced = self._in_a_row(row, texts, are_answers)
        for (message, name), old, new in zip(fields, texts, replaced, strict=True):
            if new != old:
                message[name] = new if isinstance(message[name], str) else json_text.DECODER.decode(new)
        return dataclasses.replace(conversation, messages=messages)

    def _in_a_row(self, row: Passage, texts: list[str], are_answers: list[bool]) -> list[str]:
        """Return the texts of a pair or a conversation with fake values, which are the same in all of them."""
        contexts = [""] * len(texts)
        found = self._surrogates.find(texts, contexts)
        if not any(found):
            return texts
        in_prompts = (its_own for its_own, is_answer in zip(found, are_answers, strict=True) if not is_answer)
        asked = {each.key for its_own in in_prompts for each in its_own}
        to_replace: list[list[Found]] = [[] for _ in texts]
        for text, its_own, replaced in zip(texts, found, to_replace, strict=True):
            for each in its_own:
                if each.key not in asked and self._facts.is_a_fact(each, row):
                    self._kept.setdefault(each.key, text[each.start : each.end])
                else:
                    replaced.append(each)
        return self._replace(texts, contexts, to_replace)

    def _replace(self, texts: list[str], contexts: list[str], found: list[list[Found]]) -> list[str]:
        """Return the texts with fake values in place of what was `found` in each, and count those."""
        for text, its_own in zip(texts, found, strict=True):
            for start, end, kind, _ in its_own:
                self._counts[kind] += 1
                if len(self._examples[kind]) < _EXAMPLES:
                    self._examples[kind].add(identifiers.masked(text[start:end]))
        return self._surrogates.replace(texts, contexts, found)

    def report(self) -> None:
        if self._counts:
            console.say(
                f"Surrogates replace {self._counts.total():,} personal identifiers. --keep_identifiers keeps them."
            )
        for kind, count in self._counts.most_common():
            console.say(f"  {kind}: {count:,}, such as {' and '.join(sorted(self._examples[kind]))}")
        if self._kept:
            kept = console.listing(list(self._kept.values()), _LISTED_FACTS)
            console.say(f"Answers give these identifiers as facts, so they stay and are learned: {kept}.")
