"""Makes a matmul's input ready: normalized if need be, and quantized if the weights are.

A quantized row is a packet for each 32 columns:

    32 x int8 codes | f32 scale | f32 sum of columns 0-15 | f32 sum of columns 16-31 | f32 sum of all

The sums are of the rounded values, negated, so that one multiply-add applies a group's minimum.
"""

from puna.kernels.cpu.builder import (
    F32,
    I8,
    I32,
    Builder,
    ByteRows,
    FloatRows,
    Floats,
    Integers,
    Pointer,
    Value,
)
from puna.kernels.cpu.elementary import nearest_integer
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import round_up

PACKET_COLUMNS = 32
PACKET_BYTES = 48
TOKENS_PER_ITEM = 8

_SCALE, _HALF_SUMS, _SUM = 8, 9, 11  # in floats


def prepared_bytes(columns: int, quantized: bool) -> int:
    return round_up(columns, PACKET_COLUMNS) // PACKET_COLUMNS * (PACKET_BYTES if quantized else 128)


def packet_scale(packet: Pointer) -> Value:
    return packet.view(F32)[_SCALE]


def packet_sum(packet: Pointer, column: int, count: int) -> Value:
    """Minus the sum of 16 or 32 values from `column` on."""
    return packet.view(F32)[_SUM if count == PACKET_COLUMNS else _HALF_SUMS + column // 16]


def _quantize(b: Builder, packet: Pointer, x: Value) -> None:
    # Compared as integers, NaN is the largest, and so reaches the scale.
    largest = (x.view(I32) & 0x7FFFFFFF).reduce(Value.max).view(F32).max(1e-30)
    codes = nearest_integer(x * (b.constant(F32, 127.0) / largest))
    packet.store(codes.max(-128).min(127).to(I8))
    scale = largest * (1 / 127)
    low, high = (codes.shuffle(range(first, first + 16)).sum() for first in (0, 16))
    floats = packet.view(F32)
    floats[_SCALE] = scale
    for slot, total in (_HALF_SUMS, low), (_HALF_SUMS + 1, high), (_SUM, low + high):
        floats[slot] = (total * -1).to(F32) * scale


def _inverse_rms(b: Builder, row: Pointer, width: Value, epsilon: float) -> Value:
    squares = b.variable(b.constant(F32[PACKET_COLUMNS], 0.0))
    with b.loop(0, width, PACKET_COLUMNS) as column:
        inside = b.vector(I32, range(PACKET_COLUMNS)) < (width - column).to(I32)
        x = inside.select((row + column).load(PACKET_COLUMNS), 0.0)
        squares.store(x.fma(x, squares.load()))
    return b.constant(F32, 1.0) / b.call("llvm.sqrt.f32", F32, squares.load().sum() / width.to(F32) + epsilon)


def prepare(
    b: Builder,
    isa: Isa,
    quantized: bool,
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
    with b.loop(item * TOKENS_PER_ITEM, ((item + 1) * TOKENS_PER_ITEM).min(tokens[0])) as token:
        factor = None if epsilon is None else _inverse_rms(b, x[token], width, epsilon)
        with b.loop(0, width, PACKET_COLUMNS) as column:
            values = (x[token] + column).load(PACKET_COLUMNS)
            if factor is not None:
                values = values * factor * (weight + column).load(PACKET_COLUMNS)
            if quantized:
                _quantize(b, out[token] + column // PACKET_COLUMNS * PACKET_BYTES, values)
            else:
                out[token].view(F32)[column] = values
