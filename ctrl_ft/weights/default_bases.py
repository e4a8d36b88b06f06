"""The bases that `--model auto` chooses among: the three sizes of SmolLM2, which share one tokenizer."""

from typing import NamedTuple

from ctrl_ft.families import FAMILIES
from ctrl_ft.families.family import Config
from ctrl_ft.model.architecture import Architecture

_CHAT_SUFFIX = "-Instruct"
_VOCABULARY = 49152
_CONTEXT = 8192
_DOWNLOADED_BYTES_PER_WEIGHT = 2


class DefaultBase(NamedTuple):
    """One size. Its shape is written here, so that choosing among them needs no network."""

    name: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    methods: tuple[str, ...]  # The better first.

    def named(self, is_for_chat: bool) -> str:
        """Its name on the hub, or that of its form for conversations."""
        return self.name + _CHAT_SUFFIX if is_for_chat else self.name

    @property
    def architecture(self) -> Architecture:
        config = {
            "vocab_size": _VOCABULARY,
            "max_position_embeddings": _CONTEXT,
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.hidden,
            "tie_word_embeddings": True,
        }
        return FAMILIES["llama"].read(Config(self.name, config))

    @property
    def download_bytes(self) -> int:
        return _DOWNLOADED_BYTES_PER_WEIGHT * self.architecture.parameters


# The largest first. Tuning every weight of that one would take 80 GB of disk, and is done only on request.
SIZES = (
    DefaultBase("HuggingFaceTB/SmolLM2-1.7B", 24, 2048, 32, 32, 8192, ("lora",)),
    DefaultBase("HuggingFaceTB/SmolLM2-360M", 32, 960, 15, 5, 2560, ("full", "lora")),
    DefaultBase("HuggingFaceTB/SmolLM2-135M", 30, 576, 9, 3, 1536, ("full", "lora")),
)


def is_one(name: str) -> bool:
    """Whether a model's name is that of a default base, in either form."""
    return any(name.removesuffix(_CHAT_SUFFIX) == size.name for size in SIZES)


def is_for_chat(name: str) -> bool:
    return name.endswith(_CHAT_SUFFIX)
