"""Fill a table: answer each row's prompt, under its own codes or given ones."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from ctrl_ft.control.conditions import JOIN
from ctrl_ft.inference.requests import Given, make_requests
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.tables.extending import Done, Load, Task
from ctrl_ft.tables.reading import Line
from ctrl_ft.tables.writing import Cells
from ctrl_ft.tokenizers import conversation
from ctrl_ft.weights.pretrained import Pretrained

_FAULT = "generated_fault"


class Filling(Task):
    title, for_prompts = "Writing", True

    def __init__(self, model: Pretrained, settings: config.Generate, load: Load) -> None:
        if settings.prompt is not None or settings.prompts_file or settings.samples > 1 or settings.topn:
            raise InputError("Each row of --input gets one text. Drop --prompt, --prompts_file, --samples and --topn.")
        model.codes.weights(settings.control_code)
        self._model, self._settings, self._engine = model, settings, functools.cache(lambda: load(model))
        self.added = {"generated": str} | ({_FAULT: str} if settings.is_constrained else {})

    def _code(self, line: Line) -> str | None:
        return JOIN.join(line.codes) or None if self._settings.control_code is None else self._settings.control_code

    def _prompt(self, line: Line) -> Given | None:
        """Of a conversation, what comes before its last answer. None for a row that has nothing to answer."""
        document, settings, form = line.document, self._settings, self._model.taught.form
        if chat := document.conversation:
            asked = [at for at, message in enumerate(chat.messages, 1) if message["role"] != "assistant"]
            return dataclasses.replace(chat, messages=chat.messages[: asked[-1]]) if asked else None
        if not document.prompt.strip():
            return "" if form == "text" and not settings.chat and self._code(line) is not None else None
        if settings.chat or form == "conversations":
            return conversation.read([{"role": "user", "content": document.prompt}], system=settings.system or "")
        return document.prompt

    def check(self, line: Line) -> None:
        try:
            self._model.codes.weights(self._code(line))
            if isinstance(prompt := self._prompt(line), conversation.Conversation):
                self._model.layout.prompt(prompt)
        except InputError as error:
            raise InputError(f"{line.origin}: {error}") from None

    def __call__(self, lines: Sequence[Line], first: int, seed: int) -> list[Cells]:
        """A row's draws follow from the seed and its number, wherever an interruption has cut the batches."""
        asked = {
            at: (prompt, self._code(line))
            for at, line in enumerate(lines)
            if (prompt := self._prompt(line)) is not None
        }
        sampling = config.Sampling.of(**self._settings.only(config.Sampling) | {"seed": seed})
        requests, results = make_requests(self._model, list(asked.values()), sampling), [Cells() for _ in lines]
        for at, request in zip(asked, requests, strict=True):
            request.repeat = first + at
        self._engine().finish(requests)
        for at, request in zip(asked, requests, strict=True):
            text = request.text if isinstance(asked[at][0], str) and request.prompt else request.text.strip()
            results[at] = {"generated": text, _FAULT: request.fault, "is_cut_off": request.finish_reason == "length"}
        return results

    def summarize(self, done: Done) -> dict[str, Any]:
        counts = collections.Counter(without_prompt=0, cut_off=0, invalid=0)
        for _, cells in done:
            counts.update(
                without_prompt=not cells, cut_off=bool(cells.get("is_cut_off")), invalid=bool(cells.get(_FAULT))
            )
        return dict(counts)
