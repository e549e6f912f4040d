"""Gemma 2 and 3."""

from dataclasses import replace

from puna.models.architectures.architecture import Architecture, Traits
from puna.models.architectures.family import Draft, Family
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    """Published files leave out the scale of the scores, which is different at 27B."""
    a = replace(architecture, embedding_scale=architecture.width**0.5)
    if (a.name, len(a.layers)) in (("gemma2", 46), ("gemma3", 62)) and not model.has("attention.scale"):
        return a.changed(lambda _, mixer: replace(mixer, scale=(a.width // mixer.heads) ** -0.5))
    return a


def convert(draft: Draft) -> None:
    config = draft.config
    draft.metadata["attention.scale"] = config.positive("query_pre_attn_scalar") ** -0.5
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        draft.metadata[key] = config.number(key, 0.0)
    draft.add_one("_norm.weight")
    if config.flag("tie_word_embeddings"):
        draft.tensors.pop("output.weight", None)  # which llama.cpp would refuse


_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
# Multimodal checkpoints leave out whatever equals these.
_CONFIG = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
GEMMA3 = Family(
    "gemma3",
    ("gemma3_text", "gemma3"),
    Traits(
        halves=True, activation="gelu", post_norms=True, head_norms=True, window_period=6, local_rotary=True
    ),
    {"rope.freq_base_swa": 10000.0},
    refine,
    config=_CONFIG | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6},
    fixed={
        "hidden_activation": "gelu_pytorch_tanh",
        "use_bidirectional_attention": False,
        "attn_logit_softcapping": None,
    },
    names={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
    convert=convert,
)
GEMMA2 = replace(
    GEMMA3,
    name="gemma2",
    model_types=("gemma2",),
    traits=replace(GEMMA3.traits, head_norms=False, window_period=2, local_rotary=False),
    defaults={"attention.sliding_window": 4096, **_CAPS},
    config=_CONFIG | _CAPS,
    fixed={"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False},
)
FAMILIES = [GEMMA2, GEMMA3]
