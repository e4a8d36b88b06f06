import dataclasses
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.guided import GuidedBatch, guided_rows
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.training.objectives import Distillation
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.opening import open_model
from tests.support import (
    ATTRIBUTES,
    TINY,
    WORDS,
    built,
    log_softmax,
    metrics,
    prose,
    random_model,
    reference_logits,
    resolved_run,
    texts_in,
    write_attributes,
)

OPTIONS = {"precision": "float32", "sequence_len": 32, "batch_size": 32, "checkpoint_every": 40, "show_samples": False}


@pytest.fixture(scope="module")
def tuned(tuned, tmp_path_factory):
    """With a default guidance of 2.5, which is then the teacher's. At 1.5, the plain codes have little to learn."""
    run = shutil.copytree(tuned, tmp_path_factory.mktemp("guided") / "run")
    stored = json.loads((run / "model/model.json").read_text())
    stored["codes"]["default_guidance"] = 2.5
    (run / "model/model.json").write_text(json.dumps(stored))
    return run


@pytest.fixture(scope="module")
def distilled(tuned, tmp_path_factory):
    """Added to an older run."""
    return api.train(**OPTIONS, model=tuned, distill_steps=60, output=tmp_path_factory.mktemp("distilled") / "run")


def phase_of(run):
    (phase,) = (run / "distilling").iterdir()
    return phase


def test_the_loss_is_the_divergence_from_the_floored_guidance_and_its_gradient_is_right():
    source, text = random_model(), list(b"whale")
    student, plain, none = (source.codes.window(code, text) for code in ("Café", "A", None))
    row = GuidedBatch.blank(8)._replace(ids=np.int32(student), plain_ids=np.int32(plain), guidance=np.float32(3))
    row = row._replace(weights=np.float32([0, 0, 1, 1, 1, 0, 1, 1]), baseline_places=np.arange(8))
    row.is_opening[2], row.baseline.ids[:], row.targets[:] = True, none, np.minimum([*student[1:], 256], 256)
    batch, model = tf.nest.map_structure(lambda field: tf.constant(field[None]), row), built(source)
    objective = Distillation(model, Recipe(teacher_guidances=(3.0,), teacher_floor=0.1), 32, 100)
    hidden = model.hidden(batch.ids)
    loss = objective(hidden, objective.targets(batch), batch, 1.0, {})

    with_code, without = reference_logits(source, plain), reference_logits(source, none)
    odds = with_code - with_code.max(1, keepdims=True)
    wanted = np.where(odds >= np.log(0.1), 3 * with_code - 2 * without + 0.2 * odds, -1e30)
    wanted[2] = with_code[2]
    wanted = log_softmax(wanted)

    probabilities = objective.validate(hidden, objective.targets(batch), batch)[0].numpy()
    for column, logits in enumerate((with_code, wanted, reference_logits(source, student))):
        expected = np.exp(log_softmax(logits))[range(8), row.targets] * row.weights
        np.testing.assert_allclose(probabilities[:, column] * row.weights, expected, rtol=1e-3, atol=1e-9)

    def of(states, sharpening):
        sharpening = sharpening * ~row.is_opening[:, None]
        found = log_softmax(states @ source.weights["embedding"].T.astype(np.float64))
        return row.weights @ (np.exp(wanted) * (wanted - found) - sharpening * np.exp(found) * found).sum(1)

    states, direction = hidden[0].numpy().astype(np.float64), np.random.default_rng(0).normal(size=(8, 32))
    assert float(loss.sums[0]) == pytest.approx(of(states, 0), rel=1e-4)
    slope = (of(states + 1e-5 * direction, 0.25) - of(states - 1e-5 * direction, 0.25)) / 2e-5
    assert np.sum(loss.d_hidden[0] * direction) == pytest.approx(slope, rel=1e-3)


