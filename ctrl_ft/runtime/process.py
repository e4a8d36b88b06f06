"""Settings that affect the whole process. Only a command applies them, since a library's caller owns its process."""

import contextlib
import ctypes
import functools
import gc
import io
import logging
import os
import platform
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctrl_ft.messages.streams import native_stderr_silenced
from ctrl_ft.runtime import program_cache

# The parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_GAP_BYTES = 2**28  # Left free for small objects, under XLA's scratch space.
_TRIM_SECONDS = 0.2
# Keras imports these if it can, for wrappers that we do not use. That costs seconds and 100 MB.
_UNUSED_BY_KERAS = {"sklearn", "scipy", "pandas", "matplotlib"}
_state = {"owned": False}


def own() -> None:
    """Declare this process a ctrl-ft command, and set up its logging, allocator and signal handlers for that.

    It silences TensorFlow's own log. Set TF_CPP_MIN_LOG_LEVEL=0 to see it.
    """
    _state["owned"] = True
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")  # Its own pool never gives memory back.
    if _is_quiet():
        logging.disable(logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model writes characters that the locale may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    if libc := _glibc():
        libc.mallopt(_M_ARENA_MAX, 1)
    for number in ending_signals():  # So that half-written files are cleaned up.
        signal.signal(number, signal.default_int_handler)


def ending_signals() -> list[signal.Signals]:
    """The signals that ask the process to end: SIGTERM, and SIGHUP unless nohup has told the process to ignore it."""
    signals = [signal.SIGTERM]
    hang_up = getattr(signal, "SIGHUP", None)
    if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN:
        signals.append(hang_up)
    return signals


def is_owned() -> bool:
    """Whether this process is a ctrl-ft command, and not another program that uses the library."""
    return _state["owned"]


def _is_quiet() -> bool:
    return _state["owned"] and os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3"


@contextlib.contextmanager
def _lasting_objects() -> Iterator[None]:
    """Pause the garbage collector, and then exempt all existing objects from it. They live as long as the process."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _has_cuda_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def _preload_nvrtc() -> None:
    """Load pip's copy of NVRTC, without which there is no flash attention.

    cuDNN's wheel looks for it in nvidia/nvrtc, and pip installs it in nvidia/cuda_nvrtc. A library that is already
    loaded is found by its name alone.
    """
    for folder in sys.path:
        for library in sorted(Path(folder).glob("nvidia/cuda_nvrtc/lib/libnvrtc*.so.*")):  # Its builtins come first.
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@contextlib.contextmanager
def _hidden_modules(names: set[str]) -> Iterator[None]:
    """Within the block, importing one of these modules fails, unless it has been imported already."""
    hidden = names - sys.modules.keys()
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@functools.cache
def import_tensorflow() -> Any:
    """Set up the environment, import Keras and TensorFlow, and return the `tensorflow` module.

    Call this before importing any module that imports either of them.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"  # ~/.keras/keras.json may name another.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # So that a GPU has the number that nvidia-smi gives it.
    if _has_cuda_driver():
        _preload_nvrtc()
    elif _state["owned"]:  # With a GPU's programs, the cache is untested.
        os.environ["TF_XLA_FLAGS"] = f"{os.getenv('TF_XLA_FLAGS', '')} {program_cache.flag()}".strip()
    with contextlib.ExitStack() as stack:
        if _is_quiet():  # Its first lines come before it reads the log level.
            stack.enter_context(native_stderr_silenced())
        if _state["owned"]:
            stack.enter_context(_lasting_objects())
            stack.enter_context(_hidden_modules(_UNUSED_BY_KERAS))
        import keras  # noqa: F401
        import tensorflow

    if platform.system() == "Linux" and not _has_cuda_driver():
        with native_stderr_silenced():  # Without a driver, its first look for devices logs an error that is none.
            tensorflow.config.list_physical_devices()
    return tensorflow


def _glibc() -> ctypes.CDLL | None:
    """The C library, if it is glibc and this process is a command, whose allocator we may tune. Otherwise None."""
    return ctypes.CDLL(None) if _state["owned"] and platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(keep: bool) -> None:
    """Make malloc keep freed memory for reuse, or return it to the kernel again. Keeping trades memory for speed.

    XLA on a CPU allocates its scratch space anew at each step, and memory that went back to the kernel in between
    has to be faulted in again, page by page.
    """
    libc = _glibc()
    if not libc:
        return
    libc.mallopt(_M_MMAP_MAX, 0 if keep else 65536)
    libc.mallopt(_M_TRIM_THRESHOLD, -1 if keep else 1 << 27)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    if keep:
        # One small object beyond the scratch space would keep it from being used again, and the heap would hold two.
        # So leave a gap for them, under a block that is never touched and so costs nothing.
        libc.malloc.restype = ctypes.c_void_p
        blocks = libc.malloc(_GAP_BYTES), libc.malloc(_GAP_BYTES)
        libc.free(ctypes.c_void_p(min(blocks)))


def return_freed_memory() -> None:
    """Give the memory that malloc holds unused back to the kernel. It does nothing outside a command."""
    if libc := _glibc():
        libc.malloc_trim(0)


@contextlib.contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Give freed memory back to the kernel several times a second, while the block runs.

    Use it around a call that compiles and then runs. What the compiler has freed would otherwise add to the run's peak.
    """
    done = threading.Event()

    def trim() -> None:
        while not done.wait(_TRIM_SECONDS):
            return_freed_memory()

    threading.Thread(target=trim, daemon=True).start()
    try:
        yield
    finally:
        done.set()
