"""Each family maps its config and its weights' names in Hugging Face's layout to ours, and back."""

from ctrl_ft.families.ctrl import Ctrl
from ctrl_ft.families.family import Family
from ctrl_ft.families.gemma3 import Gemma3
from ctrl_ft.families.gpt2 import Gpt2
from ctrl_ft.families.llama import Llama, Mistral, Qwen2, Qwen3
from ctrl_ft.families.olmo2 import Olmo2
from ctrl_ft.families.phi3 import Phi3
from ctrl_ft.families.smollm3 import SmolLM3

_ALL = Ctrl(), Gemma3(), Gpt2(), Llama(), Mistral(), Olmo2(), Phi3(), Qwen2(), Qwen3(), SmolLM3()
FAMILIES: dict[str, Family] = {family.name: family for family in _ALL}
