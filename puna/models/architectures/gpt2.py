"""GPT-2."""

from puna.models.architectures.architecture import Traits
from puna.models.architectures.family import Draft, Family
from puna.models.rearranging import transposed


def convert(draft: Draft) -> None:
    draft.metadata.setdefault("feed_forward_length", 4 * draft.config.integer("hidden_size"))
    draft.change(tuple(f"{name}.weight" for name in _MATRICES), transposed)


_MATRICES = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
FAMILIES = [
    Family(
        "gpt2",
        ("gpt2",),
        Traits(
            activation="gelu",
            gated=False,
            layer_norm=True,
            positions=True,
            biases=_MATRICES,
            fused=("attn_qkv",),
        ),
        config={"tie_word_embeddings": True, "rms_norm_eps": 1e-5},
        aliases={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
            "max_position_embeddings": "n_positions",
            "rms_norm_eps": "layer_norm_epsilon",
        },
        fixed={
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        names={
            "wte": "token_embd",
            "wpe": "position_embd",
            "ln_1": "attn_norm",
            "attn.c_attn": "attn_qkv",
            "attn.c_proj": "attn_output",
            "ln_2": "ffn_norm",
            "mlp.c_fc": "ffn_up",
            "mlp.c_proj": "ffn_down",
            "ln_f": "output_norm",
        },
        convert=convert,
    )
]