def test_the_three_rows_hold_one_text_under_the_distilled_the_plain_and_no_code(distilled, tuned):
    model, spec = open_model(str(distilled)), resolved_run(sequence_len=32)
    longer = dataclasses.replace(model.codes, no_code=(*model.codes.no_code, 7))
    windows = Windows(Records(tuned / "records"), longer, model.tokenizer, spec.data, Recipe())
    twins = {
        a: b for name in longer.distilled for a, b in zip(longer.distilled[name], longer.prefixes[name], strict=True)
    }
    for row in guided_rows(windows, range(20), 2.0, keeps_own=False):
        assert [twins.get(index, index) for index in row.ids] == row.plain_ids.tolist() != row.ids.tolist()
        is_text = (row.weights > 0) & ~row.is_opening
        places = row.baseline_places[is_text]
        assert is_text.any()
        assert np.array_equal(row.ids[is_text], row.baseline.ids[places])
        assert np.array_equal(row.targets[is_text], row.baseline.targets[places])
        assert np.array_equal(row.positions[is_text] + 1, row.baseline.positions[places])


@pytest.mark.slow
def test_joined_codes_are_distilled_together_on_their_own_text(tmp_path):
    table = write_attributes(tmp_path / "rows.jsonl")
    options = TINY | {"input": table, "code_column": list(ATTRIBUTES), "steps": 4, "distill_steps": 4}
    model = open_model(str(run := api.train(**options, output=tmp_path / "run")))
    codes, records = model.codes, Records(run / "records")
    assert (codes.distilled.keys(), codes.distilled_min_p) == (codes.prefixes.keys(), 0.1)
    assert 1 < model.history["teacher_guidance"] == codes.default_guidance
    plain, taught = (
        model.weights["code_embedding"][np.array([each.own_ids(name) for name in codes.prefixes]) - 257]
        for each in (codes, codes.for_generation)
    )
    assert (plain != taught).any(axis=(1, 2)).sum() >= len(ATTRIBUTES)

    owners, sizes = {codes.for_generation.own_ids(name)[0]: name for name in codes.distilled}, set()
    real = [(set(record.codes), bytes(record.tokens[:-1].tolist())) for record in records.each("train")]
    windows = Windows(records, codes, model.tokenizer, resolved_run(sequence_len=64).data, Recipe())
    for row in guided_rows(windows, range(30), 2.0, keeps_own=True):
        ids = row.ids[texts_in(row)[0]].tolist()
        asked, text = {owners[index] for index in ids if index in owners}, bytes(index for index in ids if index < 256)
        assert any(asked <= own and text in whole for own, whole in real)
        sizes.add(len(asked))
    assert sizes >= {1, len(ATTRIBUTES)}


def test_distilled_codes_write_more_as_guidance_does_in_one_row_and_nothing_else_has_moved(distilled, tuned):
    model = open_model(str(distilled))
    for name, weight in open_model(str(tuned)).weights.items():
        assert np.array_equal(model.weights[name][: len(weight)], weight)

    def divergences(code, text):
        """From guidance of 2.5, of the distilled code and of the plain one."""
        prefixes = model.codes.distilled[code], model.codes.prefixes[code], model.codes.no_code
        student, plain, none = (reference_logits(model, [*prefix, *text])[len(prefix) :] for prefix in prefixes)
        odds = plain - plain.max(1, keepdims=True)
        wanted = log_softmax(np.where(odds >= np.log(0.02), 2.5 * plain - 1.5 * none + 0.2 * odds, -1e30))
        return [(np.exp(wanted) * (wanted - log_softmax(logits))).sum(1).mean() for logits in (student, plain)]

    texts = [prose(words, 1, seed).encode()[:28] for words in WORDS.values() for seed in range(4)]
    for code in WORDS:
        of_distilled, of_plain = np.mean([divergences(code, text) for text in texts], axis=0)
        assert of_distilled < 0.9 * of_plain

    def rows(code, top_logprobs=None, **settings):
        (request,) = make_requests(model, [("", code)], config.Sampling(**settings), top_logprobs)
        return [tuple(request.codes.window(condition)) for condition in request.mixture]

    assert rows("Sea") == [model.codes.distilled["Sea"]]
    assert rows("Sea", guidance=2) == rows("Sea", top_logprobs=0) == [model.codes.prefixes["Sea"], model.codes.no_code]
    assert rows("Sea:0.5,Sums:0.5")[:2] == [model.codes.prefixes[code] for code in ("Sea", "Sums")]


