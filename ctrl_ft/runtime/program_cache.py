"""Keep XLA's compiled programs on disk, so that the next run of a model starts without compiling."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import tempfile
import time
from pathlib import Path

_FLAG = "--tf_xla_persistent_cache_directory"
_ROOM_BYTES, _KEPT_SECONDS = 10**8, 30 * 86_400


def flag() -> str:
    """For TF_XLA_FLAGS. It is empty where the user has named a folder, or where a failed write would end a run.

    TensorFlow tells programs apart by their graphs alone, so each processor, release and set of flags has a folder.
    """
    if _FLAG in os.environ.get("TF_XLA_FLAGS", "") or platform.system() != "Linux":
        return ""
    with contextlib.suppress(OSError, RuntimeError, importlib.metadata.PackageNotFoundError):
        features = [
            line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(("flags", "Feat"))
        ]
        about = (
            features[:1],
            len(os.sched_getaffinity(0)),
            importlib.metadata.version("tensorflow"),
            os.getenv("XLA_FLAGS"),
        )
        root = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "ctrl-ft", "programs")
        folder = root / hashlib.sha256(repr(about).encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        for path in root.glob("*/*.pb"):  # A power cut can leave an empty file, which TensorFlow would refuse for ever.
            if not path.stat().st_size or time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()
        with tempfile.TemporaryFile(dir=folder) as probe:  # Only writing shows a quota.
            os.posix_fallocate(probe.fileno(), 0, _ROOM_BYTES)
        return "" if " " in str(folder) else f"{_FLAG}={folder}"
    return ""
