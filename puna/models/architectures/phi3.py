"""Phi-3, Phi-3.5 and Phi-4."""

from dataclasses import replace

from puna.models.architectures.architecture import Architecture, Traits
from puna.models.architectures.family import Family
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    """The long models give a window that is wider than their context."""
    wide = model.integer("attention.sliding_window", 0) >= architecture.context
    return architecture.changed(lambda _, mixer: replace(mixer, window=0)) if wide else architecture


FAMILIES = [
    Family(
        "phi3",
        ("phi3",),
        Traits(halves=True, window_period=0, fused=("attn_qkv", "ffn_up")),
        refine=refine,
        config={"rms_norm_eps": 1e-5, "partial_rotary_factor": 1, "original_max_position_embeddings": 4096},
        names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    )
]
