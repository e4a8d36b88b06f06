import ast
import errno
import re
from pathlib import Path

import pytest

import ctrl_ft
from ctrl_ft import api, build_records
from ctrl_ft.messages.flags import flag, flags, spelled_for
from ctrl_ft.settings import config, config_file
from ctrl_ft.storage import files

PACKAGE = Path(ctrl_ft.__file__).parent
OPTIONS = {"config"} | {name for command in (config.BuildRecords, *config_file.COMMANDS) for name in command.names()}
# A string that ends in two dashes is the part of an f-string before a name, as in f"--{name}".
SPELLED_BY_HAND = re.compile(rf"(?<![\w-])(?<!docker run )--((no)?({'|'.join(OPTIONS)})(?![\w-])|$)")


@pytest.mark.parametrize(
    ("name", "value", "for_a_command", "for_python"),
    [
        ("steps", None, "--steps", "steps"),
        ("steps", 0, "--steps 0", "steps=0"),
        ("code_column", "my tag", "--code_column 'my tag'", "code_column='my tag'"),
        ("keep_names", True, "--keep_names", "keep_names=True"),
        ("recompute", False, "--norecompute", "recompute=False"),
    ],
)
def test_an_option_is_spelled_as_its_reader_types_it(name, value, for_a_command, for_python):
    with spelled_for("command"):
        assert flag(name, value) == for_a_command
    with spelled_for("python"):
        assert flag(name, value) == for_python


def test_a_command_keeps_its_flags_within_the_python_functions():
    options = {"method": "lora", "steps": 3}
    with spelled_for("command"), spelled_for("python"):
        assert flags(options) == "--method lora --steps 3"
    with spelled_for("python"):
        assert flags(options) == "method='lora', steps=3"


def test_the_users_own_text_is_quoted_unchanged_even_if_it_looks_like_a_flag():
    text = "x --split 'y"
    with pytest.raises(api.InputError) as refusal:
        api.load("scratch").generate("A", control_code=text)
    assert text in str(refusal.value)


def strings_in_raises(path):
    for statement in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(statement, ast.Raise):
            for node in ast.walk(statement):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield node


def test_no_error_spells_an_option_by_hand():
    by_hand = [
        f"{path.relative_to(PACKAGE)}:{string.lineno}"
        for path in sorted(PACKAGE.rglob("*.py"))
        for string in strings_in_raises(path)
        if SPELLED_BY_HAND.search(string.value)
    ]
    assert not by_hand, f"Use flag() at {', '.join(by_hand)}"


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
