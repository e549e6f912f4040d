"""The formats in which an index names four or eight weights of a grid.

Repacking moves the bits of all seven into one layout, of the file's size, in which each step is a shift and a
mask. In order, a block then has:

- the low byte of each index, in the order 0 2 1 3, so that one mask leaves two neighbours as 16-bit numbers;
- their high bits: those of even indices in the low half of a word, and of odd ones in the high half;
- any signs, a word for 32 weights: that of weight 8m + 4h + i is bit 8i + 4h + m;
- the factor of each group, in the gaps that those leave and after them; and the f16 scale.

A row of the grid is fetched as one word, with weight 4h + i in nibble h of byte i.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from puna.kernels.cpu.blocks import Block, Stream
from puna.kernels.cpu.builder import F32, Value
from puna.kernels.formats import FORMATS, lookup_table

_WEIGHTS = 256

Bits = Sequence[int]
"""Positions in a block, from a number's lowest bit up."""


def _at(byte: int, bit: int, count: int) -> list[int]:
    return list(range(8 * byte + bit, 8 * byte + bit + count))


@dataclass(frozen=True)
class Grid:
    """Where a block has each thing in the file."""

    index: Callable[[int], Bits]
    signs: Callable[[int], Bits]
    """Of each eight weights. If there are only seven, an even number of the eight are negative."""
    factor: Callable[[int], Bits]
    """A group's scale is (2 * factor + 1) * unit * the block's."""
    unit: float
    scale: Bits = range(16)


