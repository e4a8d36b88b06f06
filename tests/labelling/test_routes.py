"""One labeller, wherever the model is and however it is asked."""

import json
import random
import shutil
import subprocess
import sys

import httpx
import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.labelling import encoder_files, opening
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.weights import hub
from ctrl_ft.weights.opening import open_model
from tests.labelling.encoders import write_encoder
from tests.serving.servers import serving_here
from tests.support import ENVIRONMENT, TINY

TOPICS = {"food": "soup bread steak salad".split(), "tech": "phone router laptop cable".split()}
FILLERS = "so very quite was is the".split()
MISLABELLED = "soup salad bread was the steak"
LONE = "a secret of one row"
TEXTS = ["the soup was so very", "phone is quite the laptop", "soup phone the", "cable steak so"]


def rows(count, seed):
    rng = random.Random(seed)
    topics = rng.choices(list(TOPICS), [3, 1], k=count)
    words = ([*rng.choices(TOPICS[topic], k=2), *rng.choices(FILLERS, k=3)] for topic in topics)
    return [{"text": " ".join(each), "code": topic} for each, topic in zip(words, topics, strict=True)]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), [*FILLERS, *TOPICS["food"], *TOPICS["tech"]])


@pytest.fixture(scope="module")
def options(encoder):
    table = [*rows(300, 0), {"text": MISLABELLED, "code": "tech"}, {"text": LONE, "code": "odd_one"}]
    table.append({"text": "the soup was so bread, ann@example.org", "code": "food"})
    own = {"steps": 2, "method": "lora", "validation_fraction": 0, "labeller": True, "encoder": str(encoder)}
    return TINY | own | {"input": table}


@pytest.fixture(scope="module")
def run(options, tmp_path_factory):
    return api.train(**options, output=tmp_path_factory.mktemp("routes") / "run")


def by_table(model, texts=TEXTS, **options):
    found = api.attribute(model=model, input=[{"text": text} for text in texts], **options)
    return [(row["predicted_code"], row["probability"]) for row in found]


def assert_alike(found, expected):
    assert [code for code, _ in found] == [code for code, _ in expected]
    assert [share for _, share in found] == pytest.approx([share for _, share in expected], abs=1e-3)


def test_a_table_python_the_server_a_copy_and_each_export_agree(run, tmp_path):
    expected = by_table(run, label_all=True)
    assert [code for code, _ in expected[:2]] == ["food", "tech"]
    assert min(share for _, share in expected) < 0.95

    assert_alike([(best.control_code, best.probability) for best, *_ in api.load(run).attribute(TEXTS)], expected)
    with serving_here(open_model(str(run))) as url:
        bests = [httpx.post(f"{url}/v1/attribute", json={"text": text}).json()["codes"][0] for text in TEXTS]
    assert_alike([(best["control_code"], best["probability"]) for best in bests], expected)
    assert_alike(by_table(shutil.copytree(run / "model", tmp_path / "copy"), label_all=True), expected)
    for name in ("ctrl_ft", "huggingface", "adapter"):
        assert_alike(by_table(api.export(model=run, format=name, output=tmp_path / name), label_all=True), expected)


def test_a_model_without_a_stored_labeller_gets_the_same_from_its_records_and_exports_it(run, tmp_path):
    older = shutil.copytree(run, tmp_path / "older")
    (older / "model" / "labeller.npz").unlink()
    expected = by_table(run, label_all=True)
    assert_alike(by_table(older, label_all=True), expected)
    assert_alike(by_table(api.export(model=older, format="ctrl_ft", output=tmp_path / "x"), label_all=True), expected)


def test_a_model_with_neither_is_scored_by_perplexity(run, tmp_path):
    alone = shutil.copytree(run / "model", tmp_path / "alone")
    (alone / "labeller.npz").unlink()
    ranked = api.load(alone).attribute(TEXTS[0])
    likelihoods = np.array([each.perplexity ** -len(TEXTS[0]) for each in ranked])
    assert [each.probability for each in ranked] == pytest.approx(likelihoods / likelihoods.sum(), rel=1e-3)
    assert_alike(by_table(alone, TEXTS[:1], precision="float32"), [(ranked[0].control_code, ranked[0].probability)])


def test_the_encoder_alone_needs_no_tensorflow_and_no_other_folder(run, tmp_path):
    copy = shutil.copytree(run / "model", tmp_path / "copy")
    program = (
        "import sys; from ctrl_ft import api;"
        f"(row,) = api.attribute(model={str(copy)!r}, input=[{{'text': 'phone router so was the'}}]);"
        "print(row['predicted_code']);"
        "print(sys.modules.keys() & {'tensorflow', 'huggingface_hub', 'sklearn'})"
    )
    said = subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, capture_output=True, text=True)
    assert said.stdout.split() == ["tech", "set()"], said.stderr


