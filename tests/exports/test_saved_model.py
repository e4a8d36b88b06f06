import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from ctrl_ft import api
from ctrl_ft.inference.requests import Request
from ctrl_ft.tokenizers import loading
from ctrl_ft.weights import folder
from tests.support import log_softmax, random_model, reference_logits, write_tokenizer

USER = """
import json, sys
import tensorflow as tf
loaded = tf.saved_model.load(sys.argv[1])
signatures = loaded.signatures
prompts, codes, cases = json.load(sys.stdin)
texts = {"prompt": tf.constant(prompts), "control_code": tf.constant(codes)}
written = [signatures["generate"](**texts, **tf.nest.map_structure(tf.constant, case)) for case in cases]
written.append(signatures["serving_default"](**texts))
written.append(loaded.generate(**texts, max_tokens=9))
scores = signatures["score"](text=texts["prompt"], control_code=texts["control_code"])
try:
    signatures["serving_default"](prompt=tf.constant(["a"]), control_code=tf.constant(["Nonesuch"]))
except tf.errors.InvalidArgumentError as error:
    refusal = error.message
assert "ctrl_ft" not in sys.modules
written = [[text.decode() for text in result["text"].numpy()] for result in written]
print(json.dumps([written, {name: value.numpy().tolist() for name, value in scores.items()}, refusal]))
"""
SAMPLED = {"max_tokens": 80, "top_k": 0, "seed": 7, "temperature": 0.8, "top_p": 0.9, "penalty": 1.3, "guidance": 2.0}
CASES = [SAMPLED, SAMPLED | {"temperature": 0.0, "guidance": 1.0}, SAMPLED | {"max_tokens": 0}]


@pytest.mark.parametrize("kind", ["trained mirrored", pytest.param("ctrl", marks=pytest.mark.variant)])
@pytest.mark.slow
def test_tensorflow_alone_gives_the_text_that_generate_gives(kind, tuned, ctrl_tokenizer, tmp_path):
    run, exported = tmp_path / "run", tmp_path / "exported é"
    if kind == "ctrl":
        folder.write(random_model("ctrl", ctrl_tokenizer), run)
    else:
        shutil.copytree(tuned, run)
    model = api.load(run, precision="float32")
    prompts = ["", "whale", "whale", "sail 42\n" * 30, "ship ", ""]
    codes = [model.codes[0], model.codes[1], model.codes[1], model.codes[2], "", ""]
    expected = [
        [sample.text for sample in model.generate(prompts, codes, **case)]
        for case in [*CASES, {"seed": 0}, {"seed": 0, "max_tokens": 9}]
    ]
    ids = list(map(model.encode, prompts))
    scores = model._engine.score([(code or None, own) for code, own in zip(codes, ids, strict=True)])
    api.export(model=run, output=exported)
    shutil.rmtree(run)

    command, asked = [sys.executable, "-c", USER, exported], json.dumps([prompts, codes, CASES])
    result = subprocess.run(command, input=asked, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    written, scored, refusal = json.loads(result.stdout)
    assert written == expected
    assert scored["token_count"] == list(map(len, ids))
    np.testing.assert_allclose(scored["log_probability"], scores, rtol=1e-4)
    assert "Nonesuch" in refusal

    graph = saved_model_pb2.SavedModel.FromString((exported / "saved_model.pb").read_bytes()).meta_graphs[0]
    defaults = graph.signature_def["generate"].defaults
    assert defaults.keys() == SAMPLED.keys()
    assert (tf.make_ndarray(defaults["top_k"]), tf.make_ndarray(defaults["max_tokens"])) == (40, 128)
    for function in graph.graph_def.library.function:
        assert "_XlaMustCompile" not in function.attr
        assert "_traced_" in function.signature.name or not any(node.device for node in function.node_def)


@pytest.mark.slow
def test_a_half_precision_export_on_ids_is_smaller_and_scores_as_float32_does(tmp_path, capsys):
    source = random_model("llama", loading.load(write_tokenizer(tmp_path / "tokenizer", "llama3")))
    folder.write(source, tmp_path / "model")
    exported = api.export(model=tmp_path / "model", output=tmp_path / "exported", precision="bfloat16")
    assert "takes and gives token ids" in capsys.readouterr().err
    score, ids = tf.saved_model.load(str(exported)).signatures["score_ids"], source.tokenizer.encode("a ship").tolist()
    scored = score(ids=tf.constant([[*ids, -1]]), control_code=tf.constant(["A"]))["log_probability"]
    logits = reference_logits(source, source.codes.window("A", ids))[-len(ids) - 1 : -1]
    assert float(scored[0]) == pytest.approx(log_softmax(logits)[range(len(ids)), ids].sum(), rel=2e-2)
    assert sum(path.stat().st_size for path in exported.glob("variables/*.data*")) < 3 * source.architecture.parameters


@pytest.mark.slow
def test_an_export_that_disagrees_with_the_live_model_is_not_kept(tuned, tmp_path, monkeypatch):
    extend = Request.extend
    monkeypatch.setattr(Request, "extend", lambda request, ids, tokenizer: extend(request, [33] * len(ids), tokenizer))
    with pytest.raises(api.Error, match="disagrees"):
        api.export(model=tuned, output=tmp_path / "exported")
    assert not list(tmp_path.iterdir())
