"""How fast each pair of a head's elements turns with the position, and how much it is magnified."""

from dataclasses import replace
from math import ceil, floor, log, pi

import numpy as np
from numpy.typing import NDArray

from puna.kernels.operands import Attention
from puna.models.source import ModelSource
from puna.models.vectors import floats

DIVISORS = "rope_freqs.weight"
"""Llama 3 and Gemma 4 store their scaling as one divisor a pair."""
SHORT, LONG = "rope_factors_short.weight", "rope_factors_long.weight"
"""LongRoPE's divisors, for a context within the original one and beyond it."""
ORIGINAL = "rope.scaling.original_context_length"


def rotation(
    model: ModelSource, dimensions: int, base: float, scaled: bool
) -> tuple[NDArray[np.float64], float]:
    """Radians a position for each pair, and the amplitude."""
    scaling = model.text("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn", "longrope"):
        raise model.error(f"RoPE scaling {scaling!r} is not supported; puna has linear, YaRN and LongRoPE")
    # Older files call the factor scale_linear. Zero means that there is none.
    factor = model.factor("rope.scaling.factor", model.factor("rope.scale_linear", 0.0)) or 1.0
    if scaling == "none" or not scaled:
        factor = 1.0
    divisors = _divisors(model, dimensions // 2) if scaled else np.ones(1)
    if not (base > 1 and (divisors > 1e-9).all()):
        raise model.error(f"{model.prefix}rope.freq_base should be above 1, and RoPE's factors positive")
    frequencies = plain_frequencies(dimensions, base) / divisors
    frequencies[frequencies < 1e-25] = 0  # a divisor of 1e30 marks a pair that stands still
    amplitude = model.factor("rope.scaling.attn_factor", 1.0) or 1.0
    if scaling != "yarn" or not scaled:
        return frequencies / factor, amplitude
    damping = yarn_amplitude(factor, model.factor("rope.scaling.yarn_log_multiplier", 0.0))
    slowed = _yarn_shares(model, dimensions, base)
    return frequencies * (1 - slowed + slowed / factor), amplitude * yarn_amplitude(factor) / damping


def plain_frequencies(dimensions: int, base: float) -> NDArray[np.float64]:
    return base ** (-np.arange(0, dimensions, 2) / dimensions)


def unturned(attention: Attention) -> Attention:
    return replace(attention, frequencies=(0.0,) * len(attention.frequencies), amplitude=1)


def yarn_amplitude(factor: float, multiplier: float = 1) -> float:
    return 1 + 0.1 * multiplier * log(max(factor, 1))


def original_context(model: ModelSource) -> int:
    return model.integer(ORIGINAL, 0) or model.integer("context_length", low=1)


def _divisors(model: ModelSource, pairs: int) -> NDArray[np.float64]:
    if DIVISORS in model.tensors:
        name = DIVISORS
    elif SHORT in model.tensors or LONG in model.tensors:
        name = LONG if model.integer("context_length") > original_context(model) else SHORT
    else:
        return np.ones(pairs)
    return floats(model.tensor(name, pairs)).astype(np.float64)


def _yarn_shares(model: ModelSource, dimensions: int, base: float) -> NDArray[np.float64]:
    """From 0 for pairs that turn often within the original context, to 1 for those that turn seldom."""

    def pair_with(key: str, default: float) -> float:
        turns = model.factor(f"rope.scaling.{key}", default) or default
        return dimensions / 2 * log(original_context(model) / (2 * pi * turns), base)

    first, last = pair_with("yarn_beta_fast", 32), pair_with("yarn_beta_slow", 1)
    if model.flag("rope.scaling.yarn_truncate", True):
        first, last = floor(first), ceil(last)
    first, last = max(first, 0), min(last, dimensions - 1)
    return np.clip((np.arange(dimensions // 2) - first) / max(last - first, 1e-3), 0, 1)
