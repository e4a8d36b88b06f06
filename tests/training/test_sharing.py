"""Texts that share the start of a window teach just what they would in windows of their own."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.data.windows.guided import guided_row
from ctrl_ft.data.windows.packing import Packed, Placed
from ctrl_ft.data.windows.window import Window
from ctrl_ft.model.architecture import BlockTraits
from ctrl_ft.model.rope import Rope
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.training.objectives import Distillation
from tests.support import OTHER_TRAITS, built, random_model, texts_in
from tests.training.steps import first_gradients, step_of, take

LENGTH = 32
TEXTS = [(("A",), b"ask: ", b"yes"), (("A",), b"ask? ", b"no"), (("A",), b"", b"ask"), (("Café",), b"", b"ship")]
SLIDING = OTHER_TRAITS | {"blocks": (BlockTraits(Rope(width=6, theta=1000.0), window=4),) * 2}


def packed(codes, texts):
    window, placed = Window(LENGTH), []
    for condition, prompt, answer in texts:
        text, scored = np.int32([*prompt, *answer]), np.arange(len(prompt + answer)) >= len(prompt)
        placed.append(Placed(condition, text, scored, window.add(codes.window(condition), text, scored), 0))
    return Packed(window.row, placed, 0)


@given(
    st.lists(st.tuples(*[st.lists(st.integers(1, 2), min_size=least, max_size=4) for least in (1, 0, 1)]), max_size=5)
)
def test_every_target_sees_its_own_text_and_nothing_else(texts):
    window, expected, found = Window(64), [], []
    for prefix, prompt, answer in texts:
        window.add(prefix, np.int32(prompt + answer), np.arange(len(prompt + answer)) >= len(prompt))
        expected += [(prefix + prompt + answer[:at], token) for at, token in enumerate(answer)]
    row = window.row
    for place in np.flatnonzero(row.weights):
        seen = [at for at in range(place + 1) if row.seen_until[at] > place]
        assert row.positions[seen].tolist() == list(range(len(seen)))
        found.append((row.ids[seen].tolist(), row.targets[place]))
    assert found == expected


@pytest.mark.parametrize(
    ("traits", "recompute", "distils"), [({"layers": 1}, False, False), (SLIDING, True, False), (SLIDING, True, True)]
)
def test_losses_and_gradients_are_those_of_separate_copies(traits, recompute, distils):
    source = random_model(names=("A", "Café", "twin"), **traits)
    codes = dataclasses.replace(source.codes, distilled={"A": source.codes.prefixes["twin"]})
    together, apart = [packed(codes, TEXTS)], [packed(codes, [text]) for text in TEXTS]
    assert sum(map(len, texts_in(together[0].row)[:4])) - 1 > np.flatnonzero(together[0].row.weights)[-1] + 7

    def result(windows):
        model = built(source, method="full", recompute=recompute, only_codes=distils)
        objective = Distillation(model, Recipe(), 64, 100) if distils else None
        options = {"clip_norm": 0, "sequence_len": LENGTH}
        step = step_of(model, options=options, objective=objective, recompute=recompute, by_block=recompute)
        rows = [guided_row(codes, each, Window(LENGTH), 3.0) if distils else each.row for each in windows]
        return take(step, rows), first_gradients(step)

    (figures, found), (expected_figures, expected) = result(together), result(apart)
    assert figures == pytest.approx(expected_figures, rel=1e-5)
    assert figures.tokens == 12
    for name, gradient in expected.items():
        assert np.abs(found[name] - gradient).max() <= 1e-5 * np.abs(gradient).max(), name
