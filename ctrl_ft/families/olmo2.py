"""OLMo 2: Llama with its norms after each sub-layer, and one norm over all heads' queries and one over their keys."""

from ctrl_ft.families.llama import Llama


class Olmo2(Llama):
    name, gguf = "olmo2", "olmo2"
    names = {
        **Llama.names,
        "attention_out_norm": ["post_attention_layernorm"],
        "mlp_out_norm": ["post_feedforward_layernorm"],
    }
    defaults = {"vocab_size": 50304, "rms_norm_eps": 1e-5}
    traits = {"norm_places": "after", "qk_norm": "whole"}
