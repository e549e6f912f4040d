"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from puna.models.architectures.architecture import Traits
from puna.models.architectures.family import Family

FAMILIES = [
    Family("qwen2", ("qwen2",), Traits(halves=True, biases=("attn_q", "attn_k", "attn_v"))),
    Family("qwen3", ("qwen3",), Traits(halves=True, head_norms=True), config={"head_dim": 128}),
    Family(
        "qwen3moe",
        ("qwen3_moe",),
        Traits(halves=True, head_norms=True, experts=True),
        config={"norm_topk_prob": False},
        fixed={"norm_topk_prob": True},
    ),
]
