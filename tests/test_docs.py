import io
import itertools
import json
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ctrl_ft import __main__
from tests.original import save_checkpoint
from tests.support import ENVIRONMENT, ROOT, WORDS, prose, random_model, write_ctrl_vocabulary

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# What the manual's other commands begin with. They install, need another project, or run these very tests.
OTHER_PROGRAMS = {".", "cd", "export", "hf", "make", "ollama", "pip", "python"}

TINY_BASE = [f"--config={ROOT}/configs/tiny.toml", "--model=scratch", "--family=llama", "--layers=1", "--context=1024"]
TINY = {
    "build_records": ["--model=scratch"],
    "train": ["--steps=4", "--distill_steps=2", "--encoder=none", "--noshow_samples"],
    "generate": ["--max_tokens=32"],
    "synthesize": ["--rows=12"],
    "evaluate": ["--samples=4"],
}
# These runs must learn their text, or they would give no synthetic row and no pair for rewriting.
LONGER_RUNS = {
    "runs/complaints": ["--steps=150", "--learning_rate=0.01", "--sequence_len=32"],
    "runs/reviews": ["--steps=60", "--rewrite_steps=8", "--sequence_len=64", "--distill_steps=0"],
    "runs/pairs": ["--rewrite_steps=2"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def commands(page):
    """The words of each command in a page's `sh` and `console` blocks, in order. In the latter, the rest is output."""
    for language, block in re.findall(r"```(sh|console)\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
        for line in block.splitlines():
            if language == "sh" or line.startswith("$ "):
                words = shlex.split(line.removeprefix("$ "), comments=True)
                yield list(itertools.dropwhile(re.compile(r"[A-Z_]+=").match, words))


def our_commands(page):
    return [words[1:] for words in commands(page) if words[0] == "ctrl-ft"]


def on_the_tiny_config(name, flags):
    """A command's flags, followed by those that override its base, its steps and its sizes."""
    value_of = dict(itertools.pairwise(flags))
    added = TINY.get(name, [])
    if name in ("train", "plan") and not value_of.get("--model", "").startswith("runs/"):
        added = [*TINY_BASE, *added]
    if name == "train" and "--input" not in flags:
        added = [*added, "--steps=0"]  # It only distils.
    if name == "train":
        added = [*added, *LONGER_RUNS.get(value_of["--output"], [])]
    return [*flags, *added]


def run(name, *flags):
    return __main__.command(name)(on_the_tiny_config(name, flags))


def write_inputs(folder):
    """Write each file that the manual's commands read."""
    rng = random.Random(0)
    for name, words in zip(("moby.txt", "austen.txt", "shakespeare.txt"), WORDS.values(), strict=True):
        (folder / name).write_text(prose(words, 40))

    kinds = rng.choices(("booking", "customer service", "late flight", "lost luggage"), k=600)
    complaints = (f"{kind[:2]} {rng.randrange(10**7)},{kind}\n" for kind in kinds)
    (folder / "complaints.csv").write_text("text,code\n" + "".join(complaints))
    (folder / "inbox.csv").write_text("text\nla 1234567\nlo 7654321\n")

    sites = {"yelp": "XL", "imdb": "NS"}
    sentiments = {"positive": "good", "negative": "vile"}
    cells = itertools.product("jam pie cod ale tea rum".split(), sites, sentiments, range(1, 6))
    reviews = (f"{dish} {sentiments[mood]} {sites[site]}.,{site},{mood},{stars}\n" for dish, site, mood, stars in cells)
    (folder / "reviews.csv").write_text("text,site,sentiment,stars\n" + "".join(reviews))

    with (folder / "chats.jsonl").open("w") as file:
        for number, code in enumerate(("brief", "friendly") * 40):
            question = {"role": "user", "content": f"Boat {number}?"}
            answer = {"role": "assistant", "content": f"{code} {number}"}
            print(json.dumps({"code": code, "messages": [question, answer]}), file=file)
    pairs = (f"Boat {number} is gonna be late,Boat {number} will be late.\n" for number in range(40))
    (folder / "pairs.csv").write_text("before,after\n" + "".join(pairs))
    (folder / "questions.csv").write_text("prompt\nBoat 3?\n")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, ctrl_tokenizer):
    """A folder with the manual's inputs, and with the two runs of its first page, which other pages build on."""
    folder = tmp_path_factory.mktemp("manual")
    write_inputs(folder)
    original = random_model("ctrl", ctrl_tokenizer, layers=1, heads=16, with_codes=False)
    save_checkpoint(original, write_ctrl_vocabulary(folder) / "seqlen256_v1.ckpt")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command in our_commands(ROOT / "docs/write-in-a-style.md"):
            if command[0] == "train" and command[-1] in ("runs/complaints", "runs/books"):
                assert run(*command) == 0, command
    return folder


def serve_and_run_the_client(page, flags):
    """Start the server on a free port of this machine, and run the page's Python against it."""
    program = [sys.executable, "-m", "ctrl_ft", "serve", *flags, "--port=0"]
    with subprocess.Popen(program, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if line.startswith("Serving on ")).split()[-1]
            (client,) = blocks(page, "python")
            exec(client.replace("http://127.0.0.1:8000", address), {})
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # openai's completions.create.
@pytest.mark.parametrize("page", list(filter(our_commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_of_a_page_run_on_the_tiny_config(page, prepared, tmp_path, monkeypatch, capsys, request):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Wikipedia The sea\n")))
    for name, *flags in our_commands(page):
        if name == "serve":
            serve_and_run_the_client(page, flags)
            continue
        if "--rewrite" in flags and "--prompt_column" not in flags:
            flags.append(f"--teacher={request.getfixturevalue('teacher')}")
        status = run(name, *flags)
        printed = capsys.readouterr()
        is_a_poor_rewrite = "That rewrite has failed" in printed.err  # The tiny model knows no English.
        assert status == 0 or is_a_poor_rewrite, (name, flags, printed.err)

        value_of = dict(itertools.pairwise(flags))
        if "--output" in flags:
            assert Path(value_of["--output"]).exists()
        if "--prompt" in flags and "--chat" not in flags:
            assert value_of["--prompt"] in printed.out
        if name == "synthesize":
            table = Path(value_of["--output"])
            header_lines = 1 if table.suffix == ".csv" else 0
            assert len(table.read_text().splitlines()) == header_lines + 12
    if page.name == "export.md":
        assert (tmp_path / "exported/tensorflow/saved_model.pb").is_file()
        exec(blocks(page, "python")[0], {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_command_that_is_not_run_is_that_of_another_program(page):
    for program, *_ in commands(page):
        assert program in OTHER_PROGRAMS | {"ctrl-ft", ".venv-oracle/bin/python"}


def test_the_flag_reference_is_that_of_the_real_flags():
    written = subprocess.check_output(
        [sys.executable, ROOT / "tools/write_flag_reference.py"], env=ENVIRONMENT, text=True
    )
    assert (ROOT / "docs/flags.md").read_text(encoding="utf-8") == written


def without_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_of_a_page_leads_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", without_blocks(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_of_a_page_exists(page):
    text = re.sub(r"```(console|python).*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    usages = " ".join(usage for name in __main__.COMMANDS for usage, _ in __main__.command(name).usage())
    known = {*re.findall(r"--\w+", usages.replace("[no]", "")), "--help", "--helpfull", "--logdir"}
    known.add("--private")  # A flag of `hf upload`.
    if page.name != "benchmarks.md":  # Its flags are those of tools/.
        assert set(re.findall(r"--\w+", text)) <= known
