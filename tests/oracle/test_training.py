"""Whole runs against transformers' models, PyTorch's autograd, and its AdamW, clipping and schedule."""

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.data.windows.shapes import shape_classes
from ctrl_ft.exports import huggingface
from ctrl_ft.families import FAMILIES
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.training import in_place
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model
from tests.support import metrics, random_model, resolved_run, texts_in, with_codes

torch = pytest.importorskip("torch", reason="needs torch and transformers")
transformers = pytest.importorskip("transformers", reason="needs torch and transformers")

OPTIONS = {"steps": 20, "warmup_steps": 4, "batch_size": 4, "sequence_len": 32, "code_tokens": 2, "crossover": 0.5}
OPTIONS |= {"learning_rate": 3e-3, "code_learning_rate": 1e-2, "weight_decay": 0.5, "clip_norm": 2.5}


def token_losses(logits, targets, withheld, classes):
    """Any token of its shape class is right for a withheld target."""
    exact = torch.nn.functional.cross_entropy(logits, torch.tensor(targets).long(), reduction="none")
    in_class = torch.tensor(classes == classes[targets, None])
    by_shape = -logits.log_softmax(-1).masked_fill(~in_class, -torch.inf).logsumexp(-1)
    return torch.where(torch.tensor(withheld), by_shape, exact)


def train_in_pytorch(model, codes, windows):
    """Returns each step's loss and gradient norm."""
    matrices, vectors = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    groups = [
        {"params": matrices, "weight_decay": OPTIONS["weight_decay"]},
        {"params": vectors},
        {"params": [codes], "lr": OPTIONS["code_learning_rate"]},
    ]
    optimizer = torch.optim.AdamW(groups, OPTIONS["learning_rate"], weight_decay=0)
    # Four steps up to the peak, and sixteen down from it.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / 4, (20 - done) / 16))
    classes = shape_classes(windows.tokenizer, windows.records.lexicon.common, len(windows.tokenizer))
    losses, norms = [], []
    for step in range(20):
        table, each, weights = torch.cat([model.get_input_embeddings().weight, codes]), [], []
        for row in windows.training_rows(range(4 * step, 4 * step + 4)):
            done = np.zeros(32, bool)
            for part in texts_in(row):
                if row.weights[part].any():
                    logits = model(inputs_embeds=table[row.ids[part]][None]).logits[0]
                    each.append(token_losses(logits, row.targets[part], row.withheld[part], classes))
                    weights.append(torch.tensor(row.weights[part] * ~done[part]))
                    done[part] = True
        each, weights = torch.cat(each), torch.cat(weights)
        (each @ weights / (weights > 0).sum()).backward()
        losses.append(each[weights > 0].mean().item())
        norms.append(torch.nn.utils.clip_grad_norm_([*matrices, *vectors, codes], OPTIONS["clip_norm"]).item())
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return losses, norms


@pytest.mark.parametrize(("family", "plan"), [("gpt2", {}), ("ctrl", {"recompute": True, "micro_batch_size": 3})])
def test_twenty_steps_of_adamw_in_several_bands(family, plan, table, tmp_path, monkeypatch):
    monkeypatch.setattr(in_place, "_BAND_SIZE", 2000)
    base = random_model(family, with_codes=False)
    folder.write(base, tmp_path / "base")
    huggingface.write(base, tmp_path / "theirs", "float32")
    quiet = {"precision": "float32", "device": "cpu", "show_samples": False, "validation_fraction": 0}
    run = api.train(
        **OPTIONS | plan | quiet, distill_steps=0, model=tmp_path / "base", input=table, output=tmp_path / "run"
    )

    records = Records(run / "records")
    start = with_codes(base, records, 2)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "theirs").eval()
    codes = torch.nn.Parameter(torch.tensor(start.weights["code_embedding"]))
    recipe = Recipe(boundary_emphasis=16)  # The table's rows are one sentence each.
    losses, norms = train_in_pytorch(
        theirs, codes, Windows(records, start.codes, start.tokenizer, resolved_run(**OPTIONS).data, recipe)
    )

    assert min(norms) < OPTIONS["clip_norm"] < max(norms)
    assert metrics(run) == pytest.approx(losses, rel=1e-4)
    assert metrics(run, "gradient_norm") == pytest.approx(norms, rel=1e-3)
    ours, their_family = open_model(str(run)).weights, FAMILIES[family]
    np.testing.assert_allclose(ours["code_embedding"], codes.detach(), atol=2e-4)
    # A key's bias has no gradient but rounding, which Adam turns into whole steps.
    for name in (name for name in base.weights if not name.endswith("qkv.bias")):
        expected = np.concatenate([theirs.state_dict()[key] for key in their_family.their_names(name)])
        np.testing.assert_allclose(ours[name], their_family.from_theirs(name, expected), atol=2e-4)
