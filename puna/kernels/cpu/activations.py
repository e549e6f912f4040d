"""Makes a matmul's input ready: normalized if need be, and quantized if the weights are.

A quantized row is a packet for each 32 columns: an f32 scale; three i32 offsets; 32 bytes of codes; and, in
the split form, 32 bytes of signs. An offset is minus the sum of the codes in columns 0-15, in 16-31, or in
all. Times a group's zero or minimum, it is what the group's dot product lacks.
"""

from contextlib import AbstractContextManager
from enum import Enum

from puna.kernels.cpu.builder import (
    F32,
    I8,
    I16,
    I32,
    Builder,
    ByteRows,
    FloatRows,
    Floats,
    Integers,
    Pointer,
    Value,
)
from puna.kernels.cpu.elementary import inverse_root, nearest_integer
from puna.kernels.cpu.isa import Isa
from puna.kernels.formats import Format
from puna.kernels.rounding import ceil_div

PACKET_COLUMNS = 32
TOKENS_PER_ITEM = 8
BF16_ROUNDING = 1 + 0.72 * 2**-8
"""Cutting an f32 to bf16 loses this factor on average. Unlike a carry, a factor cannot spoil a NaN."""

_SCALE, _HALF_OFFSETS, _OFFSET = 0, 1, 3  # in words
_CODES, _SIGNS, _SIGN_OFFSET = 16, 48, 80  # in bytes


class Form(Enum):
    """The value is the bytes that 32 columns take."""

    FLOATS = 128
    BF16 = 64
    SIGNED = 48
    SPLIT = 84
    """Magnitudes, and masks that are all ones where the value is negative. As |x| * ~w = x * w - |x| there,
    flipping a weight's bits moves the sign over to it, and a fourth offset makes up the rest."""

    @classmethod
    def of(cls, isa: Isa, format: Format) -> "Form":
        if not format.quantized:
            return cls.FLOATS
        return cls.SPLIT if format.bits == 8 and isa.dot.unsigned == "activations" else cls.SIGNED

    def row_bytes(self, columns: int) -> int:
        return ceil_div(columns, PACKET_COLUMNS) * self.value


class Packet:
    def __init__(self, row: Pointer, form: Form, index: Value) -> None:
        self.start = row + index * form.value
        self.floats = self.start.view(F32)

    def scale(self) -> Value:
        return self.floats[_SCALE]

    def offset(self, column: int, count: int) -> Value:
        return self.start.view(I32)[_OFFSET if count == PACKET_COLUMNS else _HALF_OFFSETS + column // 16]

    def four_codes(self, column: int) -> Value:
        return (self.start + (_CODES + column)).view(I32).load()

    def four_signs(self, column: int) -> Value:
        return (self.start + (_SIGNS + column)).view(I32).load()

    def sign_offset(self) -> Value:
        return (self.start + _SIGN_OFFSET).view(I32).load()


def token_block(item: Value, tokens: Pointer) -> AbstractContextManager[Value]:
    """A loop over an item's share of the live rows."""
    return item.b.loop(item * TOKENS_PER_ITEM, ((item + 1) * TOKENS_PER_ITEM).min(tokens[0]))


def _quantize(b: Builder, form: Form, packet: Packet, x: Value) -> None:
    # Compared as integers, NaN is the largest, and so reaches the scale.
    largest = (x.view(I32) & 0x7FFFFFFF).reduce(Value.max).view(F32).max(1e-30)
    packet.floats[_SCALE] = largest * (1 / 127)
    wide = nearest_integer(x * (b.constant(F32, 127.0) / largest))
    codes = wide.max(-128).min(127).to(I8)  # all are in range, but narrowing is cheapest when it saturates
    if form is Form.SPLIT:
        packet.start[_CODES], packet.start[_SIGNS] = codes.max(-codes), (codes < 0).to(I8)
        (packet.start + _SIGN_OFFSET).view(I32).store(-wide.min(0).sum())
    else:
        packet.start[_CODES] = codes
    low, high = (wide.shuffle(range(first, first + 16)).sum() for first in (0, 16))
    for slot, total in (_HALF_OFFSETS, low), (_HALF_OFFSETS + 1, high), (_OFFSET, low + high):
        packet.start.view(I32)[slot] = -total


def _inverse_rms(b: Builder, row: Pointer, width: Value, epsilon: float) -> Value:
    squares = b.variable(b.constant(F32[PACKET_COLUMNS], 0.0))
    with b.loop(0, width, PACKET_COLUMNS) as column:
        inside = b.vector(I32, range(PACKET_COLUMNS)) < (width - column).to(I32)
        x = inside.select((row + column).load(PACKET_COLUMNS), 0.0)
        squares.store(x.fma(x, squares.load()))
    return inverse_root(squares.load().sum() / width.to(F32) + epsilon)


def prepare(
    b: Builder,
    isa: Isa,
    form: Form,
    epsilon: float | None,
    *,
    item: Value,
    out: ByteRows,
    x: FloatRows,
    weight: Floats,
    width: Value,
    tokens: Integers,
) -> None:
    """With an `epsilon`, the rows are normalized and multiplied by `weight`."""
    with token_block(item, tokens) as token:
        factor = None if epsilon is None else _inverse_rms(b, x[token], width, epsilon)
        with b.loop(0, width, PACKET_COLUMNS) as column:
            values = (x[token] + column).load(PACKET_COLUMNS)
            if factor is not None:
                values = values * factor * (weight + column).load(PACKET_COLUMNS)
            packet = Packet(out[token], form, column // PACKET_COLUMNS)
            if form is Form.FLOATS:
                packet.floats.store(values)
            elif form is Form.BF16:
                packet.start.view(I16).store(((values * BF16_ROUNDING).view(I32) >> 16).to(I16))
            else:
                _quantize(b, form, packet, values)
