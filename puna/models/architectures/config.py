"""The keys of a checkpoint's config.json that all families share, as the GGUF keys that say the same."""

from math import log, sqrt

import numpy as np
from numpy.typing import NDArray

from puna.kernels.formats import Tensor
from puna.models.architectures import rotary
from puna.models.architectures.family import Draft, Family
from puna.models.architectures.settings import MAX_CONTEXT, MAX_HEADS, MAX_LAYERS, MAX_VOCABULARY, MAX_WIDTH
from puna.models.rearranging import of_floats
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
        rope["rope.freq_base_swa"] = local.positive(
            "rope_theta", config.positive("rope_local_base_freq", 1e4)
        )
    return Draft(config, metadata | rope, tensors)


def layer_types(config: Fields, kind: str, period: int) -> NDArray[np.bool_]:
    """Which layers are of this kind, not full attention: those listed, or all but each `period`-th."""
    count = config.integer("num_hidden_layers")
    if not config.has("layer_types"):
        return np.array([(index + 1) % period != 0 for index in range(count)])
    types = config.texts("layer_types")
    if len(types) != count or any(name not in (kind, "full_attention") for name in types):
        raise config.error(f"layer_types should be {kind} or full_attention for each of {count} layers")
    return np.array([name == kind for name in types])


def rope_settings(config: Fields) -> Fields:
    """Of the layers with no window. Older checkpoints keep some of them among the other keys."""
    own = config.section("rope_scaling" if config.metadata.get("rope_scaling") else "rope_parameters")
    own = own.section("full_attention") if own.has("full_attention") else own
    keys = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    return Fields(
        config.path, {key: config.metadata[key] for key in keys if config.has(key)} | dict(own.metadata)
    )


def rope_metadata(
    config: Fields, size: int, partial: bool = False
) -> tuple[dict[str, Value], dict[str, Tensor]]:
    """For heads of this size. Unless the family is `partial`, it turns all of a head."""
    rope = rope_settings(config)
    base, share = rope.positive("rope_theta", 10_000), rope.positive("partial_rotary_factor", 1)
    kind = "longrope" if rope.has("long_factor") else rope.text("rope_type", rope.text("type", "default"))
    dimensions = int(size * share) if partial else size
    if share > 1 or (share < 1 and not partial and kind != "proportional"):
        raise config.error("a checkpoint with this partial_rotary_factor cannot be converted")
    scaling: dict[str, Value] = {}
    divisors = {}
    match kind:
        case "default":
            pass
        case "linear":
            scaling = {"type": "linear", "factor": rope.positive("factor")}
        case "yarn" | "longrope":
            scaling = _stretching(rope, kind, config.integer("max_position_embeddings"))
            if kind == "longrope":
                names = {rotary.SHORT: "short_factor", rotary.LONG: "long_factor"}
                divisors = {name: rope.numbers(key, dimensions // 2) for name, key in names.items()}
        case "proportional":
            turns = np.arange(dimensions // 2) < int(share * size // 2)
            divisors = {rotary.DIVISORS: np.where(turns, rope.positive("factor", 1), 1e30)}
        case "llama3":
            # Pairs that turn often within the original context keep their rate; those that turn seldom are
            # slowed by the whole factor.
            frequencies = base ** -(np.arange(0, dimensions, 2) / dimensions)
            cycles = rope.positive("original_max_position_embeddings") * frequencies / (2 * np.pi)
            kept = np.interp(
                cycles, [rope.positive("low_freq_factor"), rope.positive("high_freq_factor")], [0, 1]
            )
            divisors = {rotary.DIVISORS: 1 / (kept + (1 - kept) / rope.positive("factor"))}
        case _:
            raise config.error(f"RoPE scaling of type {kind!r} cannot be converted")
    metadata: dict[str, Value] = {"rope.freq_base": base, "rope.dimension_count": dimensions}
    metadata |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
    return metadata, {name: of_floats(values) for name, values in divisors.items()}


def _stretching(rope: Fields, kind: str, context: int) -> dict[str, Value]:
    """YaRN's keys or LongRoPE's. GGUF's attn_factor multiplies the amplitude that YaRN has in any case."""
    original = rope.integer("original_max_position_embeddings", context, low=2)
    factor = rope.positive("factor", context / original)
    keys: dict[str, Value] = {"type": kind, "original_context_length": original}
    if kind == "longrope":
        return keys | {
            "attn_factor": rope.positive("attention_factor", sqrt(1 + log(max(factor, 1), original)))
        }
    amplitude = usual = rotary.yarn_amplitude(factor)
    if rope.number("mscale", 0) and rope.number("mscale_all_dim", 0):
        above, below = (
            rotary.yarn_amplitude(factor, rope.positive(key)) for key in ("mscale", "mscale_all_dim")
        )
        amplitude = above / below
    return keys | {
        "factor": factor,
        "attn_factor": rope.positive("attention_factor", amplitude) / usual,
        "yarn_beta_fast": rope.number("beta_fast", 0) or 32.0,
        "yarn_beta_slow": rope.number("beta_slow", 0) or 1.0,
        "yarn_truncate": rope.flag("truncate", True),
    }
