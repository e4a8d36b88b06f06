"""Throughput and memory of `serve` on loopback, with one client and with 16: benchmark_serving.py MODEL"""

import argparse
import concurrent.futures
import json
import subprocess
import sys
import time
import urllib.request

import psutil


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=1000)
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "ctrl_ft.serve", "--model", arguments.model, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            with urllib.request.urlopen(f"{url}/v1/models") as response:
                codes = json.load(response)["data"][0]["control_codes"] or [None]
            memory = []

            def ask(number: int) -> int:
                body = {
                    "prompt": "It was" + " a" * (number % 5),
                    "control_code": codes[number % len(codes)],
                    "seed": number,
                }
                with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
                    memory.append(psutil.Process(server.pid).memory_info().rss / 1e9)
                    return json.load(response)["usage"]["completion_tokens"]

            ask(0)
            for clients, count in ((1, 30), (16, arguments.requests)):
                began = time.perf_counter()
                with concurrent.futures.ThreadPoolExecutor(clients) as pool:
                    tokens = sum(pool.map(ask, range(count)))
                rate = tokens / (time.perf_counter() - began)
                print(f"{clients} clients, {count} requests, none failed: {rate:.0f} tokens/s")
            fifth = len(memory) // 5
            print("Most GB resident in each fifth:", [round(max(memory[n * fifth :][:fifth]), 2) for n in range(5)])
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
