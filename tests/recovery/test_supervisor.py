"""The supervisor's decisions about a GPU that vanishes. A short script stands in for training on such a card."""

import os
import signal
import subprocess
import sys
import time

import pytest

from ctrl_ft.messages.errors import Error
from ctrl_ft.recovery import supervisor
from ctrl_ft.settings import config
from tests.support import ENVIRONMENT

CHILD = """
import os, sys
if sys.argv[1] == "auto":
    open(os.environ["CTRL_FT_HEARTBEAT"], "w").write("GPU")
sys.exit({"auto": 1, "gpu": 2, "cpu": 0}[sys.argv[1]])
"""


@pytest.fixture
def devices(monkeypatch):
    tried = []

    def command(settings):
        tried.append(settings.device)
        return [sys.executable, "-c", CHILD, settings.device]

    monkeypatch.setattr(supervisor, "_command", command)
    monkeypatch.setattr(supervisor, "_LONGEST_PAUSE", 0)
    return tried


def test_it_never_moves_to_the_cpu_by_itself(devices):
    with pytest.raises(Error, match="cannot find its GPU"):
        supervisor.supervise(config.Train(max_restarts=2))
    assert devices == ["auto", "gpu", "gpu"]


def test_it_moves_to_the_cpu_when_told_that_it_may(devices):
    supervisor.supervise(config.Train(max_restarts=2, cpu_fallback=True))
    assert devices == ["auto", "gpu", "cpu"]


def test_wrong_input_is_not_retried(devices):
    with pytest.raises(Error) as failure:
        supervisor.supervise(config.Train(max_restarts=2, device="gpu"))
    assert (failure.value.exit_status, devices) == (2, ["gpu"])


def test_a_suspend_is_no_hang(tmp_path):
    """Stopping the watcher and its child together is what a suspend does to them, and the clocks run on."""
    script = """
import pathlib, subprocess, sys
from ctrl_ft.recovery.supervisor import watch
path = pathlib.Path(sys.argv[1]); path.touch()
beats = "import os, sys, time\\nfor _ in range(12): time.sleep(0.1); os.utime(sys.argv[1]); print(flush=True)"
sys.exit(watch(subprocess.Popen([sys.executable, "-c", beats, path]), path, 2, lambda: False))
"""
    arguments = [sys.executable, "-c", script, tmp_path / "beat"]
    with subprocess.Popen(arguments, env=ENVIRONMENT, stdout=subprocess.PIPE, start_new_session=True) as watcher:
        for _ in range(5):
            watcher.stdout.readline()
        os.killpg(watcher.pid, signal.SIGSTOP)
        time.sleep(3)
        os.killpg(watcher.pid, signal.SIGCONT)
        assert watcher.wait() == 0
