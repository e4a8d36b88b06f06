"""Put stand-ins in the place of personal identifiers, before any text becomes a record."""

import collections
import dataclasses
import functools
import random
from collections.abc import Iterable, Iterator

from ctrl_ft.data.reading.passages import Passage
from ctrl_ft.messages import console
from ctrl_ft.privacy import identifiers, personal, phones
from ctrl_ft.privacy.stand_ins import StandIns
from ctrl_ft.storage import json_text
from ctrl_ft.tokenizers.conversation import Conversation

_EXAMPLES = 2  # Of each kind.


def _in_a_conversation(conversation: Conversation, stand_ins: StandIns) -> Conversation:
    """Those of the other turns are replaced in the assistant's too. One that only the assistant gives is a fact."""
    asked = [each if each["role"] == "assistant" else _mapped(stand_ins, each, False) for each in conversation.messages]
    both = [_mapped(stand_ins, each, True) if each["role"] == "assistant" else each for each in asked]
    return dataclasses.replace(conversation, messages=both)


def _mapped(stand_ins: StandIns, message: dict[str, object], only_known: bool) -> dict[str, object]:
    replaced: dict[str, object] = json_text.map_strings(
        functools.partial(stand_ins.applied, only_known=only_known), message
    )
    return replaced


class Anonymizer:
    """The same passages always get the same stand-ins, so records can be built again."""

    def __init__(self) -> None:
        self._rng, self._counts = random.Random(0), collections.Counter[personal.Kind]()
        self._examples = collections.defaultdict[personal.Kind, set[str]](set)

    def __call__(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        stand_ins, context = StandIns(self._rng), ""
        for passage in passages:
            if passage.conversation:
                conversation = _in_a_conversation(passage.conversation, stand_ins)
                passage = passage._replace(text=conversation.text, conversation=conversation)
            else:
                prompt = passage.prompt and stand_ins.applied(passage.prompt)
                text = stand_ins.applied(passage.text, context, only_known=bool(prompt))
                passage = passage._replace(text=text, prompt=prompt) if stand_ins.replaced else passage
            self._count(stand_ins.replaced)
            yield passage
            context = "" if passage.ends_document else passage.text[-phones.CONTEXT :]
            if passage.ends_document:
                stand_ins.forget()

    def _count(self, replaced: list[tuple[personal.Found, str]]) -> None:
        while replaced:
            found, spelled = replaced.pop()
            self._counts[found.kind] += 1
            if len(self._examples[found.kind]) < _EXAMPLES:
                self._examples[found.kind].add(identifiers.masked(spelled))

    def report(self) -> None:
        if self._counts:
            console.say(
                f"Stand-ins replace {self._counts.total():,} personal identifiers. --keep_identifiers keeps them."
            )
        for kind, count in self._counts.most_common():
            console.say(f"  {kind}: {count:,}, such as {' and '.join(sorted(self._examples[kind]))}")
