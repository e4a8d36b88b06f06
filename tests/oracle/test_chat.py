"""Chat templates and PEFT folders, against transformers and PEFT."""

import json

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.tokenizers import conversation, loading
from ctrl_ft.tokenizers.layout import Layout
from ctrl_ft.weights.opening import open_model
from tests import chat, seams
from tests.chat import turns
from tests.oracle.test_llama import assert_exported, save_random, their_logits, their_model, torch, transformers
from tests.support import TINY, built, logits_of, write_tokenizer

peft = pytest.importorskip("peft")


def read_with_transformers(export):
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)

    def from_messages(messages, code):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, control_code=code).input_ids

    return from_messages, lambda text: tokenizer(text).input_ids


@pytest.mark.parametrize("form", ["conversations", "prompts"])
@pytest.mark.parametrize("kind", chat.TOKENIZERS)
def test_transformers_puts_the_ids_before_an_answer_that_training_did(kind, form, tmp_path):
    seams.check(kind, form, tmp_path, read_with_transformers)


def test_a_bases_own_template_gives_the_ids_that_transformers_gives(tmp_path):
    path, tools = chat.write_chatml(tmp_path, chat.THINKING), [{"name": "tide", "description": "<é>"}]
    layout, theirs = Layout(loading.load(path)), transformers.PreTrainedTokenizerFast.from_pretrained(path)
    messages = turns("Is it 12?", "<think>\nHm.\n</think>\n\nIt is.", "Sure?", 'It is "')
    asked = conversation.read(messages[:3], variables={"tools": tools})
    expected = theirs.apply_chat_template(messages[:3], tools, add_generation_prompt=True).input_ids
    assert layout.prompt(asked).ids == expected
    begun = conversation.Conversation(messages, continues=True)
    assert layout.prompt(begun).ids == theirs.apply_chat_template(messages, continue_final_message=True).input_ids


@pytest.mark.parametrize("kind", ["qwen2", "llama"], ids=["tied", "untied"])
def test_a_merged_peft_model_never_prefers_a_codes_token(kind, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_random(kind, tmp_path / "base", num_hidden_layers=1)
    options = TINY | {"model": "base", "method": "lora", "lora_rank": 2, "steps": 10, "code_learning_rate": 1.0}
    run = api.train(**options, input=corpus, validation_fraction=0, output="run")
    ours = api.load(run, precision="float32")
    ids = ours.code_ids("Sea") + ours.encode("whale ship lash")
    expected = ours.keras(np.array([ids]))[0].numpy()
    export = api.export(model=run, format="peft", output="peft")
    merged = peft.AutoPeftModelForCausalLM.from_pretrained(export, dtype=torch.float32).merge_and_unload()
    merged.save_pretrained("merged")
    for model in (merged, their_model("merged")):
        assert_exported(their_logits(model, ids), expected, export)
    np.testing.assert_allclose(api.load(export, precision="float32").keras(np.array([ids]))[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "lora_alpha": 5},
        {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["lm_head"]},
    ],
)
def test_another_tools_peft_folder_opens_over_its_base(options, tmp_path):
    base, ids = save_random("qwen2", tmp_path / "base"), list(range(60, 80))
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=3, **options))
    for parameter in (parameter for parameter in theirs.parameters() if parameter.requires_grad):
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path / "peft")
    ours = built(open_model(str(tmp_path / "peft")))
    np.testing.assert_allclose(logits_of(ours, ids), their_logits(theirs, ids), atol=1e-3)

    path = tmp_path / "peft/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_dora": True}))
    with pytest.raises(api.InputError, match="use_dora"):
        api.load(tmp_path / "peft")


@pytest.mark.parametrize("start", [False, "gaussian", "orthogonal", "mica", "nora", "pissa", "pissa_niter_2", "olora"])
def test_an_adapter_has_pefts_logits_or_is_refused_if_its_start_changed_the_base(start, tmp_path):
    base, ids = save_random("qwen2", tmp_path / "base"), list(range(60, 80))
    before = (layer := base.model.layers[0].self_attn.q_proj).weight.clone()
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=start))
    for parameter in (parameter for parameter in theirs.parameters() if parameter.requires_grad):
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained(path := tmp_path / "peft")
    expected = their_logits(theirs, ids)
    if not torch.equal(before, layer.weight):
        with pytest.raises(api.InputError, match=f"{start}.*merge_and_unload"):
            api.load(path)
        theirs.merge_and_unload().save_pretrained(path := write_tokenizer(tmp_path / "merged", "llama3"))
    np.testing.assert_allclose(logits_of(built(open_model(str(path))), ids), expected, atol=1e-3)


def test_a_tied_config_over_another_head_is_read_as_transformers_reads_it(tmp_path):
    save_random("qwen2", tmp_path, tie_word_embeddings=False)
    path, ids = tmp_path / "config.json", list(range(60, 80))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    ours = api.load(tmp_path, precision="float32").keras(np.array([ids]))[0]
    np.testing.assert_allclose(ours, their_logits(their_model(tmp_path), ids), atol=1e-4)


def test_smollm2_ends_under_a_penalty_and_continues_an_answer_as_in_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, tokenizer = api.load(name, precision="float32"), transformers.AutoTokenizer.from_pretrained(name)
    theirs = their_model(name)
    ids = tokenizer.apply_chat_template(turns("Name the capital of Norway."), add_generation_prompt=True).input_ids
    penalize = transformers.RepetitionPenaltyLogitsProcessor(1.2)

    def sparing_the_end(seen, scores):
        return penalize(seen[seen != tokenizer.eos_token_id][None], scores)

    expected = theirs.generate(torch.tensor([ids]), max_new_tokens=48, logits_processor=[sparing_the_end])[
        0, len(ids) :
    ]
    (sample,) = ours.generate("Name the capital of Norway.", chat=True, temperature=0, max_tokens=48, penalty=1.2)
    assert [*sample.token_ids, tokenizer.eos_token_id] == expected.tolist()

    begun = turns("Name the capital of Norway.", '{"capital": "')
    ids = tokenizer.apply_chat_template(begun, continue_final_message=True).input_ids
    assert open_model(name).layout.prompt(conversation.Conversation(begun, continues=True)).ids == ids
