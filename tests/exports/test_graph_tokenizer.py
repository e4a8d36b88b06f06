import json

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.exports.saved_model.graph_tokenizer import GraphTokenizer, ragged
from tests.support import shared

AWKWARD = st.sampled_from(
    [*"aaaelsw 1@'\n\r\t\0\4½\x1c\x85\xa0\u2028\u3000é東🐋", "  ", "'ll", "</w>", "<unk>", "<|endoftext|>"]
)
TEXTS = st.lists(AWKWARD).map("".join) | st.text(st.characters(exclude_categories=["Cs", "Cn"]))


@pytest.fixture(scope="module", params=["ctrl_tokenizer", "real_ctrl_tokenizer", "distilgpt2", "smollm2"])
def pair(request):
    found = request.getfixturevalue(request.param)
    tokenizer = getattr(found, "tokenizer", found)
    return tokenizer, GraphTokenizer(tokenizer)


@given(st.lists(TEXTS, min_size=1, max_size=6))
def test_it_encodes_as_the_library_does(pair, texts):
    tokenizer, graph = pair
    assert graph.encode(tf.constant(texts)).to_list() == [tokenizer.encode(text).tolist() for text in texts]


@given(st.data(), TEXTS)
def test_it_decodes_as_the_library_does(pair, data, prompt):
    tokenizer, graph = pair
    ids = data.draw(
        st.lists(st.integers(0, len(tokenizer) - 2) | st.sampled_from([tokenizer.newline or 200, 100, 130]))
    )
    assert graph.decode(ragged([ids]), tf.constant([prompt])).numpy()[0].decode() == tokenizer.decode(ids, prompt)


def test_it_encodes_the_expected_texts_and_whole_books(pair):
    tokenizer, graph = pair
    texts = [json.loads(line)["text"] for line in (shared("ctrl-vocab") / "expected.jsonl").read_bytes().splitlines()]
    texts += [path.read_text(encoding="utf-8")[:100_000] for path in shared("corpora").glob("*.txt")]
    assert graph.encode(tf.constant(texts)).to_list() == [tokenizer.encode(text).tolist() for text in texts]
