import json

import pytest

from ctrl_ft import api
from tests.support import ATTRIBUTES, TINY, write_attributes


def settled(run):
    settings = json.loads((run / "run.json").read_text())["settings"]
    return settings["steps"], settings["batch_size"], settings["code_learning_rate"]


@pytest.mark.slow
def test_a_small_table_of_joined_codes_gets_twice_the_steps_of_half_the_batch_and_resumes_so(tmp_path):
    table = write_attributes(tmp_path / "rows.jsonl")
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:100]))
    options = TINY | {"input": table, "code_column": list(ATTRIBUTES), "callbacks": [lambda metrics: True]}
    steps, _, usual_rate = settled(api.train(**options, batch_size=8, output=tmp_path / "given"))
    run = api.train(**options, output=tmp_path / "open")
    *shape, rate = settled(run)
    assert (shape, usual_rate) == ([2 * steps, 4], 3e-3)
    assert rate >= usual_rate
    assert settled(api.train(**options, steps=3 * steps, output=run)) == (3 * steps, 4, rate)
