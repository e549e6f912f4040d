"""Draws a token from a row of logits, as `Draw` specifies.

The default settings need only one kernel: after a step has swept the caches, each NumPy call costs as much as
all of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from puna.kernels.cpu.builder import F32, F64, Builder, Floats, Integers, Pointer, Real, Value
from puna.kernels.cpu.compiler import Compiler
from puna.kernels.cpu.elementary import LOG2_E, exp2, log
from puna.kernels.cpu.isa import Isa
from puna.kernels.draws import Draw, Odds

_MOST_INSERTED = 256
"""The largest top-k for which insertion beats sorting the vocabulary."""
_INFINITY = float("inf")


@dataclass(frozen=True)
class Drawn:
    picks: list[tuple[int | None, Odds | None]]
    queued = False

    def tokens(self) -> list[int | None]:
        return [token for token, _ in self.picks]

    def odds(self, row: int) -> Odds:
        odds = self.picks[row][1]
        assert odds is not None
        return odds

    def only(self, rows: Sequence[int]) -> "Drawn":
        return Drawn([self.picks[row] for row in rows])


def _insert_best(b: Builder, logits: Pointer, width: Value, ids: Pointer, count: Value) -> None:
    """Rank the best `count` ids. NaN counts as infinity; places that nothing fills hold -1."""
    best = b.array(F32, 1 + _MOST_INSERTED) + 1
    best[-1] = b.constant(F32, _INFINITY)
    with b.loop(0, count) as place:
        best[place], ids[place] = b.constant(F32, -_INFINITY), b.index(-1)
    with b.loop(0, width, 16) as start, b.when(~((logits + start).load(16) <= best[count - 1]).all()):
        with b.loop(start, (start + 16).min(width)) as token:
            logit = logits[token].equals(logits[token]).select(logits[token], _INFINITY)
            with b.when(logit > best[count - 1]):
                hole = b.variable(count - 1)
                with b.repeat(lambda: logit > best[hole.load() - 1]):
                    best[hole.load()], ids[hole.load()] = best[hole.load() - 1], ids[hole.load() - 1]
                    hole.store(hole.load() - 1)
                best[hole.load()], ids[hole.load()] = logit, token


def _gumbel(key: Value, token: Value) -> Value:
    z = key + token * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB  # the finalizer's last step does not reach the top 23 bits
    return -log(-log(((z >> 41).to(F32) + 0.5) * 2.0**-23))


def pick(
    b: Builder,
    isa: Isa,
    ranked: bool,
    *,
    logits: Floats,
    width: Value,
    ids: Integers,
    count: Value,
    key: Value,
    temperature: Real,
    top_p: Real,
    min_p: Real,
    xtc_threshold: Real,
) -> None:
    """Draw among the best `count` ids, which are `ranked` already or not. ids[0] gets the winner, or -1."""
    if not ranked:
        _insert_best(b, logits, width, ids, count)
    winner, top = b.variable(b.index(-1)), logits[ids[0].max(0)]

    def gap(place: Value) -> Value:
        return (ids[place] < 0).select(b.constant(F32, -_INFINITY), logits[ids[place].max(0)] - top)

    def odds(place: Value) -> Value:
        return exp2(gap(place) * LOG2_E).to(F64)

    with b.when((top < _INFINITY) & (top > -_INFINITY)):
        mass, before = (b.variable(b.constant(F64, 0.0)) for _ in range(2))
        with b.loop(0, count) as place:
            mass.store(mass.load() + odds(place))
        first, end = (b.variable(b.index(0)) for _ in range(2))

        def kept() -> Value:
            place = end.load().min(count - 1)
            within = (before.load() < top_p * mass.load()) | ~(top_p < 1.0)
            passes = within & (min_p <= odds(place)) & (gap(place) > -_INFINITY)
            return end.load().equals(0) | ((end.load() < count) & passes)

        with b.repeat(kept):
            before.store(before.load() + odds(end.load()))
            end.store(end.load() + 1)
        with b.when(xtc_threshold <= 0.5), b.loop(0, end.load()) as place:
            with b.when(xtc_threshold * before.load() <= odds(place)):
                first.store(place)
        record = b.variable(b.constant(F64, -_INFINITY))
        with b.loop(first.load(), (temperature > 0.0).select(end.load(), 0)) as place:
            score = gap(place).to(F64) / temperature + _gumbel(key, ids[place]).to(F64)
            with b.when(score > record.load()):
                record.store(score)
                winner.store(ids[place])
        with b.when(temperature <= 0.0):
            winner.store(ids[first.load()])
    ids[0] = winner.load()


def _ranking(logits: NDArray[np.float32], count: int) -> NDArray[np.int64]:
    """The best ids in order, with NaN as infinity. A sort of integers is far faster than a stable argsort."""
    bits = np.fmin(logits + 0, _INFINITY).view(np.int32)  # adding 0 makes the two zeros one
    rising = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (~rising).astype(np.int64) << 32 | np.arange(len(logits))
    return np.sort(np.partition(keys, count)[:count] if count < len(keys) else keys) & 0xFFFFFFFF


def _adjust(logits: NDArray[np.float32], draw: Draw) -> None:
    """Bans are added, not assigned, so that they hide no NaN."""
    if draw.mask is not None:
        allowed = np.unpackbits(np.frombuffer(draw.mask, np.uint8), count=len(logits), bitorder="little")
        logits += np.array([-_INFINITY, 0], np.float32).take(allowed)
    if changes := draw.packed_changes(len(logits)):
        _, bias, factor, amount = np.frombuffer(changes, np.float32).reshape(-1, 4).T
        biased = logits[ids := np.frombuffer(changes, np.int32)[::4]] + bias
        logits[ids] = np.where(biased > 0, biased / factor, biased * factor) - amount
    if draw.top_n_sigma > 0 and len(finite := logits[logits > -_INFINITY]):
        logits[logits < finite.max() - draw.top_n_sigma * finite.std(dtype=np.float64)] = -_INFINITY


def _typical(logits: NDArray[np.float32], ids: NDArray[np.int64], share: float) -> NDArray[np.int64]:
    if not np.isfinite(logits[ids[0]]):
        return ids
    ids = ids[logits[ids] > -_INFINITY]
    gaps = logits[ids[0]] - logits[ids].astype(np.float64)
    chances = np.exp(-gaps) / np.exp(-gaps).sum()
    distances = np.abs(gaps - (chances * gaps).sum())
    order = np.argsort(distances)
    last = np.searchsorted(np.cumsum(chances[order])[:-1], share, "right")
    kept: NDArray[np.int64] = ids[distances <= distances[order[last]]]
    return kept


def _odds(logits: NDArray[np.float32], token: int, alternatives: int) -> Odds:
    top = logits.max()
    total = float(top + np.log(np.exp(logits - top).sum(dtype=np.float64)))
    best = _ranking(logits, alternatives).tolist() if alternatives else []
    return Odds(
        float(logits[token]) - total, [(i, float(logits[i]) - total) for i in best if logits[i] > -_INFINITY]
    )


def draw_token(compiler: Compiler, logits: NDArray[np.float32], draw: Draw) -> tuple[int | None, Odds | None]:
    """`logits` may be overwritten."""
    raw = logits if draw.alternatives is None else logits.copy()
    if draw.mask is not None or draw.biases or draw.penalties or draw.top_n_sigma > 0:
        with np.errstate(invalid="ignore", over="ignore"):
            _adjust(logits, draw)
    best_wins = draw.temperature <= 0 and draw.typical_p >= 1 and draw.xtc_threshold > 0.5
    count = 1 if best_wins else min(draw.top_k, len(logits)) if draw.top_k > 0 else len(logits)
    ranked = count > _MOST_INSERTED or draw.typical_p < 1
    ids = _ranking(logits, count) if ranked else np.empty(count, np.int64)
    if draw.typical_p < 1:
        ids = _typical(logits, ids, draw.typical_p)
    compiler.kernel(pick, ranked).run(
        logits=logits,
        width=len(logits),
        ids=ids,
        count=len(ids),
        key=draw.key,
        temperature=draw.temperature,
        top_p=draw.top_p,
        min_p=draw.min_p,
        xtc_threshold=draw.xtc_threshold,
    )
    if (token := int(ids[0])) < 0:
        return None, None
    return token, None if draw.alternatives is None else _odds(raw, token, draw.alternatives)
