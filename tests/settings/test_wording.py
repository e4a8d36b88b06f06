import errno

import pytest

from ctrl_ft import api, build_records
from ctrl_ft.settings.wording import with_keywords
from ctrl_ft.storage import files


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("Pass --text_column Body --code_column 'my tag'.", "Pass text_column='Body', code_column='my tag'."),
        ("Pass --steps or --epochs, not both.", "Pass steps or epochs, not both."),
        ("--sequence_len 9 is short. Drop --norecompute.", "sequence_len=9 is short. Drop recompute=False."),
        ("It needs --method lora to run.", "It needs method='lora' to run."),
        ("Check that --code_column names the column.", "Check that code_column names the column."),
        ("Run pip install --prefer-binary, or docker run --gpus all.",) * 2,
    ],
)
def test_flags_become_keywords(flags, keywords):
    assert with_keywords(flags) == keywords


def test_python_is_told_keywords_and_the_command_flags(tmp_path, capsys):
    (table := tmp_path / "t.csv").write_text("Body,code\nA fine day.,x\n")
    with pytest.raises(api.InputError, match="Pass text_column='Body'"):
        api.build_records(input=table, model="scratch", output=tmp_path / "r")
    assert build_records.main([f"--input={table}", "--model=scratch", f"--output={tmp_path / 'r'}"]) == 2
    assert "Pass --text_column Body" in capsys.readouterr().err


def test_a_full_disk_is_an_error_of_ours(tmp_path, monkeypatch):
    def write_to_a_full_disk(path, text):
        with open("/dev/full", "w") as file:
            file.write(text)

    monkeypatch.setattr(files, "write_text", write_to_a_full_disk)
    with pytest.raises(api.Error, match=r"No space left.*Nothing that was saved") as caught:
        api.export(model="scratch", format="ctrl_ft", output=tmp_path / "out")
    assert isinstance(caught.value, OSError)
    assert caught.value.errno == errno.ENOSPC
