"""The inner loop of a matmul on Intel's matrix unit, for quantized weights and many tokens.

The unit cannot apply a scale every 32 columns, so weights are decoded all the way to bf16, and activations
are bf16 too. A decoded panel has a vector for each pair of columns, which is the order that the unit takes.
"""

from itertools import product

from puna.kernels.cpu.activations import BF16_ROUNDING
from puna.kernels.cpu.blocks import panel_block
from puna.kernels.cpu.builder import F32, I32, Pointer, Table, Value
from puna.kernels.cpu.isa import Isa, MatrixUnit
from puna.kernels.cpu.readers import read
from puna.kernels.formats import Format

PANELS, TOKENS = 2, 32
"""Two by two registers of sums, which leaves two for activations and two for weights."""

_COLUMN_BYTES = 32  # of a decoded panel
_X, _WEIGHTS = 4, 6  # the first register of each


def decode(isa: Isa, format: Format, target: Pointer, panel: Pointer, blocks: Value, distance: int) -> None:
    with target.b.loop(0, blocks) as index:
        block = panel_block(isa, format, panel, index)
        stream = read(block)
        pairs = target.view(I32[isa.lanes]) + index * (format.block_weights // 2)
        for first in range(0, format.block_weights, format.group):
            block.prefetch(distance, first // format.group, format.block_weights // format.group)
            words = [next(stream) for _ in range(format.group // 4)]
            scale = next(stream) * BF16_ROUNDING
            offset = next(stream) * -BF16_ROUNDING if format.has_minimum else scale * float(-format.zero)
            # Masking a byte where it lies, under a smaller scale, saves a shift.
            scales = scale, scale * 2.0**-8, scale * 2.0**-16, scale
            for at, word in enumerate(words):
                codes = word & 0xFF, word & 0xFF00, word & 0xFF0000, word >> 24
                bits = [c.to(F32).fma(s, offset).view(I32) for c, s in zip(codes, scales, strict=True)]
                for half in 0, 1:
                    pairs[first // 2 + 2 * at + half] = bits[2 * half] >> 16 | bits[2 * half + 1] & 0xFFFF0000
            target.b.keep_order()


def multiply_tile(
    unit: MatrixUnit, results: Pointer, panels: list[Pointer], x: Table, columns: Value
) -> None:
    """Fill `results` with a vector of sums for each panel, token after token."""
    b, sums = results.b, list(enumerate(product(range(2), range(PANELS))))
    for register, _ in sums:
        unit.zero(register)
    with b.loop(0, columns, 32) as column:
        for register, (half, p) in sums:
            if p == 0:
                unit.load(_X + half, x[16 * half] + column * 2, x.stride_bytes)
            if half == 0:
                unit.load(_WEIGHTS + p, panels[p] + column * _COLUMN_BYTES, b.index(64))
            unit.multiply_add(register, _X + half, _WEIGHTS + p)
    for register, (half, p) in sums:
        unit.store(register, results + (16 * half * PANELS + p), b.index(64 * PANELS))
