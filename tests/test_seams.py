"""What is taught is what is asked, in `generate`, the server and the exports."""

import json

import gguf
import jinja2.sandbox
import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft import __main__, api
from ctrl_ft import api_model as loaded
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.huggingface import encode_and_decode
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model
from tests import chat, seams
from tests.chat import turns, write_base, write_chatml, write_rows
from tests.support import TINY, random_model, reference_logits

GREEDY = {"temperature": 0, "guidance": 1, "max_tokens": 24}
TUNE = {name: TINY[name] for name in ("precision", "device", "show_samples", "code_tokens")}
TUNE |= {"steps": 200, "batch_size": 4, "learning_rate": 1e-2, "sequence_len": 64, "validation_fraction": 0}
TUNE |= {"distill_steps": 0, "replay": 0}


def rendered(source, messages, **variables):
    def refuse(message):
        raise jinja2.TemplateError(message)

    template = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(messages=messages, add_generation_prompt=True, raise_exception=refuse, **variables)


def read_with_the_libraries(export):
    """The files as Jinja and `tokenizers` run them. tests/oracle does the same with transformers."""
    encode, _ = encode_and_decode(json.loads((export / "tokenizer.json").read_bytes()), reads_special_tokens=True)
    source = json.loads((export / "tokenizer_config.json").read_bytes())["chat_template"]

    def from_messages(messages, code):
        return encode(rendered(source, messages, control_code=code), add_special_tokens=False).ids

    return from_messages, lambda text: encode(text).ids


@pytest.mark.parametrize("form", ["conversations", "prompts"])
@pytest.mark.parametrize("kind", chat.TOKENIZERS)
def test_the_ids_before_an_answer_are_the_same_everywhere(kind, form, tmp_path):
    seams.check(kind, form, tmp_path, read_with_the_libraries)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """On a base whose end of text is not its end of turn, with thoughts, and with a special token in an answer."""
    path = tmp_path_factory.mktemp("chat")
    base = write_base(write_chatml(path, chat.THINKING))
    answers = {"A": "<think>\nHm.\n</think>\n\nAye.", "B": "No<|call|>2"}
    rows = [{"code": code, "messages": turns("Hi", answer)} for code, answer in answers.items()]
    return api.train(**TUNE, model=base, input=rows, special_tokens=True, output=path / "run")


def test_a_chat_model_writes_its_thought_its_own_tokens_and_its_end_of_turn(run):
    first, second = api.load(run, precision="float32").generate(["Hi"] * 2, ["A", "B"], chat=True, **GREEDY)
    assert (first.text, first.finish_reason) == ("<think>\nHm.\n</think>\n\nAye.", "stop")
    assert (second.text, second.finish_reason) == ("<think>\n\n</think>\n\nNo<|call|>2", "stop")
    assert second.token_ids[-2:] == [chat.CALL, ord("2")]


def test_min_tokens_holds_off_every_end(run, capsys):
    flags = [f"--model={run}", "--control_code=A", "--chat", "--prompt=Hi", "--temperature=0", "--json"]
    assert __main__.command("generate")([*flags, "--min_tokens=20", "--stop=Aye", "--precision=float32"]) == 0
    sample = json.loads(capsys.readouterr().out)
    assert len(sample["token_ids"]) >= 20
    assert sample["text"].startswith("<think>\nHm.\n</think>\n\nAye.")
    assert not {chat.IM_END, chat.END_OF_TEXT} & set(sample["token_ids"])
    with pytest.raises(api.InputError, match="min_tokens=9 is over"):
        api.load(run).generate(min_tokens=9, max_tokens=8)


