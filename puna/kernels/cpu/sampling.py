"""Draws a token from a row of logits, as `Draw` specifies.

It is one kernel because, after a step has swept the caches, each NumPy call costs as much as all of it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from puna.kernels.cpu.builder import F32, F64, Builder, Floats, Integers, Pointer, Real, Value
from puna.kernels.cpu.compiler import Compiler
from puna.kernels.cpu.elementary import LOG2_E, exp2, log
from puna.kernels.cpu.isa import Isa
from puna.kernels.draws import Draw

_MOST_INSERTED = 256
"""The largest top-k for which insertion beats sorting the vocabulary."""
_INFINITY = float("inf")


@dataclass(frozen=True)
class Drawn:
    ids: list[int | None]

    def ready(self) -> bool:
        return True

    def tokens(self) -> list[int | None]:
        return self.ids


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
        record = b.variable(b.constant(F64, -_INFINITY))
        with b.loop(0, count) as place:
            within = (before.load() < top_p * mass.load()) | ~(top_p < 1.0)
            with b.when(place.equals(0) | (within & (min_p <= odds(place)))):
                before.store(before.load() + odds(place))
                score = gap(place).to(F64) / temperature + _gumbel(key, ids[place]).to(F64)
                with b.when(score > record.load()):
                    record.store(score)
                    winner.store(ids[place])
    ids[0] = winner.load()


def _ranking(logits: NDArray[np.float32]) -> NDArray[np.int64]:
    """All ids, best first and NaN as infinity. One sort of integers is far faster than a stable argsort."""
    bits = np.fmin(logits + 0, _INFINITY).view(np.int32)  # adding 0 makes the two zeros one
    rising = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return np.sort((~rising).astype(np.int64) << 32 | np.arange(len(logits))) & 0xFFFFFFFF


def draw_token(compiler: Compiler, logits: NDArray[np.float32], draw: Draw) -> int | None:
    """The biases are added to `logits` in place."""
    if draw.biases:
        with np.errstate(invalid="ignore"):
            logits[list(draw.biases)] += np.fromiter(draw.biases.values(), np.float32)
    greedy = draw.temperature <= 0
    count = 1 if greedy else min(draw.top_k, len(logits)) if draw.top_k > 0 else len(logits)
    ranked = count > _MOST_INSERTED
    ids = _ranking(logits) if ranked else np.empty(count, np.int64)
    compiler.kernel(pick, ranked).run(
        logits=logits,
        width=len(logits),
        ids=ids,
        count=count,
        key=draw.key,
        temperature=1.0 if greedy else draw.temperature,
        top_p=draw.top_p,
        min_p=draw.min_p,
    )
    return int(ids[0]) if ids[0] >= 0 else None
