"""A resumed run keeps its plan, since another would round differently."""

import dataclasses

import pytest

from ctrl_ft.families import FAMILIES
from ctrl_ft.planning.planner import Planner
from ctrl_ft.settings import config
from ctrl_ft.training.choosing import plan_for
from tests.training.steps import CPU


def planner(gigabytes, **options):
    placement = dataclasses.replace(CPU, memory=int(gigabytes * 1e9))
    settings = config.Train(optimizer="adamw", **options)
    return Planner(FAMILIES["gpt2"].sized(50257, 1024, 12, 768, 12), settings, placement, 128)


@pytest.fixture(scope="module")
def stored():
    lean = planner(3.6).plan().summary()
    assert lean != planner(64).plan().summary()
    return lean


def test_the_stored_plan_is_kept_though_a_faster_one_would_fit(stored):
    assert plan_for(planner(64), stored).summary() == stored


def test_a_flag_overrides_the_stored_plan(stored, capsys):
    assert plan_for(planner(64, loss_chunk=7), stored).loss_chunk == 7
    assert not capsys.readouterr().err


def test_a_stored_plan_that_no_longer_fits_is_replaced_with_a_warning(stored, capsys):
    assert plan_for(planner(3.6), planner(64).plan().summary()).summary() == stored
    assert "rounds differently" in capsys.readouterr().err
