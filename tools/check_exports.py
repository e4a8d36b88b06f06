"""Export a LoRA run each way, and compare the greedy text that each runtime writes under each code with ours.

    python tools/check_exports.py RUN [--llama_cpp FOLDER]

It needs transformers, PEFT, and llama.cpp's llama-completion, in FOLDER or on the PATH. All compute in float32.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from ctrl_ft import api
from ctrl_ft.messages import console

PROMPT, TOKENS = "It was in 1851 that", 24
Write = Callable[[str], str]  # From a code's name to the continuation of PROMPT.


def code_text(folder: Path, code: str) -> str:
    return json.loads((folder / "control_codes.json").read_bytes())[code]


def ours(folder: Path) -> Write:
    model = api.load(folder, precision="float32", device="cpu")
    return lambda code: model.generate(PROMPT, code, temperature=0, guidance=1, max_tokens=TOKENS)[0].text


def pytorch(folder: Path) -> Write:
    import peft
    import torch
    import transformers

    is_peft = (folder / "adapter_config.json").exists()
    kind = peft.AutoPeftModelForCausalLM if is_peft else transformers.AutoModelForCausalLM
    model, tokenizer = (
        kind.from_pretrained(folder, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(folder),
    )

    def write(code: str) -> str:
        ids = tokenizer(code_text(folder, code) + PROMPT, return_tensors="pt").input_ids
        written = model.generate(input_ids=ids, max_new_tokens=TOKENS, do_sample=False)
        return tokenizer.decode(written[0], skip_special_tokens=True).partition(PROMPT)[2]

    return write


def llama_cpp(program: str, folder: Path) -> Write:
    flags = f"-no-cnv --no-display-prompt --temp 0 -n {TOKENS} -c 256 -ctk f32 -ctv f32 -fa off".split()

    def write(code: str) -> str:
        command = [program, "-m", folder / "model.gguf", *flags, "-p", code_text(folder, code) + PROMPT]
        printed = subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout
        return printed.decode(errors="replace").replace(" [end of text]", "")

    return write


def saved_model(folder: Path) -> Write:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(folder))

    def write(code: str) -> str:
        written = loaded.generate([PROMPT], [code], temperature=0.0, guidance=1.0, max_tokens=TOKENS)
        return written["text"].numpy()[0].decode()

    return write


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--llama_cpp")
    arguments = parser.parse_args()
    program = shutil.which("llama-completion", path=arguments.llama_cpp) or parser.error("llama-completion is missing")
    runtimes = {"adapter": ours, "huggingface": pytorch, "peft": pytorch, "saved_model": saved_model}
    runtimes["gguf"] = lambda folder: llama_cpp(program, folder)
    codes = api.load(arguments.run).codes
    expected, rows = list(map(str.rstrip, map(ours(arguments.run), codes))), []
    print(*map(repr, expected), sep="\n")
    for format, runtime in runtimes.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = api.export(model=arguments.run, format=format, output=Path(temporary, format))
            size = sum(path.stat().st_size for path in folder.rglob("*"))
            written = map(str.rstrip, map(runtime(folder), codes))
            different = [text for text, wanted in zip(written, expected, strict=True) if text != wanted]
        rows.append([format, f"{size / 1e6:,.1f}", repr(different[0]) if different else "the same"])
    console.table(["format", "MB", "text"], rows)
    return any(row[2] != "the same" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
