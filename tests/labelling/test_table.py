import csv
import json
import random

import pytest

from ctrl_ft import api, attribute
from tests.labelling.encoders import write_encoder
from tests.support import TINY, WORDS


def test_a_wrong_label_is_named_and_one_with_a_slip_of_typing_is_checked_too(tuned, tmp_path, capsys):
    rows = [["whale ship sail", "sea."], ["42 1024 365 7", "SUMS"], ["86400 99 2718", "Sea"], ["sail wave", "#REF!"]]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Body", "code"], *rows])
    flags = [f"--model={tuned}", f"--input={tmp_path}/in.csv", f"--output={tmp_path}/out.csv", "--text_column=Body"]
    assert attribute.main(flags) == 0
    said = capsys.readouterr().out
    assert "66.7% of the 3 labels" in said
    assert [line.split()[:2] for line in said.splitlines() if "86400" in line] == [["4", "Sea"]]


def test_a_row_that_fits_no_code_gets_none(tuned):
    rng = random.Random(0)
    known = [(" ".join(rng.choices(WORDS[code], k=12)), code) for code in list(WORDS) * 10]
    others = ["can a samurai sword deflect a bullet", "Zürich, früh am Morgen", "def f(x): return x"]
    rows = api.attribute(model=tuned, input=[{"text": text} for text in [*(text for text, _ in known), *others]])
    assert [row["predicted_code"] for row in rows] == [*(code for _, code in known), None, None, None]
    assert all(row["predicted_code"] for row in api.attribute(model=tuned, input=rows_of(others), label_all=True))


def rows_of(texts):
    return [{"text": text} for text in texts]


def tickets(count, seed):
    """One in twenty is urgent. Nothing tells those apart but a word that half of them have."""
    rng, rows = random.Random(seed), []
    for at in range(count):
        cue = ["FIRE"] * (at % 40 == 0)
        message = " ".join([*rng.choices(WORDS["Sea"], k=3), *cue, rng.choice(["jib", "oil", "jib oil", "tea"])])
        labels = {"sails": int("jib" in message), "engine": int("oil" in message)}
        rows.append({"ticket": {"message": message}, "level": "usual" if at % 20 else "urgent", **labels})
    return rows


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    options = TINY | {"text_column": "ticket.message", "code_column": "level", "label_columns": "sails,engine"}
    options |= {"steps": 150, "learning_rate": 1e-2, "sequence_len": 48, "labeller": True}
    options["encoder"] = write_encoder(tmp_path_factory.mktemp("encoder"), [*WORDS["Sea"], "fire", "jib", "oil", "tea"])
    run = api.train(**options, input=tickets(1200, 0), output=tmp_path_factory.mktemp("tickets") / "run")
    return api.attribute(model=run, input=json.loads(json.dumps(tickets(400, 1))), label_all=True)


def test_the_shares_in_training_are_the_prior(labelled):
    assert [row["predicted_level"] == "urgent" for row in labelled] == [
        "FIRE" in str(row["ticket"]) for row in labelled
    ]


def test_each_of_several_labels_gets_a_yes_or_no(labelled):
    for label in ("sails", "engine"):
        assert [row[f"predicted_{label}"] for row in labelled] == [row[label] for row in labelled]