def test_the_file_holds_no_text_and_no_row_s_embedding(run, options):
    content = (run / "model" / "labeller.npz").read_bytes()
    assert b"secret" not in content
    assert MISLABELLED.encode() not in content
    labeller = opening.stored(open_model(str(run)), config.Hardware())
    (probe,) = labeller.probes
    points = probe.features.standardized(probe.view([LONE]))
    assert len(labeller.novelty.centroids) == 2
    assert labeller.novelty.finds(points).all()
    assert [code for code, _ in by_table(run, ["odd one"], label_all=True, prior="food:1")] == ["odd_one"]


def test_capitals_do_not_make_a_known_kind_of_row_unlike(run):
    texts = ["Soup Bread was the very", "ROUTER PHONE is so quite", "4 4 4 4 4", "日本語のテキスト"]
    assert [code for code, _ in by_table(run, texts)] == ["food", "tech", None, None]


def test_a_wrong_training_label_is_listed_by_the_run_and_by_the_table(run, options, tmp_path):
    doubts = [json.loads(line) for line in (run / "doubtful_labels.jsonl").read_text().splitlines()]
    (doubt,) = [each for each in doubts if each["text"] == MISLABELLED]
    assert (doubt["label"], doubt["predicted"]) == ("tech", "food")
    summary = api.attribute(model=run, input=options["input"], output=tmp_path / "out.jsonl", label_all=True)
    assert summary["suspects"][0]["text"] == MISLABELLED
    assert summary["suspects"][0]["probability"] == doubt["probability"]


def test_a_damaged_file_is_named(run, tmp_path):
    file = shutil.copytree(run / "model", tmp_path / "copy") / "labeller.npz"
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"labeller\.npz in .* is damaged"):
        by_table(file.parent)


def test_another_encoder_is_fitted_into_a_finished_run(run, options, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    api.train(**options | {"encoder": "none"}, output=copy)
    labeller = opening.stored(open_model(str(copy)), config.Hardware())
    assert [probe.view.kind for probe in labeller.probes] == ["middle_layer"]


def test_a_bad_encoder_is_refused_before_the_run_begins(options, tmp_path):
    with pytest.raises(InputError, match="is no sentence encoder"):
        api.train(**options | {"encoder": str(tmp_path)}, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_only_an_encoder_that_is_named_needs_the_network(monkeypatch, capsys):
    def unreachable(name, file):
        raise hub.Unreachable("No answer.")

    monkeypatch.setattr(hub, "download", unreachable)
    assert encoder_files.open_encoder(None, base_is_pretrained=True) is None
    assert "cannot be downloaded" in capsys.readouterr().err
    with pytest.raises(InputError, match="could not be fetched"):
        encoder_files.open_encoder("some/encoder", base_is_pretrained=True)


def test_an_embedding_depends_on_its_text_alone_and_on_all_of_a_long_one(encoder):
    opened = encoder_files.open_encoder(str(encoder), base_is_pretrained=True)
    long = "soup " * 200
    together = opened([*TEXTS, long, long + "phone " * 100, "", "\ud800"])
    np.testing.assert_array_equal(together[:4], np.vstack([opened([text]) for text in TEXTS]))
    assert together[4] @ together[5] < 0.99
    assert opened.can_read(TEXTS)
    assert not opened.can_read(["日本語のテキスト"])


def test_an_encoder_that_is_published_as_onnx_is_run_as_it_is(encoder, tmp_path):
    converted = encoder_files.open_encoder(str(encoder), base_is_pretrained=True)
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx" / "model.onnx").write_bytes(converted.graph)
    shutil.copy(encoder / "tokenizer.json", tmp_path)
    np.testing.assert_array_equal(encoder_files.open_encoder(str(tmp_path), True)(TEXTS), converted(TEXTS))


def test_a_row_with_an_address_is_labelled_though_training_saw_only_surrogates(encoder, tmp_path):
    table = [
        row | {"text": f"{row['text']} user{at}@example.org"} if at % 3 else row for at, row in enumerate(rows(120, 0))
    ]
    run = api.train(**TINY | {"steps": 1, "labeller": True}, encoder=encoder, input=table, output=tmp_path / "run")
    found = by_table(run, [row["text"] for row in table])
    assert np.mean([code is None for code, _ in found]) <= 0.05


def test_a_run_with_no_memory_for_the_middle_layer_does_without_it(options, tmp_path, capsys):
    tight = {"steps": 1, "memory_limit": "1.1GB", "encoder": "none"}
    run = api.train(**options | tight, output=tmp_path / "run")
    assert "does without the model's middle layer" in capsys.readouterr().err
    assert not (run / "model" / "labeller.npz").exists()


def test_a_held_out_row_with_a_wrong_label_is_doubted_too(options, tmp_path):
    held_out = [{"text": "router laptop was the cable", "code": "food"}, *rows(4, 1)]
    run = api.train(**options | {"steps": 1}, validation_input=held_out, output=tmp_path / "run")
    assert held_out[0]["text"] in (run / "doubtful_labels.jsonl").read_text()
    with pytest.raises(InputError, match="Repeat that run's whole command"):
        api.train(output=run, encoder="none")
