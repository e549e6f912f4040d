"""The keys of a checkpoint's config.json that all families share, as the GGUF keys that say the same."""

import numpy as np
from numpy.typing import NDArray

from puna.models.architectures.family import Draft, Family
from puna.models.architectures.rotary_config import rope_metadata
from puna.models.architectures.settings import (
    MAX_CONTEXT,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCABULARY,
    MAX_WIDTH,
    all_but_every,
)
from puna.models.source import Fields, Value

_SIZES = {
    "feed_forward_length": "intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
"""Those that some models lack."""


def start_draft(config: Fields, family: Family) -> Draft:
    """The only tensors in it are RoPE's."""
    width = config.integer("hidden_size", low=1, high=MAX_WIDTH)
    heads = config.integer("num_attention_heads", low=1, high=MAX_HEADS)
    size, traits = config.integer("head_dim", width // heads, low=2, high=512), family.traits
    metadata: dict[str, Value] = {
        "block_count": config.integer("num_hidden_layers", low=1, high=MAX_LAYERS),
        "context_length": config.integer("max_position_embeddings", low=1, high=MAX_CONTEXT),
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": config.integer("num_key_value_heads", heads, low=1),
        "attention.key_length": size,
        "attention.value_length": size,
        traits.epsilon_key: config.number("rms_norm_eps", 1e-6),
        "vocab_size": config.integer("vocab_size", low=1, high=MAX_VOCABULARY),
        **{key: config.integer(name) for key, name in _SIZES.items() if config.integer(name, 0)},
    }
    if experts := config.integer("num_local_experts", config.integer("num_experts", 0)):
        metadata["expert_count"] = experts
    if traits.window_period is not None:
        metadata["attention.sliding_window"] = config.integer("sliding_window", 0)
    if traits.window_period:
        period = config.integer("sliding_window_pattern", traits.window_period, low=1)
        metadata["attention.sliding_window_pattern"] = layer_types(config, "sliding_attention", period)
    if traits.positions:
        return Draft(config, metadata, {})
    rope, tensors = rope_metadata(config, size, partial="partial_rotary_factor" in family.config)
    if traits.local_rotary:
        local = config.section("rope_parameters").section("sliding_attention")
        if local.text("rope_type", "default") != "default":
            raise config.error("RoPE scaling in layers with a window cannot be converted")
        base = config.positive("rope_local_base_freq", 1e4)
        rope["rope.freq_base_swa"] = local.positive("rope_theta", base)
    return Draft(config, metadata | rope, tensors)


def layer_types(config: Fields, kind: str, period: int) -> NDArray[np.bool_]:
    """Which layers are of this kind, not full attention: those listed, or all but each `period`-th."""
    count = config.integer("num_hidden_layers")
    if not config.has("layer_types"):
        return all_but_every(period, count)
    types = config.texts("layer_types")
    if len(types) != count or any(name not in (kind, "full_attention") for name in types):
        raise config.error(f"layer_types should be {kind} or full_attention for each of {count} layers")
    return np.array([name == kind for name in types])
