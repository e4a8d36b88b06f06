import json

import pytest

from ctrl_ft import api
from ctrl_ft.storage.journal import Journal
from ctrl_ft.synthesis.samples import Samples
from ctrl_ft.synthesis.table import Table
from tests.data.reading import documents
from tests.tables.shouting import MODEL


def begun(path, *texts):
    samples = Samples(Journal(path, {"seed": 0}))
    samples.add([(("A",), text, None) for text in texts])
    return Table(path, MODEL, {}), samples


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_a_table_grows_with_its_journal_and_one_that_was_changed_meanwhile_is_left_alone(suffix, tmp_path):
    path = tmp_path / f"rows.{suffix}"
    table, samples = begun(path, "=one", "two,\nlines")
    table.catch_up(samples)
    samples.add([(("A",), "three", None)])
    table.catch_up(samples)
    assert documents(path) == {"A": ["=one", "two,\nlines", "three"]}

    other, other_samples = begun(tmp_path / f"other.{suffix}", "=one", "edited", "three")
    other.write(other_samples)
    other.path.replace(path)
    samples.add([(("A",), "four", None)])
    with pytest.raises(api.InputError, match="has been changed"):
        table.catch_up(samples)


def test_a_torn_table_and_a_journal_of_an_earlier_release_go_on(tmp_path):
    path = tmp_path / "rows.csv"
    header = {"format_version": 2, "seed": 0}
    rows = [[["A"], text, None] for text in ("-5", "second")]
    (tmp_path / "rows.csv.journal").write_text(f"{json.dumps(header)}\n{json.dumps(rows)}\n")
    path.write_bytes(b"text,code,labelled_by\r\n'-5,A,model\r\nsec")
    precision = {"precision": "auto"}
    samples = Samples(Journal(path, {"seed": 0} | precision, assumed=precision))
    Table(path, MODEL, {}).catch_up(samples)
    assert documents(path) == {"A": ["-5", "second"]}
