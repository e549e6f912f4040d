"""Small random models with each kind of layer."""

from functools import cache
from pathlib import Path

from puna.models.random_shapes import SHAPES
from puna.models.random_weights import random_source

WINDOW = 100

_EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 256}
_WINDOW = {"attention.sliding_window": WINDOW}
_DELTA_NET = {
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 128,
    "full_attention_interval": 2,
    "expert_shared_feed_forward_length": 256,
}
_GEMMA4 = {
    "attention.sliding_window_pattern": (True, False),
    "attention.head_count_kv": 2,
    "rope.dimension_count": 64,
    "rope.dimension_count_swa": 64,
    "attention.key_length_swa": 64,
    "attention.value_length_swa": 64,
}
_CHANGES = {
    "llama-8b": {},
    "gpt2-124m": {},
    "gemma2-9b": _WINDOW,
    "qwen35-9b": _DELTA_NET,
    "qwen3-30b-a3b": _EXPERTS,
    "qwen35-35b-a3b": _DELTA_NET | _EXPERTS,
    "gpt-oss-20b": _EXPERTS | _WINDOW,
    "gemma4-26b-a4b": _EXPERTS | _WINDOW | _GEMMA4,
}
NAMES = list(_CHANGES)


@cache
def small_source(name, mix="F16"):
    """Two layers of the model with this shape's name, much narrowed."""
    large = SHAPES[name]
    sizes = {"layers": 2, "width": 256, "ffn_width": 256, "heads": 4, "head_size": 64, "vocabulary": 515}
    kv_heads = 4 if large.kv_heads == large.heads else 2
    shape = large._replace(**sizes, kv_heads=kv_heads, settings={**large.settings, **_CHANGES[name]})
    return random_source(Path(name), shape, mix)
