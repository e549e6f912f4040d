"""How to read a block of each weight format, for one row or for a vector of rows at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from puna.kernels.cpu.builder import F32, I8, I16, I32, Pointer, Value
from puna.kernels.cpu.isa import Isa
from puna.kernels.formats import Format


def fields(format: Format) -> list[tuple[int, int]]:
    """A block cut into (offset, size) pieces: 32-bit words, and one f16 if two bytes are left over."""
    size, odd = format.block_bytes, format.block_bytes % 4
    half_first = format.block_weights <= 32
    words = [(offset + odd * half_first, 4) for offset in range(0, size - odd, 4)]
    return words + ([(0 if half_first else size - 2, 2)] if odd else [])


@dataclass(frozen=True)
class Block:
    """One block of each of `rows` rows, interleaved field by field. A lane is a row."""

    isa: Isa
    format: Format
    start: Pointer
    rows: int
    only: Value | None = None
    """Read just this row, into a vector of one lane."""

    def _load(self, offset: int, size: int) -> Value:
        field = (self.start + offset * self.rows).view(I32 if size == 4 else I16)
        return field.load(self.rows) if self.only is None else (field + self.only).load(1)

    def word(self, offset: int) -> Value:
        return self._load(offset, 4)

    def half_bits(self, offset: int) -> Value:
        if (offset, 2) in fields(self.format):
            return self._load(offset, 2)
        return (self.word(offset // 4 * 4) >> offset % 4 * 8).to(I16)

    def half(self, offset: int) -> Value:
        return self.isa.from_half(self.half_bits(offset))

    def bits(self, offset: int, first: int, count: int, to: int = 0) -> Value:
        """From each of four bytes, `count` bits from bit `first` up, moved to bit `to`."""
        word = self.word(offset)
        moved = word >> first - to if first >= to else word << to - first
        return moved & ((1 << count) - 1 << to) * 0x01010101


class Group(NamedTuple):
    """Neighbouring weights, each scale * (code - zero) - minimum."""

    codes: list[Value]
    """Four to a word, a byte each."""
    scale: Value
    minimum: Value | None = None


def _byte(word: Value, index: int) -> Value:
    return (word >> 8 * index) & 0xFF


def _nibbles(block: Block, offset: int) -> list[Value]:
    return [block.bits(offset + at, first, 4) for first in (0, 4) for at in range(0, 16, 4)]


def _five_bits(block: Block, offset: int) -> list[Value]:
    # The product copies bits 0 to 3 to bit 4 of bytes 0 to 3.
    tops = [((block.word(offset) >> 4 * i) & 0xF) * 0x02040810 & 0x10101010 for i in range(8)]
    return [low | top for low, top in zip(_nibbles(block, offset + 4), tops, strict=True)]


def _q4_0(block: Block) -> Iterator[Group]:
    yield Group(_nibbles(block, 2), block.half(0))


def _q4_1(block: Block) -> Iterator[Group]:
    yield Group(_nibbles(block, 4), block.half(0), block.half(2) * -1.0)


def _q5_0(block: Block) -> Iterator[Group]:
    yield Group(_five_bits(block, 2), block.half(0))


def _q5_1(block: Block) -> Iterator[Group]:
    yield Group(_five_bits(block, 4), block.half(0), block.half(2) * -1.0)


def _q8_0(block: Block) -> Iterator[Group]:
    yield Group([block.word(at) ^ 0x80808080 for at in range(2, 34, 4)], block.half(0))


def _q2_k(block: Block) -> Iterator[Group]:
    for g in range(16):
        start = 16 + g // 8 * 32 + g % 2 * 16
        codes = [block.bits(start + at, g % 8 // 2 * 2, 2) for at in range(0, 16, 4)]
        both = _byte(block.word(g // 4 * 4), g % 4)
        yield Group(codes, block.half(80) * (both & 0xF).to(F32), block.half(82) * (both >> 4).to(F32))


def _q3_k(block: Block) -> Iterator[Group]:
    for g in range(16):
        codes = [
            block.bits(32 + g // 8 * 32 + at, g % 8 // 2 * 2, 2) | block.bits(at, g // 2, 1, to=2)
            for at in range(g % 2 * 16, g % 2 * 16 + 16, 4)
        ]
        scales = block.bits(96 + g % 8 // 4 * 4, g // 8 * 4, 4) | block.bits(104, g // 4 * 2, 2, to=4)
        yield Group(codes, block.half(108) * (_byte(scales, g % 4) - 32).to(F32))


def _six_bit_factors(block: Block, g: int) -> Iterator[Value]:
    """The scale and the minimum of group `g` in Q4_K and Q5_K."""
    for which in range(2):
        at = 4 + 4 * which
        four = block.bits(at, 0, 6) if g < 4 else block.bits(12, 4 * which, 4) | block.bits(at, 6, 2, to=4)
        yield block.half(2 * which) * _byte(four, g % 4).to(F32)


def _q4_k(block: Block) -> Iterator[Group]:
    for g in range(8):
        codes = [block.bits(16 + g // 2 * 32 + at, g % 2 * 4, 4) for at in range(0, 32, 4)]
        yield Group(codes, *_six_bit_factors(block, g))


def _q5_k(block: Block) -> Iterator[Group]:
    for g in range(8):
        codes = [
            block.bits(48 + g // 2 * 32 + at, g % 2 * 4, 4) | block.bits(16 + at, g, 1, to=4)
            for at in range(0, 32, 4)
        ]
        yield Group(codes, *_six_bit_factors(block, g))


def _q6_k(block: Block) -> Iterator[Group]:
    for g in range(16):
        low, high = g // 8 * 64 + g % 4 * 16, 128 + g // 8 * 32 + g % 2 * 16
        codes = [
            block.bits(low + at, g % 8 // 4 * 4, 4) | block.bits(high + at, g % 8 // 2 * 2, 2, to=4)
            for at in range(0, 16, 4)
        ]
        scale = (block.word(192 + g // 4 * 4) >> g % 4 * 8).to(I8).to(I32)
        yield Group(codes, block.half(208) * scale.to(F32))


GROUPS: dict[str, Callable[[Block], Iterator[Group]]] = {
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
}
"""For each quantized format, a block's groups in the order of their columns."""

FLOATS: dict[str, Callable[[Block], Value]] = {
    "F32": lambda block: block.word(0).view(F32),
    "F16": lambda block: block.half(0),
    "BF16": lambda block: (block.half_bits(0).to(I32, signed=False) << 16).view(F32),
}
"""For each float format, the one weight in a block."""
