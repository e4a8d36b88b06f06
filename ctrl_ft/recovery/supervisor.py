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
from typing import IO, NamedTuple

from ctrl_ft.data.reading import sources
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError, Interrupted
from ctrl_ft.messages.flags import flag
from ctrl_ft.recovery import signals
from ctrl_ft.settings import config
from ctrl_ft.storage.text import STDIN

HOPELESS = "hopeless"  # A heartbeat that means: the same would happen again.
_TICK = 0.2  # Seconds between looks at the child.
_STARTING_ALLOWANCE = 10  # Loading and compiling take many times as long as a step.
_LONGEST_PAUSE = 300  # Seconds before a restart.
_STOPPED = "Stopped. Run the same command again to go on from the last checkpoint."


class ChildFailed(Error):
    """The child failed in a way that no restart would mend. It has printed its own message."""

    def __init__(self, exit_status: int) -> None:
        super().__init__()
        self.exit_status = exit_status


class _Ending(NamedTuple):
    """How one child ended."""

    status: int  # Minus the signal's number, if one killed it.
    news: str  # Its last heartbeat: the kind of device that it trained on, or `HOPELESS`.
    hung: bool


def _command(settings: config.Train) -> list[str]:
    """The command line that trains with these settings, without a supervisor of its own."""
    arguments = []
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value != field.default and field.name != "max_restarts":
            items = value if isinstance(value, tuple) else [value]
            arguments += [f"--{field.name}={item}" for item in items]
    return [sys.executable, "-m", "ctrl_ft.train", *arguments]


def watch(child: subprocess.Popen[bytes], heartbeat: Path, hang_seconds: float, stop: Callable[[], bool]) -> bool:
    """Wait for the child to end, and return whether it had to be killed for hanging.

    Silence is counted in our own ticks and not by a clock, so time that the machine spends suspended adds nothing.
    """
    last_beat = heartbeat.stat().st_mtime_ns
    silence = 0.0
    allowed_silence = hang_seconds * _STARTING_ALLOWANCE
    was_asked_to_stop = False
    while child.poll() is None:
        time.sleep(_TICK)
        if stop() and not was_asked_to_stop:
            child.terminate()
            was_asked_to_stop = True
        beat = heartbeat.stat().st_mtime_ns
        if beat == last_beat:
            silence += _TICK
        else:
            last_beat = beat
            silence = 0.0
            allowed_silence = hang_seconds
        if silence > allowed_silence:
            child.kill()
            child.wait()
            return True
    return False


def _run_child(settings: config.Train, heartbeat: Path, stdin: IO[bytes], stop: Callable[[], bool]) -> _Ending:
    heartbeat.write_text("")
    stdin.seek(0)
    environment = {**os.environ, signals.HEARTBEAT: str(heartbeat)}
    with subprocess.Popen(_command(settings), stdin=stdin, env=environment) as child:
        hung = watch(child, heartbeat, settings.hang_seconds, stop)
    return _Ending(child.returncode, heartbeat.read_text(), hung)


def _what_happened(ending: _Ending, gpu_is_gone: bool, hang_seconds: float) -> str:
    """Why the child ended, worded to follow "Training"."""
    if ending.hung:
        return f"made no progress for {hang_seconds:g} seconds"
    if ending.status < 0:
        return f"was killed by {signal.Signals(-ending.status).name}"
    if gpu_is_gone:
        return "cannot find its GPU"
    return f"crashed with exit status {ending.status}"


def _sleep(seconds: float, stop: Callable[[], bool]) -> None:
    """Sleep, but raise `Interrupted` as soon as a stop is requested."""
    for _ in range(round(seconds / _TICK)):
        if stop():
            raise Interrupted(_STOPPED)
        time.sleep(_TICK)


def _run_with_restarts(settings: config.Train, heartbeat: Path, stdin: IO[bytes], stop: Callable[[], bool]) -> None:
    restarts = 0
    while True:
        ending = _run_child(settings, heartbeat, stdin, stop)
        if ending.status == 0:
            return
        if ending.news == "GPU":  # From here on, a missing GPU is a fault, and no reason to take the CPU.
            settings = dataclasses.replace(settings, device="gpu")
        gpu_is_gone = ending.status == InputError.exit_status and restarts > 0 and settings.device == "gpu"
        is_final = ending.news == HOPELESS or ending.status in (InputError.exit_status, Interrupted.exit_status)
        if is_final and not gpu_is_gone:
            raise ChildFailed(ending.status)
        if stop():
            raise Interrupted(_STOPPED)
        why = _what_happened(ending, gpu_is_gone, settings.hang_seconds)
        if restarts == settings.max_restarts:
            raise Error(f"Training {why}, and has used its {restarts} restarts. The same command resumes it.")
        if gpu_is_gone and settings.cpu_fallback:
            why += ", so it moves to the CPU"
            settings = dataclasses.replace(settings, device="cpu", gpus=None, precision="auto", all_reduce="auto")
        pause = min(2**restarts, _LONGEST_PAUSE)
        restarts += 1
        console.warn(f"Training {why}. Restart {restarts} of {settings.max_restarts} comes in {pause} s.")
        _sleep(pause, stop)


def supervise(settings: config.Train) -> None:
    """Train in a child process, which is restarted up to `max_restarts` times if it crashes or hangs."""
    if platform.system() == "Windows":
        raise InputError(f"{flag('max_restarts')} needs signals that Windows lacks. Drop it, or train inside WSL2.")
    inputs = sources.find((*settings.input, *settings.validation_input), settings)
    if any(source.rows is not None for source in inputs):
        raise InputError(
            f"{flag('max_restarts')} trains in another process, which cannot see a table in memory. Use build_records."
        )
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as stdin, signals.stop_requests() as stop:
        if any(str(source) == STDIN for source in inputs):  # Each start reads it anew.
            shutil.copyfileobj(sys.stdin.buffer, stdin)
        _run_with_restarts(settings, Path(folder, "heartbeat"), stdin, stop)
