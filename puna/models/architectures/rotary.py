"""How fast each pair of a head's elements turns with the position."""

import numpy as np

from puna.models.source import ModelSource
from puna.models.vectors import floats

DIVISORS = "rope_freqs.weight"
"""Llama 3 stores its scaling as one divisor a pair."""


def frequencies(source: ModelSource, family: str, head_size: int) -> tuple[float, ...]:
    """Radians a position. Pairs past the rotary dimensions stand still."""
    key = f"{family}.rope"
    dimensions = source.integer(f"{key}.dimension_count", head_size, low=2, high=head_size)
    if dimensions % 2:
        raise source.error(f"{key}.dimension_count should be even, not {dimensions}")
    base = source.number(f"{key}.freq_base", 10000.0)
    divisors = np.full(dimensions // 2, _linear_factor(source, key))
    if DIVISORS in source.tensors:
        divisors *= floats(source.tensor(DIVISORS, dimensions // 2))
    if not (base > 0 and (divisors > 0).all()):
        raise source.error(f"{key}.freq_base, the scaling factor and {DIVISORS} should all be positive")
    turning = base ** (-np.arange(0, dimensions, 2) / dimensions) / divisors
    return (*turning.tolist(), *[0.0] * ((head_size - dimensions) // 2))


def _linear_factor(source: ModelSource, key: str) -> float:
    scaling = source.text(f"{key}.scaling.type", "linear")
    if scaling not in ("none", "linear"):
        raise source.error(f"RoPE scaling {scaling!r} is not supported; puna has linear and Llama 3's")
    if source.number(f"{key}.scaling.attn_factor", 1.0) != 1:
        raise source.error(f"{key}.scaling.attn_factor is not supported")
    if scaling == "none":
        return 1.0
    # Older files call the factor scale_linear. Zero means that there is none.
    return source.number(f"{key}.scaling.factor", source.number(f"{key}.scale_linear", 0.0)) or 1.0
