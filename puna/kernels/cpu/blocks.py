"""How to read a block, for one row or for a vector of rows at once, and the formats that need no table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import or_

from puna.kernels.cpu.builder import F32, I8, I16, I32, Index, Pointer, Type, Value
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import LINE_BYTES
from puna.kernels.formats import Format
from puna.kernels.formats.scaled import planes
from puna.kernels.rounding import ceil_div


def fields(format: Format) -> list[tuple[int, int]]:
    """A block cut into (offset, size) pieces: 32-bit words, and the scale if bytes are left over."""
    size, odd = format.block_bytes, format.block_bytes % 4
    if format.name == "FP8":  # floats are multiplied a column at a time
        return [(0, 4), *((offset, 1) for offset in range(4, size))]
    half_first = format.block_weights <= 32
    words = [(offset + odd * half_first, 4) for offset in range(0, size - odd, 4)]
    return words + ([(0 if half_first else size - odd, odd)] if odd else [])


@dataclass(frozen=True)
class Block:
    """One block of each of `rows` rows, interleaved field by field. A lane is a row."""

    isa: Isa
    format: Format
    start: Pointer
    rows: int
    only: Value | None = None
    """Read just this row, into a vector of one lane."""
    column: Index = 0
    """Where reading starts, in a block of several floats."""

    def field(self, offset: Index, size: int) -> Pointer:
        return (self.start + offset * self.rows).view(Type(False, 8 * size))

    def load(self, offset: Index, size: int) -> Value:
        field = self.field(offset, size)
        return field.load(self.rows) if self.only is None else (field + self.only).load(1)

    def word(self, offset: int) -> Value:
        return self.load(offset, 4)

    def half_bits(self, offset: int) -> Value:
        if (offset, 2) in fields(self.format):
            return self.load(offset, 2)
        return (self.word(offset // 4 * 4) >> offset % 4 * 8).to(I16)

    def half(self, offset: int) -> Value:
        return self.isa.from_half(self.half_bits(offset))

    def bits(self, offset: int, first: int, count: int, to: int = 0) -> Value:
        """From each of four bytes, `count` bits from bit `first` up, moved to bit `to`."""
        return self.word(offset).moved(first, to) & ((1 << count) - 1 << to) * 0x01010101

    def number(self, first: int, count: int) -> Value:
        """`count` bits from the block's bit `first` up."""
        index, shift = divmod(first, 32)
        bits = self.word(4 * index) >> shift
        if shift + count > 32:
            bits |= self.word(4 * index + 4) << 32 - shift
        return bits & (1 << count) - 1

    def prefetch(self, distance: int, part: int = 0, parts: int = 1) -> None:
        """Ask for one of `parts` shares of the block's worth of bytes that lies `distance` ahead, if any."""
        lines = ceil_div(self.format.block_bytes * self.rows, LINE_BYTES) if distance else 0
        for line in range(lines * part // parts, lines * (part + 1) // parts):
            (self.start + (distance + line * LINE_BYTES)).prefetch()


def panel_block(isa: Isa, format: Format, panel: Pointer, index: Value) -> Block:
    return Block(isa, format, panel + index * (format.block_bytes * isa.lanes), isa.lanes)


Stream = Iterator[Value]
"""For each group of a block in turn: its codes, a byte each and four to a word; its scale; any minimum.

A value is emitted only when its reader asks for it, which keeps few registers alive.
"""


def _byte(word: Value, index: int) -> Value:
    return (word >> 8 * index) & 0xFF


def nibbles(block: Block, offset: int, size: int = 16) -> Stream:
    return (block.bits(offset + at, first, 4) for first in (0, 4) for at in range(0, size, 4))


def _five_bits(block: Block, offset: int) -> Stream:
    for i, low in enumerate(nibbles(block, offset + 4)):
        # The product copies bits 0 to 3 to bit 4 of bytes 0 to 3.
        yield low | ((block.word(offset) >> 4 * i) & 0xF) * 0x02040810 & 0x10101010


def _q4_0(block: Block) -> Stream:
    yield from nibbles(block, 2)
    yield block.half(0)


def _q4_1(block: Block) -> Stream:
    yield from nibbles(block, 4)
    yield from (block.half(0), -block.half(2))


def _q5_0(block: Block) -> Stream:
    yield from _five_bits(block, 2)
    yield block.half(0)


def _q5_1(block: Block) -> Stream:
    yield from _five_bits(block, 4)
    yield from (block.half(0), -block.half(2))


def _q8_0(block: Block) -> Stream:
    for at in range(2, 34, 4):
        yield block.word(at) ^ 0x80808080
    yield block.half(0)


def _q2_k(block: Block) -> Stream:
    scale, minimum = block.half(80), block.half(82)
    for g in range(16):
        for at in range(g % 2 * 16, g % 2 * 16 + 16, 4):
            yield block.bits(16 + g // 8 * 32 + at, g % 8 // 2 * 2, 2)
        both = _byte(block.word(g // 4 * 4), g % 4)
        yield from (scale * (both & 0xF).to(F32), minimum * (both >> 4).to(F32))


def _q3_k(block: Block) -> Stream:
    scale = block.half(108)
    for g in range(16):
        for at in range(g % 2 * 16, g % 2 * 16 + 16, 4):
            yield block.bits(32 + g // 8 * 32 + at, g % 8 // 2 * 2, 2) | block.bits(at, g // 2, 1, to=2)
        factors = block.bits(96 + g % 8 // 4 * 4, g // 8 * 4, 4) | block.bits(104, g // 4 * 2, 2, to=4)
        yield scale * (_byte(factors, g % 4) - 32).to(F32)


def _six_bit_factors(block: Block, g: int, halves: tuple[Value, Value]) -> Stream:
    """The scale and the minimum of group `g` in Q4_K and Q5_K."""
    for at, half in zip((4, 8), halves, strict=True):
        factors = block.bits(at, 0, 6) if g < 4 else block.bits(12, at - 4, 4) | block.bits(at, 6, 2, to=4)
        yield half * _byte(factors, g % 4).to(F32)


def _q4_k(block: Block) -> Stream:
    halves = block.half(0), block.half(2)
    for g in range(8):
        for at in range(0, 32, 4):
            yield block.bits(16 + g // 2 * 32 + at, g % 2 * 4, 4)
        yield from _six_bit_factors(block, g, halves)


def _q5_k(block: Block) -> Stream:
    halves = block.half(0), block.half(2)
    for g in range(8):
        for at in range(0, 32, 4):
            yield block.bits(48 + g // 2 * 32 + at, g % 2 * 4, 4) | block.bits(16 + at, g, 1, to=4)
        yield from _six_bit_factors(block, g, halves)


def _q6_k(block: Block) -> Stream:
    scale = block.half(208)
    for g in range(16):
        low, high = g // 8 * 64 + g % 4 * 16, 128 + g // 8 * 32 + g % 2 * 16
        for at in range(0, 16, 4):
            yield block.bits(low + at, g % 8 // 4 * 4, 4) | block.bits(high + at, g % 8 // 2 * 2, 2, to=4)
        signed_byte = (block.word(192 + g // 4 * 4) << 24 - g % 4 * 8) & 0xFF000000
        yield scale * 2.0**-24 * signed_byte.to(F32)


def _tq2_0(block: Block) -> Stream:
    scale = block.half(64)
    for g in range(8):
        yield from (block.bits(g // 4 * 32 + at, g % 4 * 2, 2) for at in range(0, 32, 4))
        yield scale


def _ternary_digits(block: Block, offset: int, size: int, digits: int) -> Stream:
    """A byte is a fraction in base 3. Its third of the range is the first digit, and tripling drops that."""
    # Less 128, which tripling preserves, so that signed comparisons serve.
    fractions = [(block.word(at) ^ 0x80808080).view(I8) for at in range(offset, offset + size, 4)]
    for digit in range(digits):
        for i, fraction in enumerate(fractions):
            if digit:
                fractions[i] = fraction = block.isa.tripled(fraction)
            yield (-(fraction > -43).to(I8) - (fraction > 42).to(I8)).view(I32)


def _tq1_0(block: Block) -> Stream:
    scale, runs = block.half(52), ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    codes = (word for run in runs for word in _ternary_digits(block, *run))
    for _ in range(8):
        yield from (next(codes) for _ in range(8))
        yield scale


def strided_order(format: Format) -> list[int]:
    """For Q1_0 and Q2_0: neighbours go from one byte to the four of a word, and the scale goes last."""
    width = format.bits
    codes = [
        16 + 32 * word + (4 * place + byte) * width + bit
        for word, byte, place, bit in product(range(4), range(4), range(8 // width), range(width))
    ]
    return [*codes, *range(16)]


def _strided(block: Block) -> Stream:
    width, scale = block.format.bits, block.half(16)
    for group in range(0, 16, 4 * width):
        for at, first in product(range(group, group + 4 * width, 4), range(0, 8, width)):
            yield block.bits(at, first, width)
        yield from (scale * 2.0, scale) if block.format.has_minimum else (scale,)


def _fp8(block: Block) -> Stream:
    scale = block.word(0).view(F32) * 256.0
    for offset in range(4, block.format.block_bytes):
        code = block.load(block.column + offset, 1).to(I16)
        yield block.isa.from_half((code << 7) & ~0x4000) * scale  # the code over 256, as an f16


def _int8(block: Block) -> Stream:
    for group in range(4, block.format.block_bytes, 32):
        yield from (block.word(at) ^ 0x80808080 for at in range(group, group + 32, 4))
        yield block.word(0).view(F32)


def _hqq(block: Block) -> Stream:
    weights, scale = block.format.block_weights, block.half(0)
    minimum = scale * block.half(2)

    def bits(column: int, first: int, width: int) -> Value:
        word, place = divmod(column // 4 * width, 8)
        return block.bits(4 + weights * first // 8 + 4 * word, place, width, to=first)

    for group in range(0, weights, 32):
        for column in range(group, group + 32, 4):
            yield reduce(or_, (bits(column, *plane) for plane in planes(block.format.bits)))
        yield from (scale, minimum)


READERS: dict[str, Callable[[Block], Stream]] = {
    "F32": lambda block: iter([block.word(0).view(F32)]),
    "F16": lambda block: iter([block.half(0)]),
    "BF16": lambda block: iter([(block.half_bits(0).to(I32, signed=False) << 16).view(F32)]),
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
    "Q1_0": _strided,
    "Q2_0": _strided,
    "FP8": _fp8,
    "INT8": _int8,
    **{f"HQQ{bits}": _hqq for bits in (8, 4, 3, 2, 1)},
}
"""A block of a float format yields just its weights."""
