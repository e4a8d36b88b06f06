"""The original scripts' checkpoints, records and flags."""

import io
import json
import pickle
import struct

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft import api, build_records, generate, train
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.torch_pickle import TorchFiles
from tests.original import save_checkpoint
from tests.support import (
    WORDS,
    contents,
    log_softmax,
    metrics,
    prose,
    random_model,
    reference_logits,
    write_ctrl_vocabulary,
)


@pytest.fixture
def repository(ctrl_tokenizer, tmp_path, monkeypatch):
    source = random_model("ctrl", ctrl_tokenizer, layers=1, heads=16, with_codes=False)
    save_checkpoint(source, write_ctrl_vocabulary(tmp_path) / "seqlen256_v1.ckpt")
    monkeypatch.chdir(tmp_path)
    return source


@pytest.mark.parametrize(("layers", "slots"), [(36, False), (48, True)])
def test_a_checkpoint_gives_its_weights_by_any_of_its_paths(ctrl_tokenizer, tmp_path, layers, slots):
    source = random_model("ctrl", ctrl_tokenizer, layers=layers, heads=16, with_codes=False)
    prefix = save_checkpoint(source, write_ctrl_vocabulary(tmp_path) / "seqlen512_v1.ckpt", slots)
    for path in (prefix.parent, prefix, f"{prefix}.data-00000-of-00001"):
        model = open_model(str(path))
        assert (model.architecture.layers, model.architecture.context) == (layers, 512)
    assert all((model.weights[name] == source.weights[name]).all() for name in source.weights)
    assert list(model.codes.prefixes) == ["Links", "Wikipedia"]


@pytest.mark.slow
def test_their_records_train_as_they_are_and_the_model_dir_is_left_alone(repository, tmp_path):
    ids = repository.tokenizer.encode("Moby " + prose(WORDS["Sea"], 1)).tolist()[:17]
    features = {
        key: tf.train.Feature(int64_list={"value": value}) for key, value in (("input", ids[:-1]), ("output", ids[1:]))
    }
    with tf.io.TFRecordWriter("moby.txt.tfrecords") as writer:
        writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    before = contents(tmp_path / "seqlen256_v1.ckpt")

    flags = (
        "--model_dir seqlen256_v1.ckpt/ --iterations 2 --seed 1 --precision float32 --no_code_share 0 --noshow_samples"
    )
    assert train.main(flags.split()) == 0
    expected = -log_softmax(reference_logits(repository, ids[:-1]))[range(16), ids[1:]].mean()
    assert metrics("runs/seqlen256_v1")[0] == pytest.approx(expected, rel=1e-5)
    assert open_model("runs/seqlen256_v1").codes.window("Moby") == ids[:1]
    assert contents(tmp_path / "seqlen256_v1.ckpt") == before

    (tmp_path / "Ships.txt").write_text(prose(WORDS["Sea"], 9))
    assert build_records.main("--text_file Ships.txt --control_code Ships --sequence_len 256".split()) == 0
    assert train.main([*flags.split(), "--output=both"]) == 0
    assert api.load("both").codes == ["Moby", "Links", "Wikipedia", "Ships"]

    (tmp_path / "moby.txt.tfrecords").write_bytes((tmp_path / "moby.txt.tfrecords").read_bytes()[:-9])
    with pytest.raises(api.InputError, match="cut off"):
        api.train(model="seqlen256_v1.ckpt", records="moby.txt.tfrecords", output="cut")


def test_their_generation_flags_keep_their_meaning(repository, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Links whale ship\n")))
    flags = "--model_dir seqlen256_v1.ckpt --generate_num 9 --nucleus 0 --topk 0 --topn 3 --penalty 0 --print_once"
    assert generate.main([*flags.split(), "--json", "--precision=float32"]) == 0
    sample, tokenizer = json.loads(capsys.readouterr().out), repository.tokenizer
    assert (sample["control_code"], sample["prompt"], len(sample["token_ids"])) == ("Links", "whale ship", 6)
    logits = reference_logits(repository, tokenizer.encode("Links whale ship"))[-1]
    best = [index for index in np.argsort(-logits) if index != tokenizer.unknown][:3]
    assert sample["token_ids"][0] == best[0]
    assert sample["likeliest"][0] == [tokenizer.decode([index]) for index in best]


def test_a_pytorch_file_from_python_2_is_read(tmp_path):
    """There, an OrderedDict is pickled as a call with its items, and text as bytes."""

    def text(value):
        return b"U" + bytes([len(value)]) + value

    ordered = b"ccollections\nOrderedDict\n"
    storage = b"(" + text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"9") + text(b"cpu") + b"K\x02NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\x00K\x02\x85K\x01\x85\x89" + ordered + b"]\x85RtR"
    state = b"\x80\x02" + ordered + b"]](" + text(b"w") + tensor + b"ea\x85R."
    magic, version, system, keys = (pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}, ["9"]))
    (tmp_path / "a.bin").write_bytes(magic + version + system + state + keys + struct.pack("<qff", 2, 0.5, -3))
    assert TorchFiles([tmp_path / "a.bin"])["w"].tolist() == [0.5, -3]
