import openai
import pytest

from tests import chat
from tests.serving.calling import CALLS, tokenizer_with
from tests.serving.servers import serving_here
from tests.support import random_model


@pytest.fixture(scope="module")
def calling_client(tmp_path_factory):
    """A client of a model that can call tools. Its template opens a thought only when it is asked to."""
    reply = chat.REPLY + "{{ '<think>\\n' if add_generation_prompt and enable_thinking }}"
    tokenizer = tokenizer_with(CALLS["JSON"], tmp_path_factory.mktemp("tokenizer"), reply)
    with serving_here(random_model(tokenizer=tokenizer, layers=1, context=400)) as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
