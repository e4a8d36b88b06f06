import numpy as np
import torch
import transformers

from ctrl_ft.labelling.encoder_files import open_encoder
from tests.labelling.encoders import write_encoder


def test_a_converted_bert_gives_the_mean_states_of_transformers(tmp_path):
    folder = write_encoder(tmp_path / "bert", ["whale", "ship"])
    texts = ["A whale, and no ship!", "ship", "Zürich 42 whale whale ships"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    model = transformers.BertModel.from_pretrained(folder, add_pooling_layer=False).eval()
    with torch.no_grad():
        means = [model(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0].mean(0) for text in texts]
    expected = torch.nn.functional.normalize(torch.stack(means)).numpy()
    np.testing.assert_allclose(open_encoder(str(folder), True)(texts), expected, atol=0.01)


def test_the_converted_entailment_model_gives_the_probabilities_of_transformers(entailment):
    pairs = [
        ("Thou shalt not steal.", "You must not steal."),
        ("He sold the ship.", "He sold the ship to a whaler."),
        ("The soup came cold, twice.", "The soup was hot."),
        ("Let thy word be verified.", "Make your word come true."),
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(entailment.name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(entailment.name).eval()
    with torch.no_grad():
        logits = torch.cat([model(**tokenizer(*pair, return_tensors="pt")).logits for pair in pairs])
    expected = logits.softmax(1)[:, model.config.label2id["entailment"]]
    np.testing.assert_allclose(entailment(pairs), expected, atol=0.03)
