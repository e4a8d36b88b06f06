"""How hard the distilled codes may steer: as hard as they can, and still keep a prompt's facts and end where texts do.

That is measured on held-out rows, as the probability of the real token where an answer repeats a word of its prompt,
and where a text ends. Samples would show the same, but it takes hundreds to tell a few points.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ctrl_ft.data.records.store import TRAIN, VALIDATION
from ctrl_ft.data.windows.guided import guided_row
from ctrl_ft.data.windows.packing import Packed, Windows
from ctrl_ft.messages import console
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.text import words
from ctrl_ft.training.phase import Phase, Validator
from ctrl_ft.training.step import Step

_TOKENS, _FEWEST_WINDOWS = 1024, 8
_FEWEST_WATCHED = 8
_FACTS, _ENDINGS = "to drop what its prompt says", "to run on"


def _held_out(windows: Windows) -> list[Packed]:
    """Windows of the distilled codes, taken in turns. A code with no held-out text gives some of its training text."""
    count, codes = max(_FEWEST_WINDOWS, _TOKENS // windows.length), windows.records.codes
    names = [name for name in windows.codes.distilled if name in codes][:count]
    splits = {name: VALIDATION if codes[name].validation_tokens else TRAIN for name in names}
    return [packed for name in names for packed in windows.held_out(name, count // len(names), splits[name])]


def _watched(windows: Windows, held: Sequence[Packed]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each watched token's harm, with its window and place. What most prompts hold is their wording, and is no fact."""
    texts = [(row, placed) for row, packed in enumerate(held) for placed in packed.texts]
    decode = windows.tokenizer.decode
    prompts = [words.folded(decode(placed.text[~placed.scored])) for _, placed in texts]
    for (row, placed), prompt in zip(texts, prompts, strict=True):
        for token, place in zip(
            placed.text[placed.scored].tolist(), placed.places[placed.scored].tolist(), strict=True
        ):
            piece = words.folded(decode([token])).strip()
            if token in windows.tokenizer.ends:
                yield _ENDINGS, (row, place)
            elif words.split(piece) and piece in prompt and 2 * sum(piece in each for each in prompts) <= len(prompts):
                yield _FACTS, (row, place)


class HarmCheck(Validator):
    def __init__(self, phase: Phase, step: Step) -> None:
        self._phase, self._step, held = phase, step, _held_out(phase.windows)
        self._rows = [guided_row(phase.start.codes, packed, phase.windows.new_window()) for packed in held]
        watched = list(_watched(phase.windows, held))
        places = {harm: [place for each, place in watched if each == harm] for harm in (_FACTS, _ENDINGS)}
        self._places = {harm: some for harm, some in places.items() if len(some) >= _FEWEST_WATCHED}

    def _harms(self) -> list[str | None]:
        """What each teacher would do, and last what the student would, that the plain codes do not."""
        recipe, harms = self._phase.prepared.resolved.recipe, dict[int, str]()
        if self._places:
            with console.waiting("Validating"):
                probabilities = self._step.validate(self._rows)
        for harm, places in self._places.items():
            plain, *others = np.mean([probabilities[place] for place in places], axis=0)
            harms |= {index: harm for index, other in enumerate(others) if other < plain - recipe.tolerated_harm}
        return list(map(harms.get, range(len(recipe.teacher_guidances) + 1)))

    def begin(self, progress: Progress) -> None:
        if progress.guidance is not None:
            return
        recipe = self._phase.resolved.recipe
        if not self._places:  # Long documents have no prompts and few ends, so nothing shows that more is safe.
            progress.guidance = recipe.guidance
            return
        guidances, harms = recipe.teacher_guidances, self._harms()
        harmful = [guidance for guidance, harm in zip(guidances, harms, strict=False) if harm]
        progress.guidance = max(set(guidances).difference(harmful), default=1.0)
        if harms[0]:
            outcome = (
                f"the codes learn a guidance of {progress.guidance:g}"
                if progress.guidance > 1
                else "nothing is distilled"
            )
            console.say(f"On held-out rows, the strongest steering leads the model {harms[0]}. So {outcome}.")

    def validate(self, progress: Progress) -> dict[str, Any]:
        if progress.step == self._phase.resolved.steps and (harm := self._harms()[-1]):
            console.say(f"On held-out rows, the distilled codes lead the model {harm}. So it keeps its plain ones.")
            progress.guidance = 1.0
        return {}
