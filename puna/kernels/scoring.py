"""How well rows of logits predict a text. Written over NumPy or CuPy, so it runs where the logits are."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LOG_RANGE = 16
"""A stored distribution reaches this far below its likeliest token, in nats."""
_TOP_CODE = 65535
_LOGITS_AT_ONCE = 1 << 23

Distributions = NDArray[np.void]
"""One `distribution_type` a row."""

SCORE_TYPE = np.dtype([("loss", "f8"), ("base_loss", "f8"), ("divergence", "f8"), ("same_top", "?")])
"""A loss is minus the target's log-probability. The divergence is KL(base || these logits)."""


def distribution_type(vocabulary: int) -> np.dtype[np.void]:
    """A token's log-probability is lowest + scale * code. This is also how llama.cpp's files hold them."""
    return np.dtype([("scale", "<f4"), ("lowest", "<f4"), ("codes", "<u2", vocabulary + vocabulary % 2)])


class Scored(NamedTuple):
    scores: NDArray[np.void]
    """One `SCORE_TYPE` a row. Without a base, only the loss means anything."""
    distributions: Distributions
    """Empty unless asked for."""


def score(
    xp: ModuleType,
    to_host: Callable[[Any], NDArray[Any]],
    logits: Any,
    targets: Sequence[int],
    base: Distributions | None,
    keep: bool,
) -> Scored:
    """`logits` is an array of `xp`, with a row for each target."""
    count, vocabulary = logits.shape
    scores = np.zeros(count, SCORE_TYPE)
    kept = np.zeros(count if keep else 0, distribution_type(vocabulary))
    at_once = max(1, _LOGITS_AT_ONCE // vocabulary)
    for rows in (slice(first, first + at_once) for first in range(0, count, at_once)):
        log_p = logits[rows] - logits[rows].max(axis=1, keepdims=True)
        log_p -= xp.log(xp.exp(log_p).sum(axis=1, keepdims=True))
        at_targets = xp.arange(len(log_p)), xp.asarray(targets[rows])
        scores["loss"][rows] = -to_host(log_p[at_targets])
        if base is not None:
            scale, lowest, codes = (xp.asarray(np.array(base[f][rows])) for f in ("scale", "lowest", "codes"))
            log_base = scale[:, None] * codes[:, :vocabulary] + lowest[:, None]
            terms = xp.where(log_base > -LOG_RANGE, xp.exp(log_base) * (log_base - log_p), 0)
            scores["base_loss"][rows] = -to_host(log_base[at_targets])
            scores["divergence"][rows] = to_host(terms.sum(axis=1))
            scores["same_top"][rows] = to_host(log_base.argmax(axis=1) == log_p.argmax(axis=1))
        if keep:
            highest = log_p.max(axis=1)
            lowest = xp.maximum(log_p.min(axis=1), highest - LOG_RANGE)
            scale = (highest - lowest) / _TOP_CODE
            steps = (log_p - lowest[:, None]) / xp.where(scale > 0, scale, 1)[:, None]
            kept["scale"][rows], kept["lowest"][rows] = to_host(scale), to_host(lowest)
            kept["codes"][rows, :vocabulary] = to_host(xp.rint(steps.clip(0, _TOP_CODE)).astype(np.uint16))
    return Scored(scores, kept)
