"""A processor's limits, measured by two kernels that do nothing else."""

import numpy as np

from puna.kernels.cpu.builder import I32, Builder, ByteRows, Value
from puna.kernels.cpu.compiler import Compiler
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import aligned
from puna.kernels.cpu.pool import Call, Pool, Program
from puna.kernels.limits import READ_BYTES, Limits, best_rate

_ITEM_BYTES = 4 << 20
_STREAMS = 4
"""A core has more reads in flight when it follows several streams."""
_DEPTH = 8
_ROUNDS = 1 << 17
_OPERAND_BYTES = 8192
"""They stay in the first-level cache."""


def _sums(isa: Isa) -> int:
    """Enough to hide a dot product's latency, and few enough to stay in registers with their operands."""
    return isa.registers // 4


def read(b: Builder, isa: Isa, *, item: Value, memory: ByteRows) -> None:
    words, length = memory[item].view(I32), _ITEM_BYTES // 4 // _STREAMS
    total = b.variable(b.constant(I32[16], 0))
    with b.loop(0, length, 16) as at:
        for stream in range(_STREAMS):
            (words + at + (stream * length + 256)).prefetch()
            total.store(total.load() ^ (words + at + stream * length).load(16))
    words.store(total.load())


def multiply(b: Builder, isa: Isa, *, item: Value, memory: ByteRows) -> None:
    zero, vectors = b.constant(I32[isa.lanes], 0), memory[item].view(I32[isa.lanes])
    total = b.variable(zero)
    with b.loop(0, _ROUNDS) as turn:
        start = vectors + (turn & 31)
        codes = [start[index] for index in range(_sums(isa))]
        dots = [isa.dot(zero, 4) for _ in codes]
        for step in range(_DEPTH):
            x = start[len(codes) + step]
            for dot, code in zip(dots, codes, strict=True):
                dot.add(code, x)
            b.keep_order()
        for dot in dots:
            total.store(total.load() + dot.total())
    vectors.store(total.load())


def measure_limits(compiler: Compiler, pool: Pool, threads: int) -> Limits:
    memory = aligned(READ_BYTES).reshape(-1, _ITEM_BYTES)
    memory.fill(1)  # pages that were never written all map to one
    operands = np.ones((8 * threads, _OPERAND_BYTES), np.uint8)
    reading = Program([[Call(compiler.kernel(read), len(memory), {"memory": memory})]])
    multiplying = Program([[Call(compiler.kernel(multiply), len(operands), {"memory": operands})]])
    flops = len(operands) * _ROUNDS * _DEPTH * _sums(compiler.isa) * compiler.isa.lanes * 4 * 2
    return Limits(
        best_rate(READ_BYTES, lambda: pool.run(reading)), best_rate(flops, lambda: pool.run(multiplying))
    )
