"""Store what transformers and PyTorch compute for a tiny model of each family, for `make test` to compare with.

PYTHONPATH=. .venv-oracle/bin/python tools/write_reference_answers.py
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from tests import families


def answers(config: dict[str, Any]) -> dict[str, Any]:
    empty = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    shapes = {name: list(parameter.shape) for name, parameter in empty.named_parameters()}
    shapes |= {name: [1] for name, _ in empty.named_buffers() if name.endswith("layer_scalar")}
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(families.write(Path(folder), config, shapes)).eval()
    ids, losses = torch.tensor([families.IDS]), []
    logits = model(ids).logits[0].detach().numpy()[families.SHOWN].tolist()
    frozen = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"  # As ctrl-ft has them.
    trained = [parameter for name, parameter in model.named_parameters() if name.split(".")[1] not in frozen]
    optimizer = torch.optim.AdamW(trained, families.LEARNING_RATE, weight_decay=0)
    for _ in range(families.STEPS):
        loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
        loss.backward()
        losses.append(round(loss.item(), 6))
        optimizer.step()
        optimizer.zero_grad()
    return {"losses": losses, "logits": [[round(logit, 6) for logit in row] for row in logits], "shapes": shapes}


def main() -> None:
    """Answers that are stored stay as they are. Each new family gets a file."""
    for name in families.CONFIGS.keys() - families.all_stored().keys():
        found = answers(json.loads(json.dumps(families.CONFIGS[name])))
        (families.FIXTURES / f"transformers-{name}.json").write_text(json.dumps({name: found}) + "\n")


if __name__ == "__main__":
    main()
