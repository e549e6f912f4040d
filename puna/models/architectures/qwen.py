"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from puna.models.architectures.architecture import Traits
from puna.models.architectures.family import Family

FAMILIES = [
    Family("qwen2", Traits(halves=True, biases=("attn_q", "attn_k", "attn_v"))),
    Family("qwen3", Traits(halves=True, head_norms=True)),
    Family("qwen3moe", Traits(halves=True, head_norms=True, experts=True)),
]
