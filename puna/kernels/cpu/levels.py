"""How to read the formats whose four-bit codes name one of sixteen levels."""

from collections.abc import Callable

from puna.kernels.cpu.blocks import Block, Stream, nibbles
from puna.kernels.cpu.builder import F32, I32, Value
from puna.kernels.formats import lookup_table


def _codes(block: Block, indices: Stream) -> Stream:
    format = block.format
    # Eight-bit codes are mostly wanted signed. The reader's own flip of the top bit then cancels this one.
    flip = 0x80 if format.bits == 8 else 0
    levels = [level + format.zero ^ flip for level in lookup_table(format.table).tolist()]
    return (block.isa.look_up_bytes(levels, word) ^ flip * 0x01010101 for word in indices)


def _iq4_nl(block: Block) -> Stream:
    yield from _codes(block, nibbles(block, 2))
    yield block.half(0)


def _iq4_xs(block: Block) -> Stream:
    scale = block.half(0)
    for g in range(8):
        yield from _codes(block, nibbles(block, 8 + 16 * g))
        factor = block.number(32 + 4 * g, 4) | block.number(16 + 2 * g, 2) << 4
        yield scale * (factor - 32).to(F32)


def _mxfp4(block: Block) -> Stream:
    yield from _codes(block, nibbles(block, 1))
    # The levels are doubled, so the scale is 2^(exponent - 128). The lowest two are subnormal.
    exponent = block.load(0, 1).to(I32, signed=False)
    yield (exponent - 1 << 23).max(exponent + 1 << 21).view(F32)


def _half_of_e4m3(byte: Value) -> Value:
    normal = (((byte & 0x7F) << 20) + (119 << 23)).view(F32)
    # A subnormal has no leading one, and twice the step.
    return byte.equals(0x7F).select(
        byte.b.constant(normal.type, 0.0), normal.min(normal.fma(2.0, -(2.0**-7)))
    )


def _nvfp4(block: Block) -> Stream:
    for g in range(4):
        yield from _codes(block, nibbles(block, 4 + 8 * g, 8))
        yield _half_of_e4m3(block.number(8 * g, 8))


READERS: dict[str, Callable[[Block], Stream]] = {
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}
