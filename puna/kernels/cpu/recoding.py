"""Weights from one format to another, both as files store them, through a tile of f32.

A lane is a block, so the search (`line_search.py`) and the packing never cross lanes.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import or_

from puna.kernels.cpu import cache_codes
from puna.kernels.cpu.builder import F32, I32, I64, Builder, ByteRows, Floats, Pointer, Table, Value
from puna.kernels.cpu.elementary import nearest_integer
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.line_search import Group, Line, Sums, Variables, largest
from puna.kernels.cpu.readers import as_held
from puna.kernels.cpu.weights import look_up
from puna.kernels.formats import Format
from puna.kernels.formats.cache import CACHE_TYPES
from puna.kernels.formats.schemes import SCHEMES, Part, Scheme, bias

TILE_WEIGHTS = 4096
"""A whole number of blocks for every lane."""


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
    peaks = (largest([each[g] for g in range(scheme.groups)]) for each in (scales, minima))
    wanted = Variables(*(value / max(scheme.factors, key=abs) for value in peaks))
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
            row, own = Table(values, zero), Table(data[tile], zero)
            blocks, ids = b.index(TILE_WEIGHTS // source.block_weights), b.variable(zero)
            look_up(b, isa, as_held(source), True, item=zero, out=row, weights=own, ids=ids, blocks=blocks)
        else:
            with b.loop(0, TILE_WEIGHTS, isa.lanes) as at:
                values[at] = _load_floats(isa, source, data[tile], at)
        sums = b.array(F32[isa.lanes], 2)
        sums[0] = sums[1] = b.constant(F32[isa.lanes], 0.0)
        with b.loop(0, TILE_WEIGHTS, isa.lanes * target.block_weights) as at:
            if target.quantized:
                start, size = first + tile * TILE_WEIGHTS + at, target.block_weights
                importances = [
                    importance + (start + lane * size) % columns for lane in range(isa.lanes * weighted)
                ]
                blocks_out = out[tile] + at // size * target.block_bytes
                _quantize_blocks(isa, SCHEMES[target.name], blocks_out, values + at, importances, sums)
            else:
                x = (values + at).load(isa.lanes)
                _store_floats(isa, target, out[tile], at, x)
                _add_squares(sums, _load_floats(isa, target, out[tile], at) - x, x)
        squares[tile * 2], squares[tile * 2 + 1] = sums[0].sum(), sums[1].sum()
