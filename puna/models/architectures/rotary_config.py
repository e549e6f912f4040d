"""What a checkpoint's config.json says of RoPE, as the GGUF keys and tensors that `rotary` reads."""

from math import log, sqrt

import numpy as np

from puna.kernels.formats import Tensor
from puna.models.architectures import rotary
from puna.models.architectures.family import unconvertible
from puna.models.rearranging import of_floats
from puna.models.source import Fields, Value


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
        raise unconvertible(config, "partial_rotary_factor")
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
            original = rope.positive("original_max_position_embeddings")
            cycles = original * rotary.plain_frequencies(dimensions, base) / (2 * np.pi)
            ramp = [rope.positive("low_freq_factor"), rope.positive("high_freq_factor")]
            kept = np.interp(cycles, ramp, [0, 1])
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
        amplitude = sqrt(1 + log(max(factor, 1), original))
        return keys | {"attn_factor": rope.positive("attention_factor", amplitude)}
    amplitude = usual = rotary.yarn_amplitude(factor)
    if rope.number("mscale", 0) and rope.number("mscale_all_dim", 0):
        amplitude = rotary.yarn_amplitude(factor, rope.positive("mscale"))
        amplitude /= rotary.yarn_amplitude(factor, rope.positive("mscale_all_dim"))
    return keys | {
        "factor": factor,
        "attn_factor": rope.positive("attention_factor", amplitude) / usual,
        "yarn_beta_fast": rope.number("beta_fast", 0) or 32.0,
        "yarn_beta_slow": rope.number("beta_slow", 0) or 1.0,
        "yarn_truncate": rope.flag("truncate", True),
    }
