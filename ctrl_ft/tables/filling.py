"""Fill a table: answer each row's prompt, under its own codes or given ones."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from ctrl_ft.control.conditions import JOIN
from ctrl_ft.data.reading.matching import Needs
from ctrl_ft.inference.requests import Given, Request, make_requests
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.tables.output import Cells
from ctrl_ft.tables.reading import Line
from ctrl_ft.tables.task import Done, Load, Task
from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.conversation import Conversation
from ctrl_ft.weights.pretrained import Pretrained

_FAULT = "generated_fault"
_PROMPT_IS_CUT = "the start of its prompt did not fit in the context"
_TEXT_IS_CUT = "it ran out of tokens"


def _up_to_the_last_question(chat: Conversation) -> Conversation | None:
    """Return a conversation without the answers at its end, or None if it has nothing else."""
    ends = [end for end, message in enumerate(chat.messages, 1) if message["role"] != "assistant"]
    return dataclasses.replace(chat, messages=chat.messages[: ends[-1]]) if ends else None


class Filling(Task):
    title = "Generating"

    def __init__(self, model: Pretrained, settings: config.Generate, load: Load) -> None:
        if settings.prompt is not None or settings.prompts_file or settings.samples > 1 or settings.topn:
            raise InputError(
                f"Each row of {flag('input')} gets one text. "
                f"Drop {flag('prompt')}, {flag('prompts_file')}, {flag('samples')} and {flag('topn')}."
            )
        model.codes.weights(settings.control_code)
        self._model = model
        self._settings = settings
        self._engine = functools.cache(lambda: load(model))
        self.added = {"generated": str, _FAULT: str}
        self.needs = Needs(text=False, codes=settings.control_code is None, prompt=model.taught.form != "text")

    def _code(self, line: Line) -> str | None:
        if self._settings.control_code is not None:
            return self._settings.control_code
        return JOIN.join(line.codes) or None

    def _prompt(self, line: Line) -> Given | None:
        """Return what the model is asked for a row, or None if the row has nothing to answer."""
        document = line.document
        form = self._model.taught.form
        if document.conversation:
            return _up_to_the_last_question(document.conversation)
        if not document.prompt.strip():
            writes_from_nothing = form == "text" and not self._settings.chat and self._code(line) is not None
            return "" if writes_from_nothing else None
        if self._settings.chat or form == "conversations":
            question = {"role": "user", "content": document.prompt}
            return conversation.read([question], system=self._settings.system or "")
        return document.prompt

    def check(self, line: Line) -> None:
        try:
            self._model.codes.weights(self._code(line))
            prompt = self._prompt(line)
            if isinstance(prompt, Conversation):
                self._model.layout.prompt(prompt)
        except InputError as error:
            raise InputError(f"{line.origin}: {error}") from None

    def __call__(self, lines: Sequence[Line], first: int, seed: int) -> list[Cells]:
        prompts = {index: self._prompt(line) for index, line in enumerate(lines)}
        asked = {index: (prompt, self._code(lines[index])) for index, prompt in prompts.items() if prompt is not None}
        sampling = config.Sampling.of(**self._settings.only(config.Sampling) | {"seed": seed})
        requests = make_requests(self._model, list(asked.values()), sampling)
        for index, request in zip(asked, requests, strict=True):
            request.repeat = first + index  # So a row's sample follows from the seed and its number alone.
        self._engine().finish(requests)
        results = [Cells() for _ in lines]
        for index, request in zip(asked, requests, strict=True):
            results[index] = self._cells(request, continues_a_text=isinstance(prompts[index], str))
        return results

    def _has_lost_part_of_its_prompt(self, request: Request) -> bool:
        """Return whether the window had slid past a prompt's start by the time that the last token was sampled."""
        room = self._model.architecture.context - self._model.codes.longest
        return bool(request.prompt) and len(request.prompt_ids) + len(request.sampled_ids) - 1 > room

    def _cells(self, request: Request, continues_a_text: bool) -> Cells:
        """Return a row's new cells, with the notes that `summarize` counts."""
        notes = {
            "cut_prompts": self._has_lost_part_of_its_prompt(request),
            "cut_off": request.finish_reason == "length",
            "invalid": not request.is_valid,
        }
        faults = []
        if notes["cut_prompts"]:
            faults.append(_PROMPT_IS_CUT)
        if notes["cut_off"] and request.fault != _TEXT_IS_CUT:
            faults.append(_TEXT_IS_CUT)
        if request.fault:
            faults.append(request.fault)
        text = request.text if continues_a_text and request.prompt else request.text.strip()
        return {"generated": text, _FAULT: "; ".join(faults) or None, "notes": notes}

    def summarize(self, done: Done) -> dict[str, Any]:
        counts = collections.Counter(without_prompt=0, cut_prompts=0, cut_off=0, invalid=0)
        for _, cells in done:
            counts["without_prompt"] += not cells
            counts.update(cells.get("notes", {}))
        return dict(counts)
