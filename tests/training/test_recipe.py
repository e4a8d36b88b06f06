"""What a run takes from its text and its base, and that it keeps that."""

import dataclasses
import json
import shutil

import pytest

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.settings import config
from ctrl_ft.training import recipe
from ctrl_ft.weights.opening import open_model
from tests.support import ATTRIBUTES, TINY, WORDS, prose, random_model, with_codes, write_attributes

SEA = WORDS["Sea"]
FAR, NEAR = (SEA, WORDS["Sums"]), (SEA, [*SEA, "ship"])


def records_of(vocabularies, folder, **options):
    texts = {str(n): api.Texts([prose(some, 1, 100 * n + i) for i in range(60)]) for n, some in enumerate(vocabularies)}
    api.build_records(input=texts, model="scratch", output=folder, **options)
    return Records(folder)


@pytest.mark.parametrize("held_out", [0.05, 0])
@pytest.mark.parametrize(("vocabularies", "guidance"), [(FAR, 1.5), (NEAR, 3)])
def test_codes_that_their_words_give_away_get_less_guidance_and_in_rows_no_crossover(
    vocabularies, guidance, held_out, tmp_path
):
    records = records_of(vocabularies, tmp_path / "r", validation_fraction=held_out)
    base = random_model(with_codes=False)
    found = recipe.work_out(records, base, Frequencies(records))
    assert found.guidance == guidance
    assert [recipe.crossover(records, base, found, length) for length in (4096, 8)] == [0.3 * (guidance == 3), 0.5]


@pytest.mark.parametrize(
    ("vocabularies", "rate", "steps_share"),
    [(FAR, 0.4, 1 / 2), (NEAR, 0.4, 4 / 3), (2 * NEAR, 0.2, 4 / 3), (6 * NEAR, 0.1, 4 / 3)],
)
def test_many_codes_are_distilled_at_a_lower_rate_and_subtle_ones_for_longer(vocabularies, rate, steps_share, tmp_path):
    records = records_of(vocabularies, tmp_path / "r")
    found = recipe.work_out(records, random_model(with_codes=False), Frequencies(records))
    assert (found.distill_rate, found.distill_steps_share) == (rate, steps_share)


@pytest.mark.parametrize(("width", "rate"), [(960, 0.4), (1536, 0.24), (2048, 0.08), (4096, 0.08)])
def test_a_wide_model_is_distilled_at_a_lower_rate(width, rate, tmp_path):
    records = records_of(NEAR, tmp_path / "r")
    base = random_model(with_codes=False)
    wide = dataclasses.replace(base, architecture=dataclasses.replace(base.architecture, width=width))
    assert recipe.work_out(records, wide, Frequencies(records)).distill_rate == pytest.approx(rate)


@pytest.mark.parametrize(
    ("text", "emphasis"), [("It cost 3.50, see a.b.", 16), ("Late again! Why?", 0), ("晚了。为何", 0)]
)
def test_only_rows_of_one_sentence_get_an_emphasis_on_their_boundaries(text, emphasis, tmp_path):
    rows = [{"text": f"{n} {text}", "code": "AB"[n % 2]} for n in range(60)]
    api.build_records(input=rows, model="scratch", output=tmp_path / "r")
    records = Records(tmp_path / "r")
    assert recipe.work_out(records, random_model(with_codes=False), Frequencies(records)).boundary_emphasis == emphasis


def test_subtle_codes_keep_their_guidance_when_distinct_ones_are_added(tmp_path):
    base, records = random_model(), records_of(FAR, tmp_path / "r")
    base = dataclasses.replace(base, stored_codes=dataclasses.replace(base.codes, default_guidance=3.0))
    assert with_codes(base, records, 2).codes.default_guidance == 3


