from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.tokenizers.gpt2 import Gpt2Tokenizer

BYTES = Gpt2Tokenizer.of_bytes()


@given(st.text())
def test_the_byte_tokenizer_gives_utf8_and_back(text):
    assert BYTES.encode(text).tolist() == list(text.encode())
    assert BYTES.decode(BYTES.encode(text)) == text


def test_text_that_spells_a_special_token_stays_text(distilgpt2):
    tokenizer, text = distilgpt2.tokenizer, "Hello world<|endoftext|><|code:50257|>"
    ids = tokenizer.encode(text)
    assert ids[:2].tolist() == [15496, 995]
    assert ids.max() < tokenizer.end_of_text
    assert tokenizer.decode(ids) == text
