"""Each family maps its config and its weights' names in Hugging Face's layout to ours, and back."""

from ctrl_ft.families.ctrl import Ctrl
from ctrl_ft.families.family import Family
from ctrl_ft.families.gpt2 import Gpt2
from ctrl_ft.families.llama import Llama, Mistral, Qwen2, Qwen3

FAMILIES: dict[str, Family] = {family.name: family for family in (Ctrl(), Gpt2(), Llama(), Mistral(), Qwen2(), Qwen3())}
