"""The playground's main path in Firefox, and streaming behind nginx, all on loopback: check_playground.py MODEL

It needs firefox, geckodriver and nginx on the PATH, and selenium. The model needs two codes or more.
"""

import argparse
import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from measuring import serving
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

NGINX = """daemon off; pid nginx.pid; events {{}}
http {{ access_log off; server {{ listen 127.0.0.1:{port}; location /writer/ {{
proxy_pass {url}/; proxy_set_header Host $http_host; }} }} }}"""


@contextlib.contextmanager
def behind_nginx(url: str) -> Iterator[str]:
    """With its default buffering, and under a path of its own. The server holds Host against Origin."""
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(NGINX.format(port=port, url=url))
        with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                time.sleep(1)
                yield f"http://127.0.0.1:{port}/writer"
            finally:
                nginx.terminate()


def check_streaming(url: str) -> None:
    """The whole answer fits in nginx's buffer, so if it were held back, it would come all at once."""
    body = {"prompt": "It was", "max_tokens": 96, "stream": True, "seed": 0}
    urllib.request.urlopen(f"{url}/v1/completions", b"{}").close()
    began = time.perf_counter()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        times = [time.perf_counter() - began for line in response if line.startswith(b"data: ")]
    assert times[0] < times[-1] / 2, times
    print(
        f"Behind nginx, the first of {len(times)} events came after {times[0]:.2f} s, the last after {times[-1]:.2f}."
    )


def check_firefox(url: str) -> None:
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = shutil.which("firefox") or shutil.which("firefox-esr")
    with webdriver.Firefox(options, webdriver.FirefoxService(shutil.which("geckodriver"))) as browser:

        def texts(selector: str) -> list[str]:
            return [element.text for element in browser.find_elements("css selector", selector)]

        def wait_for(selector: str) -> None:
            WebDriverWait(browser, 120).until(lambda _: browser.find_elements("css selector", selector))

        browser.get(f"{url}/")
        browser.find_element("id", "prompt").send_keys(webdriver.Keys.CONTROL, webdriver.Keys.ENTER)
        wait_for("#samples[aria-busy=false] article")
        first = texts("article .text")
        browser.find_element("id", "temperature").send_keys(webdriver.Keys.LEFT * 5)
        wait_for("#samples[aria-busy=false] .before")
        assert len(first) == len(texts(".before")) > 2 and all(len(text) > len("It was") for text in first), first
        browser.find_element("id", "text").send_keys(first[0])
        browser.find_element("css selector", "#attribute button").click()
        wait_for("#ranking progress")
        assert not any(texts("[role=alert]"))
        print(f"Firefox {browser.capabilities['browserVersion']} wrote {len(first)} samples twice, and ranked a text.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    with serving(parser.parse_args().model) as (address, _), behind_nginx(address) as proxied:
        check_streaming(proxied)
        check_firefox(proxied)