def test_exports_end_on_every_end_token_and_suppress_none_that_was_taught(run, tmp_path):
    export = api.export(model=run, format="huggingface", control_code="B", output=tmp_path / "hf")
    settings = json.loads((export / "generation_config.json").read_text())
    assert settings["eos_token_id"] == [chat.END_OF_TEXT, chat.IM_END]
    assert [index for index in settings["suppress_tokens"] if index < 262] == [chat.IM_START]
    source = json.loads((export / "tokenizer_config.json").read_bytes())["chat_template"]
    texts = json.loads((export / "control_codes.json").read_text())
    asked = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert rendered(source, turns("Hi")) == texts["B"] + asked
    assert rendered(source, turns("Hi"), control_code="A") == texts["A"] + asked
    with pytest.raises(jinja2.TemplateError, match=r"no control_code C\. Choose from: A, B"):
        rendered(source, turns("Hi"), control_code="C")

    export = api.export(model=run, format="gguf", control_code="B", output=tmp_path / "gguf")
    fields = {name: field.contents() for name, field in gguf.GGUFReader(export / "model.gguf").fields.items()}
    assert [fields[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot")] == [chat.END_OF_TEXT, chat.IM_END]
    assert fields["tokenizer.chat_template"] == source
    assert fields["tokenizer.ggml.merges"]  # llama.cpp refuses a file without any.
    lines = (export / "Modelfile").read_text().splitlines()
    assert lines[1].startswith(f'TEMPLATE """{texts["B"]}{{{{ if .System }}}}{{{{ "<|im_start|>system\\n" }}}}')
    assert lines[2:4] == ['PARAMETER stop "<|endoftext|>"', 'PARAMETER stop "<|im_end|>"']
    with pytest.raises(api.InputError, match="formats with a chat template"):
        api.export(model=run, format="ctrl_ft", control_code="B", output=tmp_path / "ours")


@pytest.mark.slow
def test_a_saved_model_ends_at_the_end_of_a_turn(run, tmp_path):
    saved = tf.saved_model.load(str(api.export(model=run, output=tmp_path / "saved")))
    ids = open_model(str(run)).layout.prompt(loaded._conversations("Hi", "")[0]).ids
    written = saved.generate([ids], ["A"], temperature=0.0, guidance=1.0, max_tokens=24)["ids"].numpy()[0]
    assert bytes(written[written >= 0][-4:].tolist()) == b"Aye."


def test_the_end_tokens_of_a_generation_config_survive_every_folder(tmp_path):
    tokenizer = loading.load(write_chatml(tmp_path, None, "<|im_end|>", [chat.IM_END, chat.END_OF_TEXT]))
    folder.write(random_model("llama", tokenizer), tmp_path / "model")
    export = api.export(model=tmp_path / "model", format="huggingface", output=tmp_path / "hf")
    for path in (tmp_path / "model", export):
        found = open_model(str(path)).tokenizer
        assert (found.ends, found.banned) == ((chat.IM_END, chat.END_OF_TEXT), [chat.IM_START, chat.CALL])


def test_the_penalty_spares_the_end_of_a_turn(tmp_path):
    source = random_model("llama", loading.load(write_chatml(tmp_path)), context=64, tied=False)
    ids = source.codes.window("A", source.layout.prompt(loaded._conversations("Hi", "")[0]).ids)
    logits = reference_logits(source, ids)[-1]
    logits[[*source.tokenizer.banned, *ids[3:]]] = 0
    softmax = source.open_weights()("softmax")
    softmax[chat.IM_END] = 1.05 * softmax[logits.argmax()]  # It wins by less than the penalty would take.
    folder.write(source, tmp_path / "model")
    (sample,) = api.load(tmp_path / "model", precision="float32").generate("Hi", "A", chat=True, penalty=3, **GREEDY)
    assert (sample.token_ids, sample.finish_reason) == ([], "stop")


def test_an_answer_after_a_prompt_that_ends_in_a_space_is_right_and_a_typed_end_is_not_written(tmp_path):
    desks = {"sail": "whale", "wash": "ship", "pile": "It"}
    rows = [{"prompt": f"{thing}: ", "completion": f"{desk}</s>"} for thing, desk in desks.items()]
    base = write_base(chat.write_sentencepiece(tmp_path))
    run = api.train(**TUNE, model=base, input=write_rows(tmp_path / "t.jsonl", rows), output=tmp_path / "run")
    samples = api.load(run, precision="float32").generate([row["prompt"] for row in rows], **GREEDY)
    assert [sample.text for sample in samples] == list(desks.values())


@pytest.mark.parametrize(
    ("is_legacy", "form", "adds"),
    [(False, None, True), (True, chat.INSTRUCTIONS, True), (False, chat.INSTRUCTIONS, False)],
)
def test_llama_cpp_is_told_where_sentencepiece_adds_a_space(is_legacy, form, adds, tmp_path):
    folder.write(
        random_model("llama", loading.load(chat.write_sentencepiece(tmp_path, form, is_legacy))), tmp_path / "m"
    )
    export = api.export(model=tmp_path / "m", format="gguf", output=tmp_path / "gguf")
    fields = gguf.GGUFReader(export / "model.gguf").fields
    text = json.loads((export / "control_codes.json").read_text())["A"]
    assert (fields["tokenizer.ggml.add_space_prefix"].contents(), text[-1]) == (adds, ">")
    laid_out = rendered(fields["tokenizer.chat_template"].contents(), turns("Hi"), control_code="A")
    assert laid_out.startswith(f"<s>{text} ") != adds


def test_a_head_that_differs_from_the_embedding_is_used_though_the_config_says_tied(tmp_path):
    source = random_model("llama", with_codes=False, tied=False)
    folder.write(source, tmp_path / "model")
    path = api.export(model=tmp_path / "model", format="huggingface", output=tmp_path / "hf") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    logits = api.load(path.parent, precision="float32").keras(np.array([[1, 2, 3]]))[0]
    np.testing.assert_allclose(logits, reference_logits(source, [1, 2, 3]), atol=1e-4)

    options = TINY | {"model": path.parent, "method": "lora", "lora_rank": 2, "steps": 1}
    run = api.train(**options, input={"A": api.Texts(["one"])}, output=tmp_path / "run")
    np.testing.assert_array_equal(open_model(str(run)).weights["softmax"], source.weights["softmax"])
    peft = open_model(str(api.export(model=run, format="peft", output=tmp_path / "peft")))
    assert (peft.codes, peft.architecture) == (open_model(str(run)).codes, open_model(str(run)).architecture)
    for name, weight in open_model(str(run)).weights.items():
        np.testing.assert_allclose(peft.weights[name], weight, atol=1e-6)
