import re

from ctrl_ft.messages import console
from tests.support import wait_until


def test_a_long_wait_is_reported_with_the_time_gone_and_a_short_one_is_not(monkeypatch):
    said = []
    monkeypatch.setattr(console, "say", said.append)
    with console.waiting("Compiling"):
        pass
    assert not said
    monkeypatch.setattr(console, "_FIRST_NOTICE_SECONDS", 0.01)
    with console.waiting("Compiling"):
        wait_until(lambda: len(said) > 1)
    assert all(re.fullmatch(r"Compiling: \d+ s so far\.", line) for line in said)
