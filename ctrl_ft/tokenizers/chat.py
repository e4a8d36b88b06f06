"""A conversation as tokens, laid out by the model's own chat template, or by a plain one."""

import datetime
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2.sandbox

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer

PLAIN = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)
_ROLES = {"human": "user", "developer": "system"} | dict.fromkeys(["gpt", "chatgpt", "bot", "model"], "assistant")
# Noncharacters, which Unicode sets aside for a program's own use: around an answer, and inside a user's special token.
_OPEN, _CLOSE, _BREAK = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKS = re.compile(f"[{_OPEN}-{_BREAK}]")
Spans = tuple[tuple[int, int], ...]


class Turn(NamedTuple):
    role: str
    content: str


def is_conversation(value: Sequence[Any]) -> bool:
    keys = (turn.keys() for turn in value[:2] if isinstance(turn, Mapping))
    return any(own >= {"role", "content"} or own >= {"from", "value"} for own in keys)


def read_turns(messages: Sequence[Any]) -> list[Turn]:
    """From OpenAI's `role` and `content`, or ShareGPT's `from` and `value`. Raises ValueError with the fault."""
    turns = []
    for message in messages:
        fields = message if isinstance(message, Mapping) else {}
        role, content = fields.get("role") or fields.get("from"), fields.get("content") or fields.get("value") or ""
        if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise ValueError('has a turn without a role, or that is not text. Write {"role": "user", "content": "..."}')
        turns.append(Turn(_ROLES.get(role.lower(), role.lower()), content))
    return turns


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._settings, self._ids = dict[str, Any](), dict[str, int]()
        if isinstance(tokenizer, HuggingFaceTokenizer):
            self._settings, self._ids = tokenizer.settings, {tokenizer.pieces[i]: i for i in tokenizer.special}
        self._specials = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self.stops = ("\nUser:",) if tokenizer.end_of_text is None else ()  # Without an end token, these end an answer.

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        source = self._settings.get("chat_template") or PLAIN
        if isinstance(source, list):
            source = next((own for own in source if own["name"] == "default"), source[0])["template"]
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # A fixed day, so that the same file always gives the same records.
        names = {"raise_exception": _refuse, "strftime_now": datetime.date(2025, 1, 1).strftime}
        names |= {key: self._settings.get(key, "") for key in ("bos_token", "eos_token", "pad_token")}
        return environment.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "{# #}", source), names)

    def _rendered(self, turns: Sequence[Turn], for_reply: bool) -> str:
        def guarded(text: str) -> str:
            return re.sub(self._specials, lambda found: _BREAK.join(found[0]) + _BREAK, _MARKS.sub("", text))

        messages = [
            {
                "role": guarded(role),
                "content": f"{_OPEN}{guarded(content).strip()}{_CLOSE}" if role == "assistant" else guarded(content),
            }
            for role, content in turns
        ]
        try:
            text = self._template.render(messages=messages, add_generation_prompt=for_reply)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"The model's chat template refuses this conversation: {console.excerpt(str(error), 200)}"
            ) from None
        return text.replace(f" {_OPEN}", f"{_OPEN} ")  # A space belongs to the word after it.

    def encode(self, turns: Sequence[Turn], for_reply: bool = False) -> tuple[list[int], Spans]:
        """The ids, and the spans of them that are not the assistant's. An answer takes in the token that ends it.

        The template's special tokens are real ones, and those that a message spells stay text.
        """
        ids, is_answer, state = list[int](), list[bool](), ""
        for part in filter(None, re.split(f"({self._specials}|{_OPEN}|{_CLOSE})", self._rendered(turns, for_reply))):
            if part in (_OPEN, _CLOSE):
                state = part
                continue
            text = part.replace(_BREAK, "")
            new = [self._ids[part]] if part in self._ids else self._tokenizer.encode(text, bool(ids)).tolist()
            is_ending = state == _CLOSE and (part in self._ids or text.isspace())
            ids += new
            is_answer += [state == _OPEN or is_ending] * len(new)
            if state == _CLOSE and not text.isspace():
                state = ""
        start = len(self._tokenizer.beginning) if tuple(ids[:1]) == self._tokenizer.beginning[:1] else 0
        end = len(ids) if for_reply or True not in is_answer else len(ids) - is_answer[::-1].index(True)
        spans, at = [], 0
        for counts, run in itertools.groupby(is_answer[start:end]):
            before, at = at, at + len(list(run))
            spans += [] if counts else [(before, at)]
        return ids[start:end], tuple(spans)
