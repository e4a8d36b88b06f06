import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

from ctrl_ft import __main__, api, attribute, generate
from ctrl_ft.__main__ import COMMANDS
from ctrl_ft.data.records.store import Records
from ctrl_ft.settings import config
from tests.support import ENVIRONMENT, ROOT, contents, run_command

TINY = f"train --config {ROOT}/configs/tiny.toml"
TRAIN = f"{TINY} --output new"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, ctrl_tokenizer, tuned):
    folder = tmp_path_factory.mktemp("mistakes")
    (folder / "model").symlink_to(tuned)
    (folder / "taken").mkdir()
    ctrl_tokenizer.save(folder / "taken")
    for name, text in {
        "a.txt": "whale ship",
        "empty.txt": "",
        "typo.toml": "stepz = 3",
        "broken.toml": "steps =",
    }.items():
        (folder / name).write_text(text)
    api.build_records(input={"A": folder / "a.txt"}, model=folder / "taken", output=folder / "other")
    return folder


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} --input A=missing.txt", "missing.txt does not exist"),
        (f"{TRAIN} --input A=empty.txt", "empty.txt is empty"),
        (f"{TRAIN} --input a.txt", "--input CODE=PATH"),
        (f"{TRAIN} --stepz 3", "Did you mean --steps"),
        (f"{TRAIN} --steps many", "--steps=many"),
        (f"{TRAIN} --steps -1", "at least 0"),
        (f"{TRAIN} --strategy mirror", "Did you mean mirrored"),
        (f"{TRAIN} --memory_limit 8", "such as 8GB"),
        (f"{TRAIN} --sequence_len 999", "Pass 256 or less"),
        (f"{TRAIN} --sequence_len 9", "no room for text"),
        (f"{TRAIN} --records other", "another tokenizer"),
        (f"{TINY} --output taken", "already holds something"),
        (f"{TINY} --model model --output model/model/inside --sequence_len 20", "never written to"),
        ("train --config typo.toml", "Did you mean steps"),
        ("train --config broken.toml", "not valid TOML"),
        ("generate --model model --control_code See --prompt a", "Did you mean Sea"),
        ("generate --model ./nowhere --prompt a", "does not exist"),
        ("generate --model model --prompts_file empty.txt", "is empty"),
        ("generate --model model --prompt It was", "Put quotes"),
        ("generate --prompt a", "Pass --model"),
        ("export --model model --output taken", "already holds something"),
        ("build_records --input A=a.txt --output a.txt/inside", "not a writable folder"),
    ],
    ids=lambda value: value.removeprefix(TRAIN).removeprefix(TINY),
)
def test_a_mistake_ends_with_status_2_and_one_message(folder, command, message, monkeypatch, capsys):
    before, (name, *flags) = contents(folder), command.split()
    monkeypatch.chdir(folder)
    status, printed = __main__.command(name)(flags), capsys.readouterr()
    about_the_text = "First of ", "Surrogates replace ", "  e-mail address: "
    said = [line for line in printed.err.splitlines() if not line.startswith(about_the_text)]
    assert (status, printed.out, len(said)) == (2, "", 1), printed.err
    assert message in printed.err
    assert contents(folder) == before
    assert not (folder / "new").exists()


