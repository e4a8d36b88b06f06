"""`serve` on loopback: its speed with a shared start, with one client and with 16, and under a mixed load from 32."""

import argparse
import collections
import concurrent.futures
import functools
import json
import random
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from http.client import HTTPResponse

import psutil
from measuring import serving

KINDS = "completion", "stream", "chat", "logprobs", "attribution", "hang-up"


def fetch(url: str, body: dict | None = None) -> HTTPResponse:
    return urllib.request.urlopen(url, json.dumps(body).encode() if body else None)


def run(ask: Callable[[int], object], clients: int, count: int) -> list:
    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        return list(pool.map(ask, range(count)))


def brief(url: str, codes: list[str], number: int) -> int:
    body = {"prompt": "It was" + " a" * (number % 5), "control_code": codes[number % len(codes)], "seed": number}
    with fetch(f"{url}/v1/completions", body) as response:
        return json.load(response)["usage"]["completion_tokens"]


def mixed(url: str, codes: list[str], number: int) -> str:
    """Prompts have from 1 to 2,048 words, evenly on a log scale. Any answer raises but 200, or that one is too long."""
    rng = random.Random(number)
    kind, words = rng.choice(KINDS), rng.choices(["the", "sea", "was", "calm"], k=round(2 ** rng.uniform(0, 11)))
    body = {"control_code": rng.choice(codes), "max_tokens": rng.randint(1, 16), "n": rng.choice([1, 1, 1, 2])}
    path, body = {
        "completion": ("completions", body | {"prompt": " ".join(words)}),
        "stream": ("completions", body | {"prompt": " ".join(words), "stream": True}),
        "chat": ("chat/completions", body | {"messages": [{"role": "user", "content": " ".join(words[:200])}]}),
        "logprobs": ("completions", body | {"prompt": " ".join(words[:200]), "echo": True, "logprobs": 2}),
        "attribution": ("attribute", {"text": " ".join(words[:100])}),
        "hang-up": ("completions", body | {"prompt": " ".join(words), "stream": True, "max_tokens": 4096, "n": 4}),
    }[kind]
    try:
        response = fetch(f"{url}/v1/{path}", body)
    except urllib.error.HTTPError as refusal:
        if json.load(refusal)["error"]["code"] != "context_length_exceeded":
            raise
        return "refused as too long"
    with response:
        if kind == "hang-up":
            time.sleep(rng.random())
        elif not response.read().endswith(b"[DONE]\n\n" if kind == "stream" else b"}"):
            raise RuntimeError(f"The answer to request {number} is cut off.")
    return kind


def first_token_seconds(url: str, system: str, question: str) -> float:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    began = time.perf_counter()
    fetch(f"{url}/v1/chat/completions", {"messages": messages, "max_tokens": 1}).close()
    return time.perf_counter() - began


def time_a_shared_start(url: str) -> None:
    """Two chats have the same system message, of about 1,000 tokens. Each turn has another such message."""
    for turn in range(3):
        system = " ".join(random.Random(turn).choices(["the", "sea", "was", "calm"], k=1000))
        first = first_token_seconds(url, system, "How was the sea?")
        second = first_token_seconds(url, system, "Write a line about the weather.")
        print(f"The first token came after {first:.2f} s, and then after {second:.2f} ({second / first:.2f}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=1000)
    arguments = parser.parse_args()
    with serving(arguments.model) as (url, pid):
        codes = json.load(fetch(f"{url}/v1/models"))["data"][0]["control_codes"] or [None]
        brief(url, codes, 0)
        time_a_shared_start(url)
        for clients, count in ((1, 20), (16, 160)):
            began, tokens = time.perf_counter(), sum(run(functools.partial(brief, url, codes), clients, count))
            print(f"{clients} clients: {tokens / (time.perf_counter() - began):.0f} tokens/s", flush=True)

        memory, queues = [], []

        def watched(number: int) -> str:
            memory.append(psutil.Process(pid).memory_info().rss / 1e9)
            queues.append(json.load(fetch(f"{url}/health"))["queue"])
            return mixed(url, codes, number)

        print(f"32 clients, none failed: {dict(collections.Counter(run(watched, 32, arguments.requests)))}")
        time.sleep(2)
        print(f"The longest queue was {max(queues)}, and {json.load(fetch(f'{url}/health'))['queue']} are left in it.")
        tenth = len(memory) // 10
        print("Most GB resident in each tenth:", [round(max(memory[n * tenth :][:tenth]), 2) for n in range(10)])


if __name__ == "__main__":
    main()
