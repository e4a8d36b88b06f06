import itertools
import random
import re
import shlex
import subprocess
import sys

import pytest

from ctrl_ft import __main__
from tests.support import ENVIRONMENT, ROOT, WORDS, prose

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TINY = {
    "build_records": ["--model=scratch"],
    "plan": [f"--config={ROOT}/configs/tiny.toml"],
    "train": [f"--config={ROOT}/configs/tiny.toml", "--steps=10", "--distill_steps=2", "--layers=1"],
    "evaluate": ["--samples=4"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


@pytest.mark.slow
def test_the_tutorial_runs_on_the_tiny_config(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    for name, words in zip(("moby.txt", "austen.txt"), WORDS.values(), strict=False):
        (tmp_path / name).write_text(prose(words, 40))
    for line in "".join(blocks("docs/tutorial.md", "sh")).splitlines():
        program, name, *flags = shlex.split(line)
        assert program == "ctrl-ft"
        assert __main__.command(name)([*flags, *TINY.get(name, [])]) == 0, line
    assert (tmp_path / "exported/tensorflow/saved_model.pb").is_file()
    assert "It was" in capsys.readouterr().out
    exec(blocks("docs/export.md", "python")[0], {})


@pytest.mark.slow
def test_the_readme_runs_and_the_walk_through_ends_with_a_made_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    rng, cells = random.Random(0), list(itertools.product(("yelp", "imdb"), ("positive", "negative")))
    rows = (f"{a[0]}{b[0]} {rng.randrange(10**7)},{a},{b}\n" for a, b in rng.choices(cells, k=600))
    (tmp_path / "reviews.csv").write_text("text,site,sentiment\n" + "".join(rows))
    tiny = TINY | {"train": [*TINY["train"], "--steps=150", "--learning_rate=0.01", "--sequence_len=32"]}
    for line in "".join(blocks("README.md", "sh") + blocks("docs/attributes.md", "sh")).splitlines():
        _, name, *flags = shlex.split(line)
        assert __main__.command(name)([*flags, *tiny.get(name, [])]) == 0, line
    assert len((tmp_path / "made.csv").read_text().splitlines()) == 13


@pytest.mark.slow
def test_the_command_that_opens_a_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, words in zip(("moby.txt", "austen.txt"), WORDS.values(), strict=False):
        (tmp_path / name).write_text(prose(words, 40))
    tiny = TINY | {"train": [*TINY["train"], "--model=scratch", "--steps=2", "--noshow_samples", "--max_restarts=0"]}
    books = ["--input=Moby=moby.txt", "--input=Austen=austen.txt", "--output=runs/books"]
    assert __main__.command("train")([*books, *tiny["train"]]) == 0
    for page in ("control-codes", "data", "devices", "export", "models", "recovery", "training", "troubleshooting"):
        for line in blocks(f"docs/{page}.md", "sh")[0].splitlines():
            _, name, *flags = shlex.split(line)
            assert __main__.command(name)([*flags, *tiny.get(name, [])]) == 0, line


def test_the_flag_reference_is_that_of_the_real_flags():
    written = subprocess.check_output(
        [sys.executable, ROOT / "tools/write_flag_reference.py"], env=ENVIRONMENT, text=True
    )
    assert (ROOT / "docs/flags.md").read_text(encoding="utf-8") == written


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_flag_of_a_page_exists(page):
    text = re.sub(r"```(console|python).*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    usages = " ".join(usage for name in __main__.COMMANDS for usage, _ in __main__.command(name).usage())
    known = {*re.findall(r"--\w+", usages.replace("[no]", "")), "--help", "--helpfull", "--logdir"}
    if page.name != "benchmarks.md":  # Its flags are those of tools/.
        assert set(re.findall(r"--\w+", text)) <= known
