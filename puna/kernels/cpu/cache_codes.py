"""Floats to the codes of each cache type and back, by the rules in `formats/cache.py`."""

from collections.abc import Callable
from math import inf

from puna.kernels.cpu.builder import F32, I8, I16, I32, Pointer, Type, Value
from puna.kernels.cpu.elementary import nearest_integer
from puna.kernels.cpu.isa import Isa
from puna.kernels.formats.cache import CacheType

_SMALL_FLOATS = {"e4m3": (3, -6), "e5m2": (2, -14)}
"""Bits of mantissa, and the exponent of the least normal number."""
_UNITS = {"q4_0": 2.0**-28, "e4m3": 2.0**8}
"""Codes are decoded by the fewest instructions, which leaves these factors to go with the scale."""


def cell(kind: CacheType) -> Type:
    """What holds one code, or two neighbours of four bits with the first in its low half."""
    return I16 if kind.bits == 16 else I8


def codes_per_cell(kind: CacheType) -> int:
    return cell(kind).bits // kind.bits


def choose_scale(isa: Isa, kind: CacheType, group: Value) -> Value:
    """The bits of an f16."""
    above, below = group.reduce(Value.max), group.reduce(Value.min)
    extreme = (above < -below).select(below if kind.peak < 0 else -below, above)
    zero_or_nan = (group * 0.0).sum()
    return isa.to_half(extreme / kind.peak + zero_or_nan)


def encode(isa: Isa, kind: CacheType, x: Value, scale: Value | None) -> Value:
    """The cells that hold `x`. Only the scaled types have a `scale`."""
    if scale is None:
        return isa.to_half(x) if kind.name == "f16" else _to_bf16(x)
    divisor = isa.from_half(scale)
    x /= divisor.equals(0.0).select(x.b.constant(F32, inf), divisor)
    limit = abs(kind.peak)
    x = x.max(-limit).min(limit - 1 if kind.peak < 0 else limit)
    if kind.name in _SMALL_FLOATS:
        return _to_small_float(isa, kind, x)
    codes = nearest_integer(x).to(I8)
    if kind.bits == 8:
        return codes
    pairs = codes.view(I16)
    return ((pairs & 0x0F) | ((pairs >> 4) & 0xF0)).to(I8)


def _to_bf16(x: Value) -> Value:
    bits = x.view(I32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.equals(x).select(rounded, 0x7FC0).to(I16)


def _to_small_float(isa: Isa, kind: CacheType, x: Value) -> Value:
    """Rounded in f32, since going through f16 first would round twice."""
    mantissa, least_exponent = _SMALL_FLOATS[kind.name]
    power = (x.view(I32) & 0x7F800000).view(F32).max(2.0**least_exponent)
    rounder = power * (1.5 * 2 ** (23 - mantissa))
    half = isa.to_half((x + rounder - rounder) / _UNITS.get(kind.name, 1.0))
    return (((half >> (10 - mantissa)) & 0x7F) | ((half >> 8) & 0x80)).to(I8)


def load_scales(isa: Isa, kind: CacheType, scales: Pointer) -> Value:
    """A vector of the factors that turn decoded codes into what they stand for."""
    return isa.from_half(scales.load(isa.lanes)) * _UNITS.get(kind.name, 1.0)


def decode(isa: Isa, kind: CacheType, start: Pointer, count: int, index: int = 0) -> list[Value]:
    """Code number `index` of each of `count` cells, as vectors of f32."""
    starts = range(0, count, isa.lanes)
    if kind.name in _SMALL_FLOATS:  # widened together, since a register holds twice as many f16
        wide = start.load(count).to(I16)
        halves = wide << 8 if kind.name == "e5m2" else (wide << 7) & ~0x4000
        return [isa.from_half(halves.shuffle(range(at, at + isa.lanes))) for at in starts]
    convert: Callable[[Value], Value] = {
        "f16": isa.from_half,
        "bf16": lambda cells: (cells.to(I32, signed=False) << 16).view(F32),
        "q8_0": lambda cells: cells.to(I32).to(F32),
        "q4_0": lambda cells: _top_nibbles(cells.to(I32, signed=False) << (28 - 4 * index)),
    }[kind.name]
    return [convert((start + at).load(isa.lanes)) for at in starts]


def decode_run(isa: Isa, kind: CacheType, start: Pointer, count: int) -> list[Value]:
    """`count` consecutive codes, as vectors of f32."""
    if codes_per_cell(kind) == 1:
        return decode(isa, kind, start, count)
    lanes, word = range(isa.lanes), I16 if isa.lanes == 4 else I32
    per_word = word.bits // 4
    shifts = start.b.vector(I32, (28 - 4 * (lane % per_word) for lane in lanes))
    vectors = []
    for at in range(0, count // 2, isa.lanes // 2):
        words = (start + at).view(word).load(isa.lanes // per_word).to(I32, signed=False)
        vectors.append(_top_nibbles(words.shuffle(lane // per_word for lane in lanes) << shifts))
    return vectors


def _top_nibbles(words: Value) -> Value:
    return (words & -(2**28)).to(F32)
