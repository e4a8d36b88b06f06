"""The flags of the original CTRL scripts, translated to ours. Nothing under the commands knows of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ctrl_ft.messages.errors import InputError

Values = dict[str, Any]
MODEL = {"model_dir": "model"}
TRAINING = MODEL | {"iterations": "steps"}
GENERATION = MODEL | {"generate_num": "max_tokens", "nucleus": "top_p", "topk": "top_k"}
RECORDS = {
    "text_file": (str, "As in the original make_tf_records.py: one file, written to FILE.tfrecords here."),
    "control_code": (str, "The code of --text_file."),
    "sequence_len": (int, "Accepted from the original's commands. Records serve any length, so pass it to train."),
}
_GENERATION_DEFAULTS = {"max_tokens": 256, "temperature": 0.0, "top_k": 0, "penalty": 1.2, "seed": 1337}


def renamed(given: Values, aliases: Mapping[str, str]) -> Values:
    ours = {name: value for name, value in given.items() if name not in aliases}
    return ours | {new: given[old] for old, new in aliases.items() if old in given}


def for_records(given: Values) -> Values:
    values = {name: value for name, value in given.items() if name not in RECORDS}
    path, code = given.get("text_file"), given.get("control_code")
    if path is None and code is None:
        return values
    if not path or not code or "input" in values:
        raise InputError("--text_file and --control_code go together, in place of --input CODE=PATH.")
    beside = [folder for folder in (Path(), Path("..")) if (folder / "vocab").is_file()]  # CTRL's vocabulary.
    defaults = {"output": Path(path).name.lower() + ".tfrecords", **({"model": beside[0]} if beside else {})}
    return defaults | values | {"input": {code: path}}


def for_training(given: Values) -> Values:
    """With --model_dir and no text, training.py reads every file of records in the working folder."""
    values = renamed(given, TRAINING)
    if "model_dir" in given and not values.keys() & {"input", "records"}:
        values["records"] = sorted(Path().glob("*.tfrecords"))
        if not values["records"]:
            raise InputError("There is no *.tfrecords in this folder. Pass --records or --input.")
    return values


def for_generation(given: Values) -> Values:
    """With --model_dir, the defaults are those of generation.py. There, a --nucleus of 0 is off."""
    values = {name: value for name, value in given.items() if (name, value) != ("nucleus", 0)}
    return (_GENERATION_DEFAULTS if "model_dir" in given else {}) | renamed(values, GENERATION)


def max_tokens(given: Values, asked: int, taken: int) -> int:
    """--generate_num also counts the tokens that the code and the prompt have `taken`."""
    return max(0, asked - taken) if "generate_num" in given else asked


def split_code(prompt: str, codes: list[str]) -> tuple[str, str | None]:
    """A prompt may start with its code. Returns the rest of it, and that code."""
    code = max((code for code in codes if f"{prompt} ".startswith(f"{code} ")), key=len, default=None)
    return (prompt, None) if code is None else (prompt[len(code) + 1 :], code)
