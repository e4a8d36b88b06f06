"""Find how strongly the distilled codes can steer without dropping a prompt's facts or failing to end a text.

That is measured on held-out rows, as the probability of the real token where an answer repeats a word of its prompt,
and where a text ends. Samples would show the same, but it takes hundreds to tell a few points.
"""

from collections.abc import Sequence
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

_TOKENS = 1024  # Of held-out text, over all codes.
_FEWEST_WINDOWS = 8
_FEWEST_WATCHED = 8  # A regression that fewer tokens would show is not checked.

# The two regressions, worded to follow "leads the model".
_DROPS_FACTS = "to drop what its prompt says"
_RUNS_ON = "to run on"

_Place = tuple[int, int]  # A row, and the place in it at which a token is predicted.


def _held_out(windows: Windows) -> list[Packed]:
    """An equal number of held-out windows for each distilled code. A code with none gives some of its training text."""
    count = max(_FEWEST_WINDOWS, _TOKENS // windows.length)
    codes = windows.records.codes
    names = [name for name in windows.codes.distilled if name in codes][:count]
    held_out = []
    for name in names:
        split = VALIDATION if codes[name].validation_tokens else TRAIN
        held_out += windows.held_out(name, count // len(names), split)
    return held_out


def _is_fact(piece: str, prompt: str, prompts: Sequence[str]) -> bool:
    """Whether a piece of an answer repeats a word of its own prompt. What most prompts hold is only their wording."""
    if not words.split(piece) or piece not in prompt:
        return False
    return 2 * sum(piece in other for other in prompts) <= len(prompts)


def _watched_places(windows: Windows, held_out: Sequence[Packed]) -> dict[str, list[_Place]]:
    """For each regression that can be checked, the places of the tokens whose probability it would lower."""
    decode = windows.tokenizer.decode
    texts = [(row, placed) for row, packed in enumerate(held_out) for placed in packed.texts]
    prompts = [words.folded(decode(placed.text[~placed.scored])) for _, placed in texts]
    watched: dict[str, list[_Place]] = {_DROPS_FACTS: [], _RUNS_ON: []}
    for (row, placed), prompt in zip(texts, prompts, strict=True):
        tokens = placed.text[placed.scored].tolist()
        places = placed.places[placed.scored].tolist()
        for token, place in zip(tokens, places, strict=True):
            piece = words.folded(decode([token])).strip()
            if token in windows.tokenizer.ends:
                watched[_RUNS_ON].append((row, place))
            elif _is_fact(piece, prompt, prompts):
                watched[_DROPS_FACTS].append((row, place))
    return {regression: places for regression, places in watched.items() if len(places) >= _FEWEST_WATCHED}


class RegressionCheck(Validator):
    """Chooses the strongest teacher that does not regress on held-out rows, and rejects a student that does."""

    def __init__(self, phase: Phase, step: Step) -> None:
        self._phase = phase
        self._step = step
        held_out = _held_out(phase.windows)
        self._rows = [guided_row(phase.start.codes, packed, phase.windows.new_window()) for packed in held_out]
        self._watched = _watched_places(phase.windows, held_out)

    def _regressions(self) -> list[str | None]:
        """How each teacher, and last the student, regresses against the plain codes. None for one that does not."""
        recipe = self._phase.resolved.recipe
        found: list[str | None] = [None] * (len(recipe.teacher_guidances) + 1)
        if not self._watched:
            return found
        with console.waiting("Validating"):
            probabilities = self._step.validate(self._rows)
        for regression, places in self._watched.items():
            plain, *steered = np.mean([probabilities[place] for place in places], axis=0)
            for index, probability in enumerate(steered):
                if probability < plain - recipe.tolerated_harm:
                    found[index] = regression
        return found

    def begin(self, progress: Progress) -> None:
        """Choose the teacher's guidance, unless a resumed run already has it."""
        if progress.guidance is not None:
            return
        recipe = self._phase.resolved.recipe
        if not self._watched:  # Long documents have no prompts and few ends, so nothing shows that more is safe.
            progress.guidance = recipe.guidance
            return
        regressions = self._regressions()
        teachers = zip(recipe.teacher_guidances, regressions, strict=False)  # The student's is left over.
        too_strong = {guidance for guidance, regression in teachers if regression}
        progress.guidance = max(set(recipe.teacher_guidances) - too_strong, default=1.0)
        if not regressions[0]:
            return
        if progress.guidance > 1:
            outcome = f"the codes learn a guidance of {progress.guidance:g}, and not {recipe.teacher_guidances[0]:g}"
        else:
            outcome = "nothing is distilled"
        console.say(f"On held-out rows, the strongest steering leads the model {regressions[0]}. So {outcome}.")

    def validate(self, progress: Progress) -> dict[str, Any]:
        """After the last step, reject the distilled codes if they regress. There are no metrics."""
        if progress.step != self._phase.resolved.steps:
            return {}
        regression = self._regressions()[-1]
        if regression:
            console.say(
                f"On held-out rows, the distilled codes lead the model {regression}. So it keeps its plain ones."
            )
            progress.guidance = 1.0
        return {}
