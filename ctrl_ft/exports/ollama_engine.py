"""What Ollama needs of a GGUF file, and what it does differently from llama.cpp.

Ollama 0.24 runs Gemma 3 and 4, Ministral 3, Qwen3, Qwen3.5 and LFM2 in an engine of its own, and the rest in an older
llama.cpp.
"""

import gguf

from ctrl_ft.families import FAMILIES
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer

_WINDOW_PERIODS = {"gemma3_text": 6, "olmo3": 4}  # Every nth block has no window, whatever the file says.
_GEMMA3_STRETCHED_DEPTHS = (34, 48, 62)  # Those of the 4B, 12B and 27B models.
_GEMMA3_STRETCH = 8  # The RoPE factor of a model of such a depth, whatever the file says.
_WITHOUT_YARN_FACTOR = ("qwen3", "qwen35", "lfm2")  # In these it leaves out YaRN's attention factor.


def ignores_template(architecture: Architecture) -> bool:
    """Whether Ollama lays out this model's chats itself, without the Modelfile's template and so without a code."""
    return FAMILIES[architecture.family].gguf == "gemma4"


def ignores_yarn_factor(architecture: Architecture) -> bool:
    """Whether the model has a YaRN attention factor that Ollama leaves out, so that the weights must hold it."""
    has_yarn = architecture.rope is not None and architecture.rope.scaling == "yarn"
    return has_yarn and FAMILIES[architecture.family].gguf in _WITHOUT_YARN_FACTOR


def unsupported(architecture: Architecture) -> str | None:
    """The setting of this model that llama.cpp follows and Ollama does not, or None if it has no such."""
    period = _WINDOW_PERIODS.get(architecture.family)
    slides = [block.window is not None for block in architecture.blocks]
    if period and slides != [(index + 1) % period != 0 for index in range(architecture.layers)]:
        return "order of sliding windows"
    rope = architecture.rope
    if architecture.family != "gemma3_text" or rope is None:
        return None
    is_stretched = architecture.layers in _GEMMA3_STRETCHED_DEPTHS
    if rope.scaling == "yarn" or (is_stretched and rope.factor != _GEMMA3_STRETCH):
        return "RoPE scaling"
    return None


def _add_rope_keys(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    rope = architecture.rope
    if writer.arch == "mistral3" and rope:
        writer.add_float32("mistral3.rope.scaling_beta", rope.query_growth)  # Left out, it would be 0.1.
        if rope.scaling == "yarn" and rope.attention_factor == 1:
            writer.add_float32("mistral3.rope.scaling.mscale", 1.0)
            writer.add_float32("mistral3.rope.scaling.mscale_all_dim", 1.0)
    local_ropes = [block.rope for block in architecture.blocks if block.window and block.rope]
    if writer.arch == "gemma3" and local_ropes:
        writer.add_float32("gemma3.rope.local.freq_base", local_ropes[0].theta)


def _add_tokenizer_keys(writer: gguf.GGUFWriter, tokenizer: HuggingFaceTokenizer) -> None:
    if tokenizer.ends:
        writer.add_array("tokenizer.ggml.eos_token_ids", list(tokenizer.ends))
    if writer.arch in ("gemma3", "gemma4") and len(tokenizer.ends) == 1:
        writer.add_eot_token_id(tokenizer.ends[0])  # Left out, token 106 would end a text.
    if writer.arch == "gemma4" and tokenizer.description["model"].get("byte_fallback"):
        # It tokenizes by these, where llama.cpp goes by the scores.
        writer.add_token_merges([" ".join(pair) for pair in tokenizer.merges])


def add_keys(writer: gguf.GGUFWriter, architecture: Architecture, tokenizer: HuggingFaceTokenizer) -> None:
    """Add the metadata that Ollama reads under other keys than llama.cpp does."""
    _add_rope_keys(writer, architecture)
    _add_tokenizer_keys(writer, tokenizer)
