"""`ctrl-ft export`, from a clone."""

import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
runpy.run_module("ctrl_ft.export", run_name="__main__")
