"""How each GGUF format is written: the terms of the search for a block's numbers, and where their bits go.

A weight is stored as the nearest point of its group's line, `scale * level - minimum`. Both backends find the
lines by one search, in which each squared error counts for the weight's importance times an emphasis that
grows with its size:

1. For each of the format's `starts`, lay a line through the group's extremes, round to it, and fit a better
   line to those levels by least squares. Keep the best, then round and fit again `refits` times.
2. Store the block's unit, which for a block of one group is that group's line.
3. Otherwise a group's scale and minimum are whole multiples of the block's units: try the `factors` within
   `reach` of the nearest, and keep those with the least error. Then fit the units to them by least squares,
   and take steps 2 and 3 once more.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from itertools import product

from puna.kernels.formats import FORMATS, Format, lookup_table

DAMPING = 1e-5
"""Keeps a fit from dividing by rounding errors when one weight outweighs all others."""


class Part(IntEnum):
    """The kinds of number in a block."""

    CODE = 0
    FACTOR = 1
    MINIMUM_FACTOR = 2
    UNIT = 3
    """Number 0 is the scale's, and number 1 the minimum's."""


Bit = tuple[Part, int, int]
"""A kind of number, which one of them, and which of its bits."""
Starts = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class Scheme:
    name: str
    levels: tuple[int, int]
    """The lowest and the highest. All between are levels too, unless the format has a table."""
    starts: Starts
    """The levels for a group's least and greatest weight. With no minimum: for its largest, and for zero."""
    refits: int = 0
    factors: tuple[int, int] = (1, 1)
    reach: int = 1
    quick: int = 0
    """Without importances, only so many starts are tried, and nothing is refitted. 0 stands for no limit."""

    @property
    def format(self) -> Format:
        return FORMATS[self.name]

    @property
    def layout(self) -> list[Bit]:
        """The block's bits, in order."""
        return _LAYOUTS[self.name]

    @property
    def groups(self) -> int:
        return self.format.block_weights // self.format.group

    @property
    def rounds(self) -> int:
        """Of steps 2 and 3."""
        return 2 if self.groups > 1 else 1

    @property
    def power_of_two(self) -> bool:
        """Each start's scale is rounded down to a power of two, and nothing is fitted."""
        return self.name == "MXFP4"

    @property
    def table(self) -> list[tuple[int, int]]:
        """Each level and its code, in rising order. Empty if the levels are evenly spaced."""
        levels = lookup_table(self.format.table).tolist() if self.format.table else []
        return [(level, levels.index(level)) for level in sorted(set(levels))]

    def flat_emphasis(self, weighted: bool) -> float:
        """A weight's emphasis is this, plus its size over the largest size in its group.

        IQ4's levels lie furthest apart at the ends. Without importances, a model then keeps closer to its
        original (by KL divergence) if large weights count for more.
        """
        return 0.5 if self.name.startswith("IQ4") and not weighted else 1.5

    def effort(self, weighted: bool) -> tuple[Starts, int]:
        """The starts and the number of refits."""
        return (self.starts[: self.quick], 0) if self.quick and not weighted else (self.starts, self.refits)


def bias(span: tuple[int, int]) -> int:
    """What is added to a level or a factor to store it. Those that fill a byte are in two's complement."""
    return -span[0] if span[1] - span[0] < 128 else 0


def _bits(part: Part, indices: Iterable[int], first: int, width: int) -> list[Bit]:
    return [(part, index, first + bit) for index in indices for bit in range(width)]


def _plane(part: Part, count: int, first: int, width: int, run: int) -> list[Bit]:
    """`width` bits of each number. Byte i of every `run` bytes has them for numbers i, i + run, and so on."""
    per_byte = 8 // width
    places = product(range(0, count, run * per_byte), range(run), range(per_byte))
    return _bits(part, (start + byte + slot * run for start, byte, slot in places), first, width)


def _codes(count: int, first: int, width: int, run: int) -> list[Bit]:
    return _plane(Part.CODE, count, first, width, run)


def _factors(count: int, first: int, width: int, run: int) -> list[Bit]:
    return _plane(Part.FACTOR, count, first, width, run)


def _paired_nibbles(groups: range) -> list[Bit]:
    return [bit for group in groups for part in _BOTH for bit in _bits(part, [group], 0, 4)]


def _peaks(*levels: float) -> Starts:
    return tuple((level, 0.0) for level in dict.fromkeys(levels))


def _ladder(first: float, step: float, count: int) -> list[float]:
    return [round(first + step * index, 3) for index in range(count)]


def _spans(top: int, *overhangs: float) -> Starts:
    """Every pair of overhangs beyond the lowest and the highest level, the equal pairs first."""
    pairs = sorted(product(overhangs, repeat=2), key=lambda pair: pair[0] != pair[1])
    return tuple((-under, top + over) for under, over in pairs)


