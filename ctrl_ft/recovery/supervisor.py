"""Train in a child process, and restart it when it crashes or hangs. A lost CUDA context cannot be revived in place."""

import dataclasses
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ctrl_ft.data.reading import sources
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError, Interrupted
from ctrl_ft.recovery import signals
from ctrl_ft.settings import config
from ctrl_ft.storage.text import STDIN

HOPELESS = "hopeless"  # A heartbeat that means: the same would happen again.
_TICK = 0.2
_STARTING_ALLOWANCE = 10  # Loading and compiling take many times as long as a step.
_LONGEST_PAUSE = 300
_STOPPED = "Stopped. Run the same command again to go on from the last checkpoint."


class ChildFailed(Error):
    """The child has printed its own message."""

    def __init__(self, exit_status: int) -> None:
        super().__init__()
        self.exit_status = exit_status


def _command(settings: config.Train) -> list[str]:
    flags = []
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value != field.default and field.name != "max_restarts":
            flags += [f"--{field.name}={item}" for item in (value if isinstance(value, tuple) else [value])]
    return [sys.executable, "-m", "ctrl_ft.train", *flags]


def watch(child: subprocess.Popen[bytes], heartbeat: Path, hang_seconds: float, stop: Callable[[], bool]) -> bool:
    """Wait for the child to end, and tell whether it had to be killed for hanging.

    Silence is counted in our own ticks and not by a clock, so time that the machine spends suspended adds nothing.
    """
    silence, last, asked, started = 0.0, heartbeat.stat().st_mtime_ns, False, False
    while child.poll() is None:
        time.sleep(_TICK)
        if stop() and not asked:
            child.terminate()
            asked = True
        now = heartbeat.stat().st_mtime_ns
        silence, last, started = silence + _TICK if now == last else 0.0, now, started or now != last
        if silence > hang_seconds * (1 if started else _STARTING_ALLOWANCE):
            child.kill()
            child.wait()
            return True
    return False


def supervise(settings: config.Train) -> None:
    if platform.system() == "Windows":
        raise InputError("--max_restarts needs signals that Windows lacks. Drop it, or train inside WSL2.")
    inputs = sources.find((*settings.input, *settings.validation_input), settings)
    if any(source.rows is not None for source in inputs):
        raise InputError(
            "max_restarts trains in another process, which cannot see a table in memory. Use build_records."
        )
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as stdin, signals.stop_requests() as stop:
        heartbeat, restarts = Path(folder, "heartbeat"), 0
        if any(str(source) == STDIN for source in inputs):  # Each start reads it anew.
            shutil.copyfileobj(sys.stdin.buffer, stdin)
        while True:
            heartbeat.write_text("")
            stdin.seek(0)
            with subprocess.Popen(
                _command(settings), stdin=stdin, env={**os.environ, signals.HEARTBEAT: str(heartbeat)}
            ) as child:
                hung = watch(child, heartbeat, settings.hang_seconds, stop)
            status, news = child.returncode, heartbeat.read_text()
            if status == 0:
                return
            if news == "GPU":  # From here on, a missing GPU is a fault, and no reason to take the CPU.
                settings = dataclasses.replace(settings, device="gpu")
            gpu_is_gone = status == InputError.exit_status and restarts > 0 and settings.device == "gpu"
            if not gpu_is_gone and (news == HOPELESS or status in (InputError.exit_status, Interrupted.exit_status)):
                raise ChildFailed(status)
            if stop():
                raise Interrupted(_STOPPED)
            if hung:
                why = f"made no progress for {settings.hang_seconds:g} seconds"
            elif status < 0:
                why = f"was killed by {signal.Signals(-status).name}"
            else:
                why = "cannot find its GPU" if gpu_is_gone else f"crashed with exit status {status}"
            if restarts == settings.max_restarts:
                raise Error(f"Training {why}, and has used its {restarts} restarts. The same command resumes it.")
            if gpu_is_gone and settings.cpu_fallback:
                why += ", so it moves to the CPU"
                settings = dataclasses.replace(settings, device="cpu", gpus=None, precision="auto", all_reduce="auto")
            restarts, pause = restarts + 1, min(2**restarts, _LONGEST_PAUSE)
            console.warn(f"Training {why}. Restart {restarts} of {settings.max_restarts} comes in {pause} s.")
            for _ in range(round(pause / _TICK)):
                if stop():
                    raise Interrupted(_STOPPED)
                time.sleep(_TICK)
