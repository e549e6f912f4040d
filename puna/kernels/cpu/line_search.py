"""The search for a group's line that `formats/schemes.py` describes. Each lane has a group of its own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import inf
from typing import NamedTuple

from puna.kernels.cpu.builder import F32, I32, Builder, Pointer, Value
from puna.kernels.cpu.elementary import nearest_integer
from puna.kernels.formats.schemes import DAMPING, Scheme, bias


class Line(NamedTuple):
    scale: Value
    minimum: Value


def _size(x: Value) -> Value:
    return x.b.call(f"llvm.fabs.{x.type}", x.type, x)


def _larger(a: Value, b: Value) -> Value:
    return (_size(b) > _size(a)).select(b, a)


def _inverse(x: Value) -> Value:
    return (_size(x) > 1e-30).select(x.b.constant(x.type, 1.0) / x, 0.0)


def _rounded(x: Value, span: tuple[int, int]) -> Value:
    return x.max(span[0]).min(span[1]) + 1.5 * 2**23 - 1.5 * 2**23


class Sums(NamedTuple):
    """Over a group, each term times its weight's emphasis: q is a level, and r the error left by it."""

    one: Value
    q: Value
    r: Value
    qq: Value
    qr: Value
    rr: Value

    def improve(self, line: Line, has_minimum: bool, floor: float) -> tuple[Value, Line]:
        """The least-squares line for these levels whose minimum is at least `floor`, and its error."""
        one, q, r, qq, qr, rr = self
        if not has_minimum:
            tilt = qr * _inverse(qq)
            return rr - tilt * qr, Line(line.scale + tilt, line.minimum)
        lift = ((r * qq - q * qr) * _inverse(one * qq * (1 + DAMPING) - q * q)).min(line.minimum - floor)
        tilt = (qr - lift * q) * _inverse(qq)
        error = rr - tilt * (qr - lift * q) - lift * (r * 2.0 - lift * one)
        return error, Line(line.scale + tilt, line.minimum - lift)


class Variables:
    def __init__(self, *initial: Value) -> None:
        self._slots = [value.b.variable(value) for value in initial]

    def load(self) -> list[Value]:
        return [slot.load() for slot in self._slots]

    def store(self, values: Iterable[Value]) -> None:
        for slot, value in zip(self._slots, list(values), strict=True):
            slot.store(value)

    def add(self, *terms: Value) -> None:
        self.store(map(Value.__add__, self.load(), terms))

    def keep_least(self, *values: Value) -> None:
        """In each lane, take `values` if their first is less than the first that is held."""
        held = self.load()
        self.store(map((values[0] < held[0]).select, values, held))


