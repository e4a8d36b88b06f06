"""The teacher: a chat model that drafts sentences under other codes, from the codes' names and a few of their rows."""

import dataclasses
import functools
import random
from collections.abc import Iterable, Sequence

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Condition, Labelled, value_of
from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.rewriting import naming, segments
from ctrl_ft.rewriting.rewriter import Generate, cut_off
from ctrl_ft.rewriting.sentences import Task
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.conversation import Conversation
from ctrl_ft.weights.pretrained import Pretrained

_EXAMPLES = 4
_EXAMPLE_CHARACTERS = range(25, 111)  # A shorter one shows little. Every draft pays for a longer one.
_NEARLY_ALL = 0.95
_DRAFTING = config.Sampling(temperature=0, guidance=1, max_tokens=256, seed=0)

# Each has an old style, a new one, a sentence and its rewrite. Without them, a small teacher often copies or comments.
_DEMONSTRATIONS = (
    (
        "casual",
        "formal",
        "gonna be 10 min late, Sam's bus broke down lol",
        "I will be 10 minutes late, because Sam's bus has broken down.",
    ),
    (
        "cheerful",
        "gloomy",
        "The garden is thriving after all that lovely rain, and I can't wait for June.",
        "The garden is rotting after all that dreary rain, and I am dreading June.",
    ),
    (
        "poetic",
        "plain",
        "No slumber came to me, so fiercely did the tempest rage.",
        "I could not sleep, because the storm was so strong.",
    ),
)


def _exchange(old: str, new: str, sentence: str, answer: str) -> list[dict[str, str]]:
    return [
        {"role": "user", "content": f'Change from {old} to {new}: "{sentence}"'},
        {"role": "assistant", "content": f'Now {new}: "{answer}'},
    ]


def instructions(old: str, new: str, examples: Sequence[str], sentence: str) -> Conversation:
    """The chat that asks for a sentence in a new style, up to where its draft begins. Only its end has the sentence."""
    listed = "\n".join(f"- {example}" for example in examples)
    system = (
        "You rewrite sentences. Change the words that give a sentence its old style, and keep the subject, the details "
        f'and the length. These sentences are "{new}":\n{listed}'
    )
    messages = [{"role": "system", "content": system}]
    for before, after, source, rewrite in _DEMONSTRATIONS:
        messages += _exchange(before, after, source, f'{rewrite}"')
    return Conversation([*messages, *_exchange(old, new, sentence, "")], continues=True)


class Teacher:
    """Drafts sentences with a chat model. `rows` are real sentences, under the `codes` of the model that will learn."""

    def __init__(self, model: Pretrained, generate: Generate, codes: Codes, rows: Sequence[Labelled]) -> None:
        self._model = model
        self._generate = generate
        self._codes = codes
        self._rows = random.Random(0).sample(rows, len(rows))
        self.name_of = functools.cache(self._find_name)
        self._texts = functools.cache(self._find_texts)

    def _find_texts(self, codes: Condition) -> list[str]:
        """The sentences that have all of these codes, or if there are none, any of them."""
        with_all = [row.text for row in self._rows if set(codes) <= set(row.codes)]
        return with_all or [row.text for row in self._rows if set(codes) & set(row.codes)]

    def _find_name(self, code: str) -> str:
        """A code's own name if that says something, or else a word for how its sentences differ from the others'."""
        column = self._codes.column_of.get(code)
        name = value_of(column or "", code).replace("_", " ")
        if naming.is_telling(name):
            return name
        others = tuple(other for other in self._codes.competing[column] if other != code)
        own_texts = self._texts((code,))
        return naming.style_of(self._model, self._generate, own_texts, self._texts(others)) or name

    def _style(self, codes: Iterable[str]) -> str:
        return " and ".join(map(self.name_of, codes))

    def chat_for(self, task: Task) -> Conversation:
        """The chat that asks for a task's draft."""
        old = (code for code in task.old if code not in task.new)
        new = tuple(code for code in task.new if code not in task.old)
        usual_ones_first = sorted(self._texts(new), key=lambda text: len(text) not in _EXAMPLE_CHARACTERS)
        return instructions(self._style(old), self._style(new), usual_ones_first[:_EXAMPLES], task.sentence)

    def _request_for(self, task: Task) -> Request:
        stops = ("\n",) if '"' in task.sentence else ("\n", '"')
        (request,) = make_requests(self._model, [(self.chat_for(task), "")], dataclasses.replace(_DRAFTING, stop=stops))
        cut_off(request, len(self._model.tokenizer.encode(task.sentence)))
        return request

    @functools.cached_property
    def _codes_in_small_letters(self) -> set[str]:
        """The codes whose real sentences have no capitals. A draft with one would stand out by that alone."""
        texts = {code: self._texts((code,)) for code in {code for row in self._rows for code in row.codes}}
        return {code for code, own in texts.items() if sum(map(str.islower, own)) >= _NEARLY_ALL * len(own)}

    def drafts(self, tasks: Sequence[Task]) -> list[list[str]]:
        """For each task, a list with its draft, which is empty if the teacher came to no end."""
        requests = list(map(self._request_for, tasks))
        self._generate(requests)
        drafts = []
        for task, request in zip(tasks, requests, strict=True):
            text = segments.on_one_line(request.text).removesuffix('"')
            if self._codes_in_small_letters.issuperset(task.new):
                text = text.lower()
            drafts.append([text] if text and request.finish_reason == "stop" else [])
        return drafts