@pytest.mark.parametrize(
    ("command", "message"), [("trian", "Did you mean train"), (f"{TRAIN} --device gpu", "A GPU was asked for")]
)
def test_a_process_prints_nothing_but_that_message(command, message, tmp_path):
    result = run_command(*command.split(), cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"})
    (said,) = (line for line in result.stderr.splitlines() if not line.startswith("First of "))
    assert (result.returncode, result.stdout, message in said, contents(tmp_path)) == (2, "", True, {})


def test_an_ascii_locale_takes_and_prints_accents(folder, tmp_path):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = run_command(
        "build_records", f"--input=Café={folder}/a.txt", "--model=scratch", f"--output={tmp_path}/r", env=locale
    )
    assert "Caf\\xe9" in result.stdout, result.stderr


def test_help_and_the_api_do_not_wait_for_tensorflow():
    script = f"""
import sys, ctrl_ft.api
from ctrl_ft.__main__ import command
assert not any(command(name)(["--help"]) for name in {COMMANDS})
assert "tensorflow" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--control_code" in result.stdout


def test_flags_override_a_config_and_both_files_may_be_utf16(tuned, tmp_path, capsys):
    (tmp_path / "c.toml").write_text(
        "max_tokens = 3\r\nsamples = 5\r\ncontrol_code = 'Sea'\r\nsteps = 1", encoding="utf-16"
    )
    (tmp_path / "prompts").write_text("café\r\n\r\nship\r\n", encoding="utf-16")
    flags = [
        f"--model={tuned}",
        f"--config={tmp_path}/c.toml",
        f"--prompts_file={tmp_path}/prompts",
        "--samples=7",
        "--samples=2",
        "--json",
    ]
    assert generate.main(flags) == 0
    printed = capsys.readouterr()
    assert "--samples takes one value" in printed.err
    lines = list(map(json.loads, printed.out.splitlines()))
    assert [(line["prompt"], line["control_code"]) for line in lines] == [("café", "Sea")] * 2 + [("ship", "Sea")] * 2
    assert all(len(line["token_ids"]) == 3 for line in lines)

    assert attribute.main([f"--model={tuned}", "--text=whale ship wave", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["codes"][0]["control_code"] == "Sea"


@pytest.mark.slow
def test_a_terminal_gets_a_prompt_and_streamed_text(tuned):
    (expected,) = api.load(tuned, precision="float32").generate("10", "Sums", temperature=0, max_tokens=20)
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "ctrl_ft.generate",
        f"--model={tuned}",
        "--temperature=0",
        "--max_tokens=20",
        "--precision=float32",
    ]
    with subprocess.Popen(command, env=ENVIRONMENT, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.write(ours, b"Sums 10\n\x04")
        assert process.wait(120) == 0
    assert f"> 10{expected.text}\n" in os.read(ours, 10_000).decode().replace("\r", "")


@pytest.mark.slow
def test_the_originals_scripts_run_from_anywhere(folder, tuned, tmp_path):
    def run(script, *flags):
        subprocess.run([sys.executable, ROOT / f"tools/{script}.py", *flags], cwd=tmp_path, check=True)

    run("make_tf_records", f"--text_file={folder}/a.txt", "--control_code=Sea", "--model=scratch", "--output=records")
    assert Records(tmp_path / "records").codes["Sea"].tokens >= len("whale ship")
    run("export_checkpoint", f"--model={tuned}", "--format=ctrl_ft", "--output=model")
    assert api.load(tmp_path / "model").codes == api.load(tuned).codes


def test_a_hint_offers_only_flags_that_are_alike(capsys):
    for flag in ("--steps=a", "--txet=a"):
        assert __main__.command("attribute")([flag]) == 2
    unlike, alike = capsys.readouterr().err.splitlines()
    assert (unlike, "Did you mean --text?" in alike) == ("Error: There is no flag --steps. See --helpfull.", True)


def test_help_shows_the_everyday_flags_and_helpfull_all(capsys):
    def flags(asked):
        assert __main__.command("train")([asked]) == 0
        return set(re.findall(r"^  --(?:\[no\])?(\w+)", capsys.readouterr().out, re.MULTILINE))

    assert len(flags("--help")) == 20
    assert flags("--helpfull") >= set(config.Train.names())


def test_help_into_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([sys.executable, "-m", "ctrl_ft", "train", "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_the_default_run_folder_has_the_whole_name_of_the_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api.fit, "fit", lambda *_: [])
    assert api.train(model="Qwen/Qwen2.5-0.5B", input="A=a.txt").as_posix() == "runs/Qwen2.5-0.5B"


def test_the_default_path_distils_and_every_command_that_it_suggests_runs(tmp_path, monkeypatch, capsys):
    """Only the base is tiny. The suggested code is none of the numbers, which `rewrite` would refuse."""
    monkeypatch.chdir(tmp_path)
    rows = [
        f"{word} {word} by Ann{row},{code},{row % 3}"
        for row, (code, word) in enumerate([("A", "ab"), ("B", "cd")] * 30)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["text,code,size", *rows]))
    base = ["--model=scratch", "--layers=1", "--width=16", "--precision=float32"]
    assert __main__.command("train")([*base, "--input=rows.csv", "--number_column=size"]) == 0
    log = capsys.readouterr().err
    assert "Distilling guidance" in log
    assert "are withheld" in log
    suggested = [shlex.split(line)[1:] for line in log.partition("Next:\n")[2].splitlines()]
    assert [command[:1] + command[3:5] for command in suggested] == [["generate", "--control_code", "B"], ["evaluate"]]
    for name, *arguments in suggested:
        assert __main__.command(name)(arguments) == 0
    assert "Is it safe to share?" in capsys.readouterr().out
