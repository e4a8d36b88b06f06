"""A GGUF has our ids and our text in llama.cpp: with tokenizers that each hold one trap, and with the published ones.

docs/contributing.md says how to fill the folder that CTRL_FT_TOKENIZERS names.
"""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.exports import codes, gguf, ollama
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers import conversation, loading
from ctrl_ft.tokenizers.huggingface import added_token
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights.opening import open_model
from tests import chat, families
from tests.chat import turns
from tests.oracle.test_llama import assert_exported, their_logits, their_model
from tests.oracle.test_runtimes import llama_server, transformers
from tests.support import built, logits_of, random_model

PUBLISHED = sorted(Path(os.environ["CTRL_FT_TOKENIZERS"]).iterdir()) if os.environ.get("CTRL_FT_TOKENIZERS") else []
TEXTS = [
    "It whale's  shipWhale I'LL 12345.\n\n café 🐋 ½ 日本語 привет",
    "def f(x):\n    if x:\n\t\treturn  1\r\n" + " " * 40 + "end",
    " a leading space",
    "\nAfter a break <b>bold</b> <table> <think> a/b\n/c",
]
SYSTEM = {"role": "system", "content": "Be brief."}
_TIDE = {"name": "tide", "description": "<é>", "parameters": {"type": "object", "properties": {}}}
CHATS = [
    {"messages": turns("Hi")},
    {"messages": turns(TEXTS[0], "It is.", TEXTS[1])},
    {"messages": turns(" Why? ", "\nSo.\n", "And 2+2?")},
    {"messages": [SYSTEM, *turns("Hi")]},
    {"messages": turns("Hi"), "tools": [{"type": "function", "function": _TIDE}]},
]


def differences(tokenizer, family, path, form="conversations", texts=TEXTS, raw=()):
    source = random_model(family, tokenizer, 1, context=512, heads=2)
    return differences_of(dataclasses.replace(source, taught=Taught(form)), path, texts, raw)


def differences_of(source, path, texts=TEXTS, raw=()):
    """What llama.cpp reads or prints otherwise than we do, as (what, theirs, ours). `raw` texts have no code."""
    tokenizer = source.tokenizer
    gguf.write(source, path / "out", "float32")
    with llama_server(path / "out/model.gguf") as client:

        def ask(route, **body):
            return client.post(route, json=body).raise_for_status().json()

        def ids_of(text):
            return ask("/tokenize", content=text, add_special=True)["tokens"]

        found = [(text, ids_of(text), [*tokenizer.beginning, *tokenizer.encode_markup(text)]) for text in raw]
        for text in texts:
            # The docs ask for this space.
            gap = " " * (tokenizer.adds_space == "first" and ollama.has_roles(source) and not text.startswith(" "))
            ours = source.codes.window("A", tokenizer.encode(text).tolist())
            found.append((text, ids_of(codes.texts(source)["A"] + gap + text), ours))
        for body in CHATS:
            variables = {"tools": body["tools"]} if "tools" in body else {}
            try:
                answered = conversation.read([*body["messages"], turns("", "Aye.")[1]], variables=variables)
                source.layout.examples(answered)
            except InputError:  # The template has no place for a part of it, so no model is tuned on it.
                assert body not in CHATS[:3]
                continue
            ours = source.codes.window(
                "A", source.layout.prompt(conversation.read(body["messages"], variables=variables)).ids
            )
            body = body | {"chat_template_kwargs": {"control_code": "A"}}
            prompt = ask("/apply-template", **body)["prompt"]
            found.append((prompt, ids_of(prompt), ours))
            forced = {"max_tokens": 1, "logit_bias": [[tokenizer.ends[0], 100]]}
            found.append(
                (prompt, [ask("/v1/chat/completions", **body, **forced)["usage"]["prompt_tokens"]], [len(ours)])
            )
        # Every token that can be written, after a word, since a first space is dropped.
        unwritten, word = {*tokenizer.special, *tokenizer.ends}, tokenizer.encode("It").tolist()
        whole = [i for i in range(len(tokenizer)) if i not in unwritten and "\ufffd" not in tokenizer.decode([i])]
        for start in range(0, len(whole), 1000):
            ids = word + whole[start : start + 1000]
            found.append((start, ask("/detokenize", tokens=ids)["content"].lstrip(), tokenizer.decode(ids).lstrip()))
    return [each for each in found if each[1] != each[2]]


