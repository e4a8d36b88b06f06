"""Write a folder that stock transformers opens."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_ft.families import FAMILIES
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.storage import files, formats
from ctrl_ft.weights import shards
from ctrl_ft.weights.pretrained import Pretrained

_NEVER = -1e4  # A softmax bias that bans a token, and that float16 can hold.

_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [ctrl-ft, control-codes]
---

# A model that writes under control codes

Tuned with ctrl-ft. It can repeat the text that it was tuned on, and its base model's licence applies to it.
To write under a code, put the code's text from `control_codes` in config.json before the prompt.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
ids = tokenizer(model.config.control_codes[{example}] + "It was", return_tensors="pt").input_ids
print(tokenizer.decode(model.generate(ids, max_new_tokens=40, do_sample=True)[0, ids.shape[1] :]))
```

generation_config.json suppresses the codes' own tokens. A sampling loop of your own should do the same.

## Codes

{codes}
"""


def _tensors(model: Pretrained, precision: str) -> Iterator[tuple[str, np.ndarray]]:
    architecture = model.architecture
    for name in model.weights:
        if name == "code_embedding":
            continue
        tensor = model.weights[name].astype(precision, copy=False)
        if name == "embedding" and architecture.code_rows:
            tensor = np.concatenate([tensor, model.weights["code_embedding"].astype(precision)])
        if name == "softmax_bias":
            tensor = np.concatenate([tensor, np.full(architecture.code_rows, _NEVER, precision)])
        if name == "softmax":
            tensor = np.pad(tensor, [(0, architecture.code_rows), (0, 0)])
        yield from _split(name, tensor, architecture)


def _split(name: str, tensor: np.ndarray, architecture: Architecture) -> Iterator[tuple[str, np.ndarray]]:
    """One of our tensors as those of its family."""
    family = FAMILIES[architecture.family]
    keys = family.their_names(name)
    ends = np.cumsum(architecture.outputs()[name.split(".")[-2]]) if len(keys) > 1 else [len(tensor)]
    for key, part in zip(keys, np.split(tensor, ends[:-1]), strict=True):
        yield key, part.T if family.is_transposed(name) else part


def _added_tokens(model: Pretrained) -> dict[int, str]:
    """Rows that only pad the vocabulary need names too, or transformers would give their ids to the codes."""
    architecture = model.architecture
    return {
        index: f"<|code:{index}|>"
        for index in range(len(model.tokenizer), architecture.vocabulary + architecture.code_rows)
    }


def _config(model: Pretrained, precision: str) -> dict[str, Any]:
    architecture, tokenizer, added = model.architecture, model.tokenizer, _added_tokens(model)

    def spelled(name: str) -> str:
        text = "".join(added.get(index) or tokenizer.pieces[index] for index in model.codes.window(name))
        return f"{text} " if tokenizer.kind == "ctrl" else text

    return {
        "model_type": architecture.family,
        **FAMILIES[architecture.family].write(
            dataclasses.replace(architecture, vocabulary=architecture.vocabulary + architecture.code_rows)
        ),
        "bos_token_id": tokenizer.end_of_text,
        "eos_token_id": tokenizer.end_of_text,
        "dtype": precision,
        "control_codes": {name: spelled(name) for name in model.codes.prefixes},
        "ctrl_ft": formats.HUGGING_FACE.stamped(
            {"code_rows": architecture.code_rows, "codes": dataclasses.asdict(model.codes)}
        ),
    }


def write(model: Pretrained, path: Path, precision: str) -> None:
    tokenizer, added = model.tokenizer, _added_tokens(model)
    with files.new_folder(path) as folder:
        placed = shards.write(folder, "model", _tensors(model, precision))
        if len(names := set(placed.values())) == 1:
            (folder / names.pop()).rename(folder / "model.safetensors")
        else:
            size = sum((folder / name).stat().st_size for name in names)
            files.write_json(
                folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": placed}
            )
        files.write_json(folder / "config.json", _config(model, precision))

        tokenizer.save(folder)
        tokens = {index: {"content": text, "special": True, "normalized": False} for index, text in added.items()}
        kind = "CTRLTokenizer" if tokenizer.kind == "ctrl" else "GPT2Tokenizer"
        files.write_json(folder / "tokenizer_config.json", {"tokenizer_class": kind, "added_tokens_decoder": tokens})
        banned = [*added, *([] if tokenizer.unknown is None else [tokenizer.unknown])]
        ends = dict.fromkeys(("eos_token_id", "pad_token_id"), tokenizer.end_of_text)
        files.write_json(folder / "generation_config.json", {"suppress_tokens": banned or None, **ends})

        # Quoted and indented, a name cannot become markup.
        quoted = [json.dumps(name, ensure_ascii=False) for name in model.codes.prefixes]
        card = _CARD.format(example=quoted[-1] if quoted else "...", codes="\n".join(f"    {name}" for name in quoted))
        files.write_text(folder / "README.md", card)
