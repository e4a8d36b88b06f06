import numpy as np
import pytest

from ctrl_ft.synthesis.summary import differ_clearly


@pytest.mark.parametrize(
    ("gained", "lost", "is_clear"),
    [(0, 0, False), (0, 4, False), (5, 0, False), (0, 6, True), (9, 1, True), (8, 2, False)],
)
def test_a_change_that_a_fair_coin_gives_one_time_in_twenty_is_within_chance(gained, lost, is_clear):
    before = np.array([False] * gained + [True] * lost + [True, False] * 8)
    after = np.array([True] * gained + [False] * lost + [True, False] * 8)
    assert differ_clearly(before, after) is is_clear