def test_several_attributes_get_a_rate_that_follows_the_size_of_their_embeddings_and_fades_in_a_long_run(tmp_path):
    table, base = write_attributes(tmp_path / "rows.jsonl"), random_model(with_codes=False)

    def rate(columns, steps):
        api.build_records(input=table, model="scratch", code_column=columns, output=(folder := tmp_path / f"{steps}"))
        start = with_codes(base, Records(folder), 2)
        return recipe.rates(config.Train(method="full"), Records(folder), start, steps, "adamw")["code_learning_rate"]

    columns = list(ATTRIBUTES)
    assert [rate(columns, steps) for steps in (240, 241, 480, 1000)] == [0.04, 0.04, 0.009, 0.003]  # From 0.15 x 0.25.
    assert rate(columns[:1], 100) == 0.003


def test_only_a_small_table_of_several_columns_gets_smaller_steps_and_more_of_them(tmp_path):
    table, columns = write_attributes(tmp_path / "rows.jsonl"), list(ATTRIBUTES)
    for name, some in {"several": columns, "one": columns[:1]}.items():
        api.build_records(input=table, model="scratch", code_column=some, output=tmp_path / name)
    several, one = Records(tmp_path / "several"), Records(tmp_path / "one")
    cases = (several, 4096), (several, 4), (one, 4096)
    assert [recipe.batch_size(config.Train(), records, length, length) for records, length in cases] == [4, 8, 8]
    assert recipe.batch_size(config.Train(batch_size=8), several, 4096, 4096) == 8
    assert [recipe.steps(config.Train(batch_size=4), records, 200) for records in (several, one)] == [160, 100]


@pytest.mark.slow
def test_the_default_batch_size_gives_the_same_run_and_a_resumed_run_keeps_its_recipe(tmp_path, capsys):
    table = write_attributes(tmp_path / "rows.jsonl")
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:100]))
    options = TINY | {"input": table, "code_column": list(ATTRIBUTES), "callbacks": [lambda metrics: True]}
    runs = [
        api.train(**options, **given, output=tmp_path / name) for name, given in (("a", {"batch_size": 4}), ("b", {}))
    ]
    given, default = (json.loads((run / "run.json").read_text()) for run in runs)
    assert given["settings"] | {"output": ""} == default["settings"] | {"output": ""}
    assert default["recipe"]["distills_on_own_text"]

    default["recipe"]["ending_weight"] = 2.5
    (runs[1] / "run.json").write_text(json.dumps(default))

    def is_killed(metrics):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        api.train(**options | {"callbacks": [is_killed]}, output=runs[1])
    assert json.loads((runs[1] / "run.json").read_text())["recipe"] == default["recipe"]
    capsys.readouterr()
    assert [open_model(str(run)).history["steps"] for run in runs] == [1, 1]
    assert (
        capsys.readouterr().err
        == f"{runs[1]} is not finished, so the model from before it was trained further is used.\n"
    )


@pytest.mark.slow
def test_a_run_that_patience_ended_says_so_and_goes_on_with_more(table, tmp_path, capsys):
    options = TINY | {"input": table, "output": tmp_path / "run", "validate_every": 1, "keep_best": False}
    options |= {"learning_rate": 0, "code_learning_rate": 0}
    api.train(**options, steps=9, patience=1)
    api.train(**options, steps=12, patience=1)
    assert "at step 2. Its validation loss had stopped falling" in capsys.readouterr().err
    assert open_model(str(api.train(**options, steps=12, patience=3))).history["steps"] == 4


def test_a_model_that_is_only_distilled_is_planned_as_its_tuning_held_it(tuned, tmp_path):
    model = shutil.copytree(tuned / "model", tmp_path / "model")
    tuning, distilling = (api.plan(model=model, steps=steps, precision="float32")["parts"] for steps in (9, 0))
    assert distilling.get("optimizer", 0) < tuning["optimizer"] / 10
    stored = json.loads((model / "model.json").read_text())
    stored["history"]["settings"] |= {"method": "lora", "quantize": "int4"}
    (model / "model.json").write_text(json.dumps(stored))
    assert api.plan(model=model, steps=0, precision="float32")["parts"]["weights"] < distilling["weights"] / 3
