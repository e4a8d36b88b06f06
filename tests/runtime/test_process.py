import subprocess
import sys

import pytest

PROGRAM = """
import gc
from ctrl_ft.runtime import process
{}
tensorflow = process.import_tensorflow()
print(gc.isenabled(), any(each is tensorflow.Tensor for each in gc.get_objects()))
"""


@pytest.mark.parametrize(("start", "searched"), [("process.own()", False), ("", True)], ids=["command", "library"])
def test_only_a_command_hides_tensorflow_from_the_garbage_collector(start, searched):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM.format(start)], text=True)
    assert printed.split() == ["True", str(searched)]