GRIDS = {
    "IQ3_S": Grid(
        index=lambda i: _at(2 + i, 0, 8) + _at(66, i, 1),
        signs=lambda i: _at(74 + i, 0, 8),
        factor=lambda g: _at(106, 4 * g, 4),
        unit=1,
    ),
    "IQ3_XXS": Grid(
        index=lambda i: _at(2 + i, 0, 8),
        signs=lambda i: _at(66 + i // 4 * 4, i % 4 * 7, 7),
        factor=lambda g: _at(66 + 4 * g, 28, 4),
        unit=1 / 4,
    ),
    "IQ2_S": Grid(
        index=lambda i: _at(2 + i, 0, 8) + _at(66, 2 * i, 2),
        signs=lambda i: _at(34 + i, 0, 8),
        factor=lambda g: _at(74, 4 * g, 4),
        unit=1 / 8,
    ),
    "IQ2_XS": Grid(
        index=lambda i: _at(2 + 2 * i, 0, 9),
        signs=lambda i: _at(2 + 2 * i, 9, 7),
        factor=lambda g: _at(66, 4 * g, 4),
        unit=1 / 8,
    ),
    "IQ2_XXS": Grid(
        index=lambda i: _at(2 + i // 4 * 8 + i % 4, 0, 8),
        signs=lambda i: _at(6 + i // 4 * 8, i % 4 * 7, 7),
        factor=lambda g: _at(6 + 8 * g, 28, 4),
        unit=1 / 8,
    ),
    # The next two add an eighth to each value, or subtract it if a bit is set: here, the factor's fourth.
    "IQ1_S": Grid(
        index=lambda i: _at(2 + i, 0, 8) + _at(34 + i // 4 * 2, i % 4 * 3, 3),
        signs=lambda i: [],
        factor=lambda g: _at(34 + 2 * g, 12, 4),
        unit=1,
    ),
    # Here it is the index's twelfth.
    "IQ1_M": Grid(
        index=lambda i: _at(i, 0, 8) + _at(32, 4 * i, 4),
        signs=lambda i: [],
        factor=lambda g: _at(48 + g // 4 * 2, g % 4 * 3, 3),
        unit=1 / 4,
        scale=[bit for byte in range(48, 56, 2) for bit in _at(byte, 12, 4)],
    ),
}


class Layout:
    """Where a repacked block has each thing, and the tables that go with it."""

    def __init__(self, name: str) -> None:
        format, grid = FORMATS[name], GRIDS[name]
        values = lookup_table(format.table)
        self.width = values.shape[1]
        self.indices: int = _WEIGHTS // self.width
        self.high_bits, self.sign_bits = len(grid.index(0)) - 8, len(grid.signs(0))
        self.factor_bits = len(grid.factor(0))

        sources: dict[int, int] = {}
        for i in range(self.indices):
            low = _at(i // 4 * 4 + i % 2 * 2, i % 4 // 2 * 8, 8)
            high = _at(2 * (i % 2), self.high_at(i // 2), self.high_bits) if self.high_bits else []
            sources |= zip(low + high, grid.index(i), strict=True)
        self.signs_at = max(sources) // 32 * 4 + 4
        """In bytes."""
        for i in range(_WEIGHTS // 8):
            first = 8 * self.signs_at + i // 4 * 32 + i % 4
            sources |= {first + w % 4 * 8 + w // 4 * 4: bit for w, bit in enumerate(grid.signs(i))}
        free = [bit for bit in range(8 * format.block_bytes) if bit not in sources]
        factors = [bit for g in range(_WEIGHTS // format.group) for bit in grid.factor(g)]
        sources |= zip(free, [*factors, *grid.scale], strict=True)
        self.factors_at = free[: len(factors) : self.factor_bits]
        self.order = [sources[bit] for bit in sorted(sources)]

        distinct = np.unique(values)
        ranks = np.searchsorted(distinct, values)
        if name == "IQ1_M":  # in quarters, above -9/8
            ranks = np.vstack([4 * ranks + 1, 4 * ranks])
        shifts = [w % 4 * 8 + w // 4 * 4 for w in range(self.width)]
        self.rows: list[int] = (ranks << shifts).sum(axis=1).tolist()
        magnitudes = np.resize(distinct, 8).tolist()
        self.levels = [format.zero + sign * size for sign in (1, -1) for size in magnitudes]
        """The code for a rank, plus 8 if negative."""

    def high_at(self, pair: int) -> int:
        """The first high bit of a pair of indices. A half word holds a power of two of them."""
        word, place = divmod(pair, 16 >> (self.high_bits - 1).bit_length())
        return 8 * self.indices + 32 * word + place * self.high_bits


layout = cache(Layout)


def _rows(block: Block, plan: Layout) -> Stream:
    pairs = []
    for pair in range(plan.indices // 2):
        indices = block.word(pair // 2 * 4) >> pair % 2 * 8 & 0x00FF00FF
        if plan.high_bits:
            word, first = divmod(plan.high_at(pair), 32)
            indices |= block.word(4 * word).moved(first, 8) & ((1 << plan.high_bits) - 1) * 0x01000100
        pairs.append(indices)
    return block.isa.gather_pairs(block.start.b.table(block.format.name, plan.rows), pairs)


def _complete(signs: Value) -> Value:
    """Replace the top nibble by the parity of the other seven."""
    parity = signs
    for shift in 16, 8, 4:
        parity ^= parity << shift
    return signs ^ parity & 0xF0000000


def _halves(row: Value) -> Stream:
    return (row >> first & 0x0F0F0F0F for first in (0, 4))


def _signed_codes(block: Block, plan: Layout) -> Stream:
    rows = _rows(block, plan)
    for at in range(plan.signs_at, plan.signs_at + _WEIGHTS // 8, 4):
        signs = block.word(at) if plan.sign_bits == 8 else _complete(block.word(at))
        for m in range(4):
            if plan.width == 8:
                indices = _halves(next(rows) | signs.moved(m, 3) & 0x88888888)
            else:
                indices = (next(rows) | signs.moved(first, 3) & 0x08080808 for first in (m, m + 4))
            yield from (block.isa.look_up_bytes(plan.levels, word) for word in indices)


def read(block: Block) -> Stream:
    format, plan = block.format, layout(block.format.name)
    scale = block.half(format.block_bytes - 2) * float(GRIDS[format.name].unit)
    if plan.sign_bits:
        codes = _signed_codes(block, plan)
    else:
        codes = (word for row in _rows(block, plan) for word in _halves(row))
    for at in plan.factors_at:
        yield from (next(codes) for _ in range(format.group // 4))
        yield (own := block.number(at, 4 if plan.sign_bits else 3).to(F32).fma(scale * 2.0, scale))
        if format.name == "IQ1_S":
            yield own * block.number(at + 3, 1).to(F32).fma(1 / 4, 7 / 8)
        elif format.name == "IQ1_M":
            yield own * 4.5
