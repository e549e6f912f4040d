"""Draws a token from a row of logits, as `Draw` specifies."""

from dataclasses import dataclass
from math import isfinite, log

import numpy as np
from numpy.typing import NDArray

from puna.kernels.backend import Draw, Floats

Ids = NDArray[np.intp]

_BINS = 1024
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))


@dataclass(frozen=True)
class Drawn:
    ids: list[int | None]

    def ready(self) -> bool:
        return True

    def tokens(self) -> list[int | None]:
        return self.ids


def _contenders(logits: Floats, top_k: int) -> Ids:
    """Ids in rising order, among which are the best `top_k` and any NaN."""
    if not 0 < top_k < len(logits):
        return np.arange(len(logits))
    pool = logits
    if top_k <= _BINS // 4 and len(logits) > _BINS:
        # The k-th highest of the bins' maxima is a close lower bound on the k-th highest logit.
        pool = logits[: len(logits) // _BINS * _BINS].reshape(-1, _BINS).max(axis=0)
    return np.flatnonzero(~(logits < np.partition(pool, -top_k)[-top_k]))


def _uniform(key: int, ids: Ids) -> NDArray[np.float64]:
    z = ids.astype(np.uint64) * _GOLDEN + np.uint64(key)
    for shift, factor in _MIX:
        z = (z ^ (z >> shift)) * factor
    # The finalizer's last step, z ^ (z >> 31), does not reach the top 23 bits.
    return ((z >> np.uint64(41)) + 0.5) / 2**23


def draw_token(logits: Floats, draw: Draw) -> int | None:
    """The biases are added to `logits` in place."""
    if draw.biases:
        with np.errstate(invalid="ignore"):
            logits[list(draw.biases)] += np.fromiter(draw.biases.values(), np.float32)
    if draw.temperature <= 0:
        token = int(logits.argmax())  # the first NaN, if there is one
        return token if isfinite(logits[token]) else None

    ids = _contenders(logits, draw.top_k)
    scores = logits[ids].astype(np.float64)
    best = scores.max()
    if not isfinite(best):
        return None
    scores -= best
    if draw.top_k > 0:
        order = np.argsort(-scores, kind="stable")[: draw.top_k]
        ids, scores = ids[order], scores[order]
    mass = np.exp(scores).sum()
    # Every cut keeps a prefix of the ranking, so min-p can go first and leave less to sort. So can a floor
    # below which the candidates together weigh less than top-p leaves out.
    floor = min(1.0, max(draw.min_p, (1 - draw.top_p) / len(ids)))
    if floor > 0:
        kept = scores >= log(floor)
        ids, scores = ids[kept], scores[kept]
    if draw.top_p < 1:
        order = np.argsort(-scores, kind="stable")
        order = order[: 1 + np.exp(scores[order]).cumsum().searchsorted(draw.top_p * mass)]
        ids, scores = ids[order], scores[order]
    return int(ids[(scores / draw.temperature - np.log(-np.log(_uniform(draw.key, ids)))).argmax()])
