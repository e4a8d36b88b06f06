"""The flags of the original CTRL scripts, translated to ours. Nothing under the commands knows of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag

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
    """The values with each of the original scripts' names replaced by ours. `aliases` maps theirs to ours."""
    ours = {name: value for name, value in given.items() if name not in aliases}
    return ours | {new: given[old] for old, new in aliases.items() if old in given}


def for_records(given: Values) -> Values:
    """Translate the flags of the original make_tf_records.py into the options of `build_records`."""
    values = {name: value for name, value in given.items() if name not in RECORDS}
    path = given.get("text_file")
    code = given.get("control_code")
    if path is None and code is None:
        return values
    if not path or not code or "input" in values:
        raise InputError(
            f"{flag('text_file')} and {flag('control_code')} go together, in place of {flag('input', 'CODE=PATH')}."
        )
    defaults: Values = {"output": Path(path).name.lower() + ".tfrecords"}
    with_ctrls_vocabulary = [folder for folder in (Path(), Path("..")) if (folder / "vocab").is_file()]
    if with_ctrls_vocabulary:
        defaults["model"] = with_ctrls_vocabulary[0]
    return defaults | values | {"input": {code: path}}


def for_training(given: Values) -> Values:
    """Translate the flags of the original training.py into the options of `train`.

    With --model_dir and no text, it reads every file of records in the working folder, as that script does.
    """
    values = renamed(given, TRAINING)
    if "model_dir" in given and not values.keys() & {"input", "records"}:
        values["records"] = sorted(Path().glob("*.tfrecords"))
        if not values["records"]:
            raise InputError(f"There is no *.tfrecords in this folder. Pass {flag('records')} or {flag('input')}.")
    return values


def for_generation(given: Values) -> Values:
    """Translate the flags of the original generation.py into the options of `generate`.

    With --model_dir, the defaults are that script's. There, a --nucleus of 0 is off.
    """
    values = dict(given)
    if values.get("nucleus") == 0:
        del values["nucleus"]
    defaults = _GENERATION_DEFAULTS if "model_dir" in given else {}
    return defaults | renamed(values, GENERATION)


def max_tokens(given: Values, asked: int, taken: int) -> int:
    """The number of new tokens to generate, when `asked` were asked for and the code and the prompt have `taken`.

    The original --generate_num counts the code and the prompt, and our --max_tokens does not.
    """
    return max(0, asked - taken) if "generate_num" in given else asked


def split_code(prompt: str, codes: list[str]) -> tuple[str, str | None]:
    """Split a leading control code off a prompt. Returns the rest of the prompt, and the code or None."""
    leading = [code for code in codes if f"{prompt} ".startswith(f"{code} ")]
    if not leading:
        return prompt, None
    code = max(leading, key=len)
    return prompt[len(code) + 1 :], code