def test_distilled_codes_write_nothing_under_their_teachers_floor_unless_min_p_is_turned_off(distilled):
    source, model = open_model(str(distilled)), api.load(distilled, precision="float32")
    prefix = [*source.codes.distilled["Sea"], *b"ship "]

    def least_odds(**settings):
        samples = model.generate("ship ", "Sea", samples=32, max_tokens=16, top_k=0, seed=0, **settings)
        odds = []
        for ids in (sample.token_ids for sample in samples):
            logits = reference_logits(source, [*prefix, *ids])[len(prefix) - 1 : -1]
            odds += list(np.exp(logits[np.arange(len(ids)), ids] - logits.max(1)))
        return min(odds)

    assert least_odds(min_p=0) < 0.02 <= least_odds()


def test_an_export_spells_the_distilled_codes_and_opens_with_both_sets(distilled, tmp_path):
    folder, codes = (
        api.export(model=distilled, format="huggingface", output=tmp_path / "hf"),
        open_model(str(distilled)).codes,
    )
    text = json.loads((folder / "control_codes.json").read_text())["Sea"]
    assert text == "<|endoftext|>" + "".join(f"<|code:{index}|>" for index in codes.distilled["Sea"][1:])
    assert open_model(str(folder)).codes == codes
    assert (
        json.loads((folder / "generation_config.json").read_text()).items()
        >= {"min_p": 0.02, "do_sample": True}.items()
    )


@pytest.mark.slow
def test_a_saved_model_writes_from_the_distilled_codes_unless_it_is_given_guidance(distilled, tmp_path):
    saved = tf.saved_model.load(str(api.export(model=distilled, output=tmp_path / "saved")))
    model, texts = api.load(distilled, precision="float32"), []
    prompts = ["a", "42 1024 3", "BORN TO", ""]
    for settings in ({}, {"guidance": 1.0}):
        settings |= {"max_tokens": 40, "seed": 3, "temperature": 2.0}
        texts.append([text.decode() for text in saved.generate(prompts, ["Sea"] * 4, **settings)["text"].numpy()])
        assert texts[-1] == [sample.text for sample in model.generate(prompts, "Sea", **settings)]
    assert texts[0] != texts[1]


@pytest.mark.slow
def test_a_run_killed_while_distilling_resumes_on_two_devices_to_the_same_codes(distilled, tuned, tmp_path, capsys):
    run, options = shutil.copytree(distilled, tmp_path / "run"), OPTIONS | {"model": tuned}
    shutil.rmtree(run / "model")
    shutil.rmtree(checkpoint.path_of(phase_of(run), checkpoint.steps_in(phase_of(run))[-1]))
    api.train(**options, output=run, strategy="mirrored", cpu_replicas=2)
    assert "Resuming from step 40" in capsys.readouterr().err
    assert metrics(phase_of(run)) == pytest.approx(metrics(phase_of(distilled)), abs=1e-4)
    found, expected = (open_model(str(each)).weights["code_embedding"] for each in (run, distilled))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    api.train(**options, output=run)
    assert "already finished" in capsys.readouterr().err


@pytest.mark.slow
def test_further_tuning_drops_the_stale_codes_and_by_default_distils_anew(distilled, table, tmp_path):
    before, options = open_model(str(distilled)), OPTIONS | {"model": distilled, "input": table, "steps": 3}
    without = open_model(str(api.train(**options, distill_steps=0, output=tmp_path / "without")))
    assert (without.codes.distilled, without.architecture.code_rows) == ({}, 8)
    again = open_model(str(api.train(**options, output=tmp_path / "run")))
    assert (again.codes.distilled, again.history["distill_steps"]) == (before.codes.distilled, 4)
    api.train(**options, distill_steps=4, output=tmp_path / "without")
    assert open_model(str(tmp_path / "without")).fingerprint == again.fingerprint


@pytest.mark.slow
def test_an_adapter_keeps_its_distilled_codes(tuned, table, tmp_path):
    options = {"method": "lora", "steps": 2, "distill_steps": 2, "sequence_len": 32, "show_samples": False}
    model = open_model(str(run := api.train(model=tuned, input=table, output=tmp_path / "run", **options)))
    adapter = open_model(str(api.export(model=run, format="adapter", output=tmp_path / "adapter")))
    assert adapter.codes == model.codes
    assert all(np.array_equal(adapter.weights[name], model.weights[name]) for name in model.weights)
