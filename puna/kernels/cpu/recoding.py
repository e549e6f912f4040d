"""Weights from one format to another, both as files store them, through a tile of f32.

`formats/schemes.py` describes the search. A lane is a block, so nothing in it needs to cross lanes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise, product
from math import inf
from operator import or_
from typing import NamedTuple

from puna.kernels.cpu import cache_codes
from puna.kernels.cpu.builder import F32, I32, I64, Builder, ByteRows, Floats, Pointer, Table, Value
from puna.kernels.cpu.elementary import nearest_integer
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.readers import as_held
from puna.kernels.cpu.weights import look_up
from puna.kernels.formats import Format
from puna.kernels.formats.cache import CACHE_TYPES
from puna.kernels.formats.schemes import DAMPING, FLAT_EMPHASIS, SCHEMES, Part, Scheme, bias

TILE_WEIGHTS = 4096
"""A whole number of blocks for every lane."""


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
                code = x.b.constant(
                    I32[x.type.lanes], table[0][0] * 16 + table[0][1]
                )  # with its level above it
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
            emphasis = _size(self.x[i]).fma(inverse, FLAT_EMPHASIS)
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


def _constants(b: Builder, pairs: Sequence[tuple[float, float]]) -> Pointer:
    array = b.array(F32, 2 * len(pairs))
    array.store(b.vector(F32, (float(number) for pair in pairs for number in pair)))
    return array


def _transpose(out: Pointer, rows: Sequence[Pointer], count: int) -> None:
    """out[i] gets element i of every row."""
    b, lanes = out.b, len(rows)
    with b.loop(0, count, lanes) as at:
        vectors = [(row + at).load(lanes) for row in rows]
        for step in (1 << bit for bit in range(lanes.bit_length() - 1)):
            upper = b.vector(I32, (lane & step for lane in range(lanes))) > 0
            moved = [vector.shuffle(lane ^ step for lane in range(lanes)) for vector in vectors]
            vectors = [
                upper.select(own, moved[i ^ step]) if i & step else upper.select(moved[i ^ step], own)
                for i, own in enumerate(vectors)
            ]
        for i, vector in enumerate(vectors):
            out[at + i] = vector


def _store_units(isa: Isa, scheme: Scheme, units: Line, bits: Pointer) -> Line:
    """Step 2. Returns what the stored units stand for."""
    if scheme.power_of_two:
        bits[0] = (units.scale.view(I32) >> 23) + 1  # the table's levels are doubled
        return units
    sign = 1.0 if scheme.groups > 1 else -1.0  # a block of one group stores an offset
    scale, minimum = isa.to_half(units.scale), isa.to_half(units.minimum * sign)
    bits[0], bits[1] = scale.to(I32), minimum.to(I32)
    return Line(isa.from_half(scale), isa.from_half(minimum) * sign)


def _pack(isa: Isa, scheme: Scheme, numbers: dict[Part, Pointer], out: Pointer) -> None:
    b, size = out.b, scheme.format.block_bytes
    firsts = [min(at, size - 4) for at in range(0, size, 4)]  # the last word may overlap the one before
    words = b.array(I32[isa.lanes], len(firsts))
    for word, first in enumerate(firsts):
        masks: dict[tuple[Part, int, int], int] = defaultdict(int)  # bits that travel together
        for place, (part, index, bit) in enumerate(scheme.layout[8 * first : 8 * first + 32]):
            masks[part, index, bit - place] |= 1 << place
        words[word] = reduce(
            or_, (numbers[part][i].moved(by, 0) & mask for (part, i, by), mask in masks.items())
        )
    with b.loop(0, isa.lanes) as lane:
        for word, first in enumerate(firsts):
            (out + lane * size + first).view(I32).store((words + word).view(I32)[lane])


def _quantize_blocks(
    isa: Isa, scheme: Scheme, out: Pointer, values: Pointer, importances: Sequence[Pointer], sums: Pointer
) -> None:
    """A block for each lane."""
    b, format, vector = out.b, scheme.format, F32[isa.lanes]
    x, emphasis = (b.array(vector, format.block_weights) for _ in range(2))
    _transpose(x, [values + lane * format.block_weights for lane in range(isa.lanes)], format.block_weights)
    if importances:
        _transpose(emphasis, importances, format.block_weights)
    scales, minima = (b.array(vector, scheme.groups) for _ in range(2))
    numbers = {part: b.array(I32[isa.lanes], format.block_weights) for part in Part}

    def group(g: Value) -> Group:
        return Group(scheme, x + g * format.group, emphasis + g * format.group)

    with b.loop(0, scheme.groups) as g:
        scales[g], minima[g] = group(g).fit(bool(importances))
    largest = (_fold(_larger, [each[g] for g in range(scheme.groups)]) for each in (scales, minima))
    wanted = Variables(*(value / max(scheme.factors, key=abs) for value in largest))
    with b.loop(0, scheme.rounds):
        units = _store_units(isa, scheme, Line(*wanted.load()), numbers[Part.UNIT])
        if scheme.groups == 1:
            scales[0], minima[0] = units
        else:
            totals = Variables(*[b.constant(vector, 0.0)] * 6)
            with b.loop(0, scheme.groups) as g:
                factors, group_sums = group(g).choose_factors(Line(scales[g], minima[g]), units)
                totals.add(*group_sums)
                scales[g], minima[g] = map(Value.__mul__, factors, units)
                for part, factor in zip((Part.FACTOR, Part.MINIMUM_FACTOR), factors, strict=True):
                    numbers[part][g] = nearest_integer(factor) + bias(scheme.factors)
            wanted.store(Sums(*totals.load()).improve(units, format.has_minimum, 0.0)[1])
    with b.loop(0, scheme.groups) as g:
        nearest = group(g).rounding(Line(scales[g], minima[g]))
        with b.loop(g * format.group, (g + 1) * format.group) as i:
            _, error, numbers[Part.CODE][i] = nearest(x[i])
            _add_squares(sums, error, x[i])
    _pack(isa, scheme, numbers, out)


def _add_squares(sums: Pointer, *values: Value) -> None:
    for i, value in enumerate(values):
        sums[i] = value * value + sums[i]


def _load_floats(isa: Isa, format: Format, data: Pointer, at: Value) -> Value:
    if format.name == "F32":
        return (data.view(F32) + at).load(isa.lanes)
    kind = CACHE_TYPES[format.name.lower()]
    return cache_codes.decode(isa, kind, data.view(cache_codes.cell(kind)) + at, isa.lanes)[0]


def _store_floats(isa: Isa, format: Format, out: Pointer, at: Value, x: Value) -> None:
    stored = x if format.name == "F32" else cache_codes.encode(isa, CACHE_TYPES[format.name.lower()], x, None)
    out.view(stored.type[0])[at] = stored


def recode(
    b: Builder,
    isa: Isa,
    source: Format,
    target: Format,
    weighted: bool,
    *,
    out: ByteRows,
    data: ByteRows,
    tiles: Value,
    squares: Floats,
    importance: Floats,
    columns: Value,
    first: Value,
) -> None:
    """The rows are tiles. For each, `squares` gets the sum of the squared errors and of the squared weights.

    If `weighted`, weight i has the importance of column (first + i) % columns.
    """
    values, zero = b.array(F32, TILE_WEIGHTS), b.constant(I64, 0)
    with b.loop(0, tiles) as tile:
        if source.quantized:
            ends = {"out": Table(values, zero), "weights": Table(data[tile], zero), "ids": b.variable(zero)}
            blocks = b.index(TILE_WEIGHTS // source.block_weights)
            look_up(b, isa, as_held(source), True, item=zero, blocks=blocks, **ends)
        else:
            with b.loop(0, TILE_WEIGHTS, isa.lanes) as at:
                values[at] = _load_floats(isa, source, data[tile], at)
        sums = b.array(F32[isa.lanes], 2)
        sums[0] = sums[1] = b.constant(F32[isa.lanes], 0.0)
        with b.loop(0, TILE_WEIGHTS, isa.lanes * target.block_weights) as at:
            if target.quantized:
                places = (
                    first + tile * TILE_WEIGHTS + at + lane * target.block_weights
                    for lane in range(isa.lanes)
                )
                importances = [importance + place % columns for place in places if weighted]
                blocks_out = out[tile] + at // target.block_weights * target.block_bytes
                _quantize_blocks(isa, SCHEMES[target.name], blocks_out, values + at, importances, sums)
            else:
                x = (values + at).load(isa.lanes)
                _store_floats(isa, target, out[tile], at, x)
                _add_squares(sums, _load_floats(isa, target, out[tile], at) - x, x)
        squares[tile * 2], squares[tile * 2 + 1] = sums[0].sum(), sums[1].sum()
