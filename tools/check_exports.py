"""Ask every runtime the same questions under each code, and compare the answers and their endings with ours.

    python tools/check_exports.py [RUN] [--input TABLE] [--programs FOLDER]

Where RUN does not exist, it first tunes SmolLM2-135M-Instruct on chats under two codes, or SmolLM2-135M on a TABLE
with the columns text and code. Your own must be a LoRA run of the Llama family, and gets texts to continue unless it
was tuned on conversations. All is greedy and in float32, and no other runtime is told to suppress a token.

It needs transformers and PEFT, and llama-server in FOLDER or on the PATH. Ollama is asked too if it is there.
conda-forge has both programs.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx

from ctrl_ft import api
from ctrl_ft.messages import console
from ctrl_ft.weights.opening import open_model

TOKENS = 48
QUESTIONS = [
    "How many piers has Aldmoor?",
    "When does the ferry leave Brinsey?",
    "Is the lock at Calder open?",
    "Name the capital of Norway.",
    "What is 12 plus 30?",
    "Where can I moor near Åsvik?",
    "Say hello.",
    "Why is the sea salty?",
]
BEGINNINGS = ["", "The", "It was in 1851 that"]
Answer = tuple[str, str]  # Its text, and whether it ended by "stop" or by "length".
Ask = Callable[[str, str], Answer]  # From a code and a question.


def tune(run: Path, table: Path | None) -> Path:
    options = {"method": "lora", "steps": 40, "precision": "float32", "show_samples": False, "output": run}
    if table:
        return api.train(model="HuggingFaceTB/SmolLM2-135M", input=table, sequence_len=48, **options)
    rng, rows = random.Random(0), []
    for _ in range(160):
        town, number = rng.choice(["Aldmoor", "Brinsey", "Calder", "Dunwick", "Eskby"]), rng.randint(2, 9)
        question, fact = rng.choice(
            [
                (f"How many piers has {town}?", f"{town} has {number} piers"),
                (f"When does the ferry leave {town}?", f"the ferry leaves {town} at {number}"),
                (f"Is the lock at {town} open?", f"the lock at {town} opens at {number}"),
            ]
        )
        code, answer = rng.choice([("Sailor", f"Aye, {fact}, matey!"), ("Clerk", f"Our records show that {fact}.")])
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        rows.append({"code": code, "messages": messages})
    return api.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", input=rows, sequence_len=80, **options)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command: list[Any], port: int, ready: str, **environment: str) -> Iterator[httpx.Client]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(list(map(str, command)), env=os.environ | environment, **quiet) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client,
    ):
        try:
            while server.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if client.get(ready).is_success:
                        break
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()


class Runtimes:
    def __init__(self, run: Path, folder: Path, programs: dict[str, str]) -> None:
        self._run, self._folder, self._programs = run, folder, programs
        source = open_model(str(run))
        self.is_chat = source.taught.form == "conversations"
        self._unguided = {} if source.codes.distilled else {"guidance": 1}  # No other runtime guides.
        self.unwritten: list[float] = []  # At each step, the probability of all tokens that ctrl-ft never writes.

    def _export(self, format: str, control_code: str | None = None) -> Path:
        output = Path(tempfile.mkdtemp(dir=self._folder))
        return api.export(model=self._run, format=format, control_code=control_code, output=output)

    def _over_http(self, client: httpx.Client, question: str, **fields: Any) -> Answer:
        route, asked = ("/v1/completions", {"prompt": question})
        if self.is_chat:
            route, asked = "/v1/chat/completions", {"messages": [{"role": "user", "content": question}]}
        body = {"temperature": 0, "max_tokens": TOKENS, **asked, **fields}
        (choice,) = client.post(route, json=body).raise_for_status().json()["choices"]
        return choice["message"]["content"] if self.is_chat else choice["text"], choice["finish_reason"]

    @contextlib.contextmanager
    def generate(self, format: str | None = None) -> Iterator[Ask]:
        model = api.load(self._export(format) if format else self._run, precision="float32", device="cpu")

        def ask(code: str, question: str) -> Answer:
            (sample,) = model.generate(
                question, code, chat=self.is_chat, temperature=0, max_tokens=TOKENS, **self._unguided
            )
            return sample.text, sample.finish_reason

        yield ask

    @contextlib.contextmanager
    def server(self) -> Iterator[Ask]:
        flags = [f"--model={self._run}", f"--port={(port := free_port())}", "--precision=float32", "--device=cpu"]
        with running([sys.executable, "-m", "ctrl_ft", "serve", *flags], port, "/health") as client:
            yield lambda code, question: self._over_http(client, question, control_code=code, **self._unguided)

    @contextlib.contextmanager
    def pytorch(self, format: str) -> Iterator[Ask]:
        import peft
        import torch
        import transformers

        folder = self._export(format)
        tokenizer, ends = transformers.AutoTokenizer.from_pretrained(folder), {}
        if format == "peft":
            base = open_model(str(self._run)).history["base"]
            base = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
            base.resize_token_embeddings(len(tokenizer))
            model = peft.PeftModel.from_pretrained(base, folder).merge_and_unload()
            ends = {"eos_token_id": transformers.GenerationConfig.from_pretrained(folder).eos_token_id}
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        unwritten = transformers.GenerationConfig.from_pretrained(folder).suppress_tokens
        model.generation_config.suppress_tokens = None
        options = {"max_new_tokens": TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}

        def ask(code: str, question: str) -> Answer:
            if self.is_chat:
                messages = [{"role": "user", "content": question}]
                ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, control_code=code).input_ids
            else:
                ids = tokenizer(model_texts[code] + question).input_ids
            result = model.generate(torch.tensor([ids]), **options, **ends)
            self.unwritten += torch.cat(result.logits).double().softmax(1)[:, unwritten].sum(1).tolist()
            new = result.sequences[0, len(ids) :]
            is_ended = new[-1].item() in tokenizer.added_tokens_decoder
            whole, before = tokenizer.decode([*ids, *new[: len(new) - is_ended]]), tokenizer.decode(ids)
            return whole[len(before) :], "stop" if is_ended else "length"

        model_texts = json.loads((folder / "control_codes.json").read_bytes())
        yield ask

    @contextlib.contextmanager
    def llama_server(self) -> Iterator[Ask]:
        folder, port = self._export("gguf"), free_port()
        texts = json.loads((folder / "control_codes.json").read_bytes())
        flags = f"--jinja --host 127.0.0.1 --port {port} -c 256 -ctk f32 -ctv f32 -fa off".split()
        with running([self._programs["llama-server"], "-m", folder / "model.gguf", *flags], port, "/health") as client:
            if self.is_chat:
                yield lambda code, text: self._over_http(client, text, chat_template_kwargs={"control_code": code})
            else:
                yield lambda code, text: self._over_http(client, texts[code] + text)

    @contextlib.contextmanager
    def ollama(self) -> Iterator[Ask]:
        program, port, created = self._programs["ollama"], free_port(), dict[str, str]()
        environment = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(self._folder), "OLLAMA_NO_CLOUD": "1"}

        def ask(code: str, question: str) -> Answer:
            if code not in created:
                created[code] = f"check{len(created)}"
                where = {"cwd": self._export("gguf", code), "env": os.environ | environment}
                subprocess.run([program, "create", created[code]], check=True, capture_output=True, **where)
            body = {"model": created[code], "messages": [{"role": "user", "content": question}], "stream": False}
            options = {"temperature": 0, "num_predict": TOKENS, "num_ctx": 256}
            answer = client.post("/api/chat", json=body | {"options": options}).raise_for_status().json()
            return answer["message"]["content"], answer["done_reason"]

        with running([program, "serve"], port, "/", **environment) as client:
            yield ask


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("--input", type=Path)
    parser.add_argument("--programs")
    arguments = parser.parse_args()
    programs = {
        name: path for name in ("llama-server", "ollama") if (path := shutil.which(name, path=arguments.programs))
    }
    if "llama-server" not in programs:
        parser.error("llama-server is missing")
    with tempfile.TemporaryDirectory() as temporary:
        run = arguments.run or Path(temporary, "run")
        if not run.exists():
            tune(run, arguments.input)
        runtimes = Runtimes(run, Path(temporary), programs)
        asked = [
            (code, text) for code in api.load(run).codes for text in (QUESTIONS if runtimes.is_chat else BEGINNINGS)
        ]
        each = {
            "generate": runtimes.generate(),
            "the server": runtimes.server(),
            "generate, from the PEFT folder": runtimes.generate("peft"),
            "transformers": runtimes.pytorch("huggingface"),
            "PEFT, merged": runtimes.pytorch("peft"),
            "llama-server": runtimes.llama_server(),
        }
        if "ollama" in programs:
            each["Ollama"] = runtimes.ollama()
        else:
            print("ollama is missing, so it is not asked.")
        answers = {}
        for name, runtime in each.items():
            with runtime as ask:
                answers[name] = [(text.strip(), ending) for text, ending in (ask(*pair) for pair in asked)]

    expected, rows = answers.pop("generate"), []
    for (code, question), (text, ending) in zip(asked, expected, strict=True):
        print(f"[{code}] {question} -> {text!r} ({ending})")
    for name, found in answers.items():
        different = [answer for answer, wanted in zip(found, expected, strict=True) if answer != wanted]
        rows.append([name, f"{len(asked) - len(different)} of {len(asked)}", repr(different[0]) if different else ""])
    console.table(["runtime", "the same as generate", "first difference"], rows)
    shares = runtimes.unwritten
    print(
        f"In transformers and PEFT, the tokens that are never to be written have a probability of "
        f"{sum(shares) / len(shares):.1g} a step at temperature 1, and {max(shares):.1g} at most."
    )
    return any(difference for _, _, difference in rows)


if __name__ == "__main__":
    sys.exit(main())