@dataclass(frozen=True)
class Group:
    scheme: Scheme
    x: Pointer
    emphasis: Pointer

    @property
    def zero(self) -> Value:
        return self.x.b.constant(self.x.element, 0.0)

    def rounding(self, line: Line) -> Callable[[Value], tuple[Value, Value, Value]]:
        """From a weight to its level, how far it lies above that, and its code."""
        scheme, inverse = self.scheme, _inverse(line.scale)

        def nearest(x: Value) -> tuple[Value, Value, Value]:
            x = x + line.minimum if scheme.format.has_minimum else x
            if table := scheme.table:
                # Above its four bits, the code carries its level.
                code = x.b.constant(I32[x.type.lanes], table[0][0] * 16 + table[0][1])
                for (below, earlier), (above, later) in pairwise(table):
                    step = x.b.constant(code.type, (above - below) * 16 + later - earlier)
                    code += (x * inverse > (below + above) / 2).select(step, 0)
                level = (code & -16).to(F32) * (1 / 16)
            else:
                level = _rounded(x * inverse, scheme.levels)
                code = nearest_integer(level) + bias(scheme.levels)
            return level, (-level).fma(line.scale, x), code

        return nearest

    def measure(self, line: Line) -> Sums:
        nearest, totals = self.rounding(line), Variables(*[self.zero] * 6)
        with self.x.b.loop(0, self.scheme.format.group, 4) as at:
            s = Sums(*totals.load())
            for i in range(4):
                w, (q, r, _) = self.emphasis[at + i], nearest(self.x[at + i])
                wq, wr = w * q, w * r
                s = Sums(s.one + w, s.q + wq, s.r + wr, wq.fma(q, s.qq), wr.fma(q, s.qr), wr.fma(r, s.rr))
            totals.store(s)
        return Sums(*totals.load())

    def fit(self, weighted: bool) -> Line:
        """Step 1. It also sets the emphasis, which holds the importances at first if `weighted`."""
        b, scheme, zero, members = self.x.b, self.scheme, self.zero, range(self.scheme.format.group)
        has_minimum, floor = scheme.format.has_minimum, 0.0 if scheme.groups > 1 else -inf
        low, high = (_fold(pick, [self.x[i] for i in members]) for pick in (Value.min, Value.max))
        peak = _larger(low, high)
        low, high = (low.min(-floor), high) if has_minimum else (peak, zero)

        def through(lowest: Value | float, highest: Value | float) -> Line:
            scale = (high - low) / (zero + highest - lowest)
            if scheme.power_of_two:
                scale = (scale.view(I32) & 0x7F800000).view(F32)
            return Line(scale, scale * lowest - low if has_minimum else zero)

        starts, refits = scheme.effort(weighted)
        if scheme.power_of_two and len(starts) == 1:
            return through(*starts[0])
        inverse = _inverse(_size(peak))
        for i in members:
            emphasis = _size(self.x[i]).fma(inverse, scheme.flat_emphasis(weighted))
            self.emphasis[i] = emphasis * self.emphasis[i] if weighted else emphasis
        best, ends = Variables(zero + inf, *through(*starts[0])), _constants(b, starts)
        with b.loop(0, len(starts) + refits) as index:
            at = index.min(len(starts) - 1) * 2
            line = Line(*map((index < len(starts)).select, through(ends[at], ends[at + 1]), best.load()[1:]))
            sums = self.measure(line)
            error, line = (sums.rr, line) if scheme.power_of_two else sums.improve(line, has_minimum, floor)
            best.keep_least(error, *line)
        return Line(*best.load()[1:])

    def choose_factors(self, line: Line, units: Line) -> tuple[Line, Sums]:
        """Step 3. The sums are for fitting the units: a level counts as many times as its factor."""
        b, scheme = self.x.b, self.scheme
        steps = range(-scheme.reach, scheme.reach + 1)
        moves = list(product(steps, steps if scheme.format.has_minimum else [0]))
        centre = [
            _rounded(value * _inverse(unit), scheme.factors) for value, unit in zip(line, units, strict=True)
        ]
        best, table = Variables(self.zero + inf, *[self.zero] * 8), _constants(b, moves)
        with b.loop(0, 2 * len(moves), 2) as at:
            f, m = (_rounded(centre[i] + table[at + i], scheme.factors) for i in range(2))
            s = self.measure(Line(f * units.scale, m * units.minimum))
            best.keep_least(s.rr, f, m, *map(Value.__mul__, s[:5], (m * m, m * f, m, f * f, f)), s.rr)
        _, f, m, *sums = best.load()
        return Line(f, m), Sums(*sums)


def _fold(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """By halves, so that the steps overlap."""
    half = len(values) // 2
    return combine(_fold(combine, values[:half]), _fold(combine, values[half:])) if half else values[0]


def largest(values: Sequence[Value]) -> Value:
    """In size, with its sign."""
    return _fold(_larger, values)


def _constants(b: Builder, pairs: Sequence[tuple[float, float]]) -> Pointer:
    array = b.array(F32, 2 * len(pairs))
    array.store(b.vector(F32, (float(number) for pair in pairs for number in pair)))
    return array
