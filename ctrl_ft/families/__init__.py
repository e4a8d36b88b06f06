"""Each family maps its config and its weights' names in Hugging Face's layout to ours, and back."""

from ctrl_ft.families import ctrl, gemma, gpt2, granite, lfm2, llama, olmo, phi3, qwen3_5, smollm3
from ctrl_ft.families.family import Family

_ALL = (
    *(ctrl.Ctrl(), gpt2.Gpt2(), gemma.Gemma3(), gemma.Gemma4(), granite.Granite(), granite.GraniteMoeHybrid()),
    *(lfm2.Lfm2(), llama.Llama(), llama.Mistral(), llama.Ministral(), llama.Ministral3(), olmo.Olmo2(), olmo.Olmo3()),
    *(phi3.Phi3(), llama.Qwen2(), llama.Qwen3(), qwen3_5.Qwen3_5(), smollm3.SmolLM3()),
)
FAMILIES: dict[str, Family] = {family.name: family for family in _ALL}