_BOTH = Part.FACTOR, Part.MINIMUM_FACTOR
_UNIT, _UNITS = _bits(Part.UNIT, [0], 0, 16), _bits(Part.UNIT, [0, 1], 0, 16)
_NIBBLES, _FIFTH_BITS = _codes(32, 0, 4, 16), _codes(32, 4, 1, 1)
_SIX_BIT_FACTORS = [
    bit for part in _BOTH for g in range(4) for bit in _bits(part, [g], 0, 6) + _bits(part, [g + 4], 4, 2)
] + _paired_nibbles(range(4, 8))

_LAYOUTS = {
    "Q4_0": _UNIT + _NIBBLES,
    "Q4_1": _UNITS + _NIBBLES,
    "Q5_0": _UNIT + _FIFTH_BITS + _NIBBLES,
    "Q5_1": _UNITS + _FIFTH_BITS + _NIBBLES,
    "Q8_0": _UNIT + _codes(32, 0, 8, 1),
    "Q2_K": _paired_nibbles(range(16)) + _codes(256, 0, 2, 32) + _UNITS,
    "Q3_K": _codes(256, 2, 1, 32)
    + _codes(256, 0, 2, 32)
    + _factors(16, 0, 4, 8)
    + _factors(16, 4, 2, 4)
    + _UNIT,
    "Q4_K": _UNITS + _SIX_BIT_FACTORS + _codes(256, 0, 4, 32),
    "Q5_K": _UNITS + _SIX_BIT_FACTORS + _codes(256, 4, 1, 32) + _codes(256, 0, 4, 32),
    "Q6_K": _codes(256, 0, 4, 64) + _codes(256, 4, 2, 32) + _factors(16, 0, 8, 1) + _UNIT,
    "IQ4_NL": _UNIT + _NIBBLES,
    "IQ4_XS": _UNIT + _factors(8, 4, 2, 1) + _factors(8, 0, 4, 1) + _codes(256, 0, 4, 16),
    "MXFP4": _UNIT[:8] + _NIBBLES,
}

_Q3_PEAKS = _peaks(
    -4, -3.6, -4.4, -3.2, -4.9, -2.8, 3, 3.4, 3.8, *_ladder(-5.6, 0.2, 17), *_ladder(2.2, 0.4, 7)
)
_Q4_PEAKS = _peaks(-8, -7.4, -8.5, -7, *_ladder(-9, 0.2, 14), 7, 7.4, 6.6)
_Q5_PEAKS = _peaks(-16, -15.4, -16.5, -15, *_ladder(-17, 0.25, 14), 15, 15.4)
_Q6_PEAKS = _peaks(*_ladder(-32.5, 0.5, 12), *_ladder(-33, -1.5, 4), *_ladder(-26, 1.5, 4))
_IQ4_PEAKS = _peaks(*_ladder(-127, 5, 6), -133, -140, *_ladder(113, -5, 5), 119, 126)
_OVERHANGS = 0, 0.4, -0.4, 0.8, -0.8

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("Q4_0", (-8, 7), _Q4_PEAKS, refits=1, quick=4),
        Scheme("Q5_0", (-16, 15), _Q5_PEAKS, refits=1, quick=4),
        Scheme("Q4_1", (0, 15), _spans(15, *_OVERHANGS), refits=2, quick=2),
        Scheme("Q5_1", (0, 31), _spans(31, *_OVERHANGS), refits=2, quick=3),
        # Without -128, whose magnitude other engines' kernels cannot hold in a signed byte.
        Scheme("Q8_0", (-127, 127), _peaks(127, 126, 125)),
        Scheme("Q2_K", (0, 3), _spans(3, 0, 0.3, -0.3, 0.7), refits=1, factors=(0, 15)),
        Scheme("Q3_K", (-4, 3), _Q3_PEAKS, refits=1, factors=(-32, 31), quick=9),
        Scheme("Q4_K", (0, 15), _spans(15, *_OVERHANGS), refits=2, factors=(0, 63)),
        Scheme("Q5_K", (0, 31), _spans(31, *_OVERHANGS), refits=2, factors=(0, 63)),
        Scheme("Q6_K", (-32, 31), _Q6_PEAKS, refits=1, factors=(-128, 127), reach=2, quick=12),
        Scheme("IQ4_NL", (-127, 113), _IQ4_PEAKS, refits=2),
        Scheme("IQ4_XS", (-127, 113), _IQ4_PEAKS, refits=2, factors=(-32, 31)),
        Scheme("MXFP4", (-12, 12), _peaks(7, 8, 4), quick=1),
    )
}
