import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ctrl_ft.runtime import program_cache

PROGRAM = """
import gc
from ctrl_ft.runtime import process
{}
tensorflow = process.import_tensorflow()
print(gc.isenabled(), any(each is tensorflow.Tensor for each in gc.get_objects()))
"""


@pytest.mark.parametrize(("start", "searched"), [("process.own()", False), ("", True)], ids=["command", "library"])
@pytest.mark.slow
def test_only_a_command_hides_tensorflow_from_the_garbage_collector(start, searched):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM.format(start)], text=True)
    assert printed.split() == ["True", str(searched)]


@pytest.mark.slow
def test_the_library_prints_no_cuda_error_on_a_cpu():
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    program = "from ctrl_ft import api; api.devices()"
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert "cuInit" not in result.stderr


def test_compiled_programs_are_kept_whole_for_each_set_of_flags(tmp_path, monkeypatch):
    def opened():
        return Path(program_cache.flag().partition("=")[2])

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TF_XLA_FLAGS", raising=False)
    folder = opened()
    for name in ("whole.pb", "cut.pb"):
        (folder / name).write_text("program")
    program_cache.store()
    next(tmp_path.rglob("cut.pb")).write_text("prog")
    assert {path.name: path.read_text() for path in opened().iterdir()} == {"whole.pb": "program"}
    assert not list(tmp_path.rglob("cut.*"))
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_ftz=false")
    assert not list(opened().iterdir())


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("TF_XLA_FLAGS", raising=False)
    folder = Path(program_cache.flag().partition("=")[2])
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    (folder / "new.pb").write_text("program")
    program_cache.store()
    assert program_cache.flag() == ""