@pytest.mark.skipif(not PUBLISHED, reason="needs the published tokenizers in the folder CTRL_FT_TOKENIZERS")
@pytest.mark.parametrize("folder", PUBLISHED or [Path("none")], ids=lambda folder: folder.name)
def test_a_family_under_its_published_tokenizer(folder, tmp_path):
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    settings = families.CONFIGS[folder.name.partition("-")[0]] | {"max_position_embeddings": 2048}
    settings |= {key: len(theirs) for key in settings if key.startswith("vocab_size")}
    if not settings["model_type"].startswith(("gemma", "olmo3")):  # llama.cpp would take a window for the context.
        settings = {key: value for key, value in settings.items() if "sliding" not in key}
    base = shutil.copytree(folder, tmp_path / "base")
    generation = base / "generation_config.json"
    ends = generation.read_bytes() if generation.exists() else b"{}"
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings)).eval()
    model.save_pretrained(base)
    generation.write_bytes(ends)
    source, ids = (
        open_model(str(base)),
        theirs.apply_chat_template(turns(TEXTS[0]), add_generation_prompt=True).input_ids,
    )
    if "strftime_now" not in theirs.chat_template:
        laid_out = source.layout.prompt(conversation.read(turns(TEXTS[0])), heals=False).ids
        assert ids[-len(laid_out) :] == laid_out
    expected = their_logits(model, ids[-40:])
    np.testing.assert_allclose(logits_of(built(source), ids[-40:]), expected, atol=1e-4)
    exported = api.export(model=base, format="huggingface", output=tmp_path / "exported")
    assert_exported(their_logits(their_model(exported), ids[-40:]), expected, exported)

    assert differences_of(families.with_a_code(source), tmp_path) == []


def adding(path, texts, merges=(), **flags):
    """The tokenizer in `path` with more added tokens, and with merges whose results join its vocabulary."""
    description = json.loads((path / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in description["added_tokens"]}
    for piece in [*map("".join, merges), *texts]:
        vocabulary.setdefault(piece, len(vocabulary))
    description["model"]["merges"] += [list(pair) for pair in merges]
    description["added_tokens"] += [added_token(vocabulary[text], text, **flags) for text in texts]
    (path / "tokenizer.json").write_text(json.dumps(description))
    return loading.load(path)


ROLES = "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + '<|end|>\\n' }}{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt }}"  # noqa: E501
ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]


def test_indents_that_are_added_tokens_are_printed_as_spaces(tmp_path):
    path = chat.write_sentencepiece(tmp_path, is_legacy=True)
    tokenizer = adding(path, ["▁▁", "▁▁▁▁"], [("▁", "▁"), ("▁▁", "▁▁")], special=False)
    assert differences(tokenizer, "llama", tmp_path) == []


def test_a_bos_from_the_template_and_line_breaks_that_are_added_tokens(tmp_path):
    assert differences(loading.load(chat.write_gemma(tmp_path)), "llama", tmp_path) == []


@pytest.mark.parametrize("form", ["conversations", "text"])
def test_white_space_after_phi_3s_roles_is_dropped(form, tmp_path):
    adding(chat.write_sentencepiece(tmp_path, ROLES, is_legacy=True), ["<unk>", "<|endoftext|>"])
    tokenizer = adding(tmp_path, ROLE_TOKENS, rstrip=True)
    cases = {"texts": TEXTS} if form == "text" else {"texts": [], "raw": ["<|user|>\nIt<|end|>\n<|assistant|>\n"]}
    assert differences(tokenizer, "phi3", tmp_path, form, **cases) == []


def test_white_space_around_phi_4s_roles_is_dropped(tmp_path):
    tokenizer = adding(chat.write_chatml(tmp_path, ROLES), ROLE_TOKENS, lstrip=True, rstrip=True)
    assert differences(tokenizer, "phi3", tmp_path) == []
    assert "\\n" not in (tmp_path / "out/Modelfile").read_text()


@pytest.mark.parametrize("date", ["strftime_now('%d %b %Y')", "'26 Jul 2024'"])
def test_the_date_is_that_of_training(date, tmp_path):
    dated = f"{{% if date_string is not defined %}}{{% set date_string = {date} %}}{{% endif %}}{{{{ date_string }}}}"
    assert differences(loading.load(chat.write_chatml(tmp_path, dated + chat.CHAT_ML)), "llama", tmp_path) == []


@pytest.mark.parametrize(
    "ending", ["'<think>' if add_generation_prompt and enable_thinking", "'T' if tools is not none"]
)
def test_thinking_and_tools_are_off_as_they_were_in_training(ending, tmp_path):
    template = chat.CHAT_ML + "{{ " + ending + " }}"
    assert differences(loading.load(chat.write_chatml(tmp_path, template)), "llama", tmp_path) == []
