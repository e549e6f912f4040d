"""Matrices in memory, and the kernels that repack them and look up their rows.

A panel is as many rows as a vector has lanes, with their blocks interleaved field by field (see `Block`).
That adds no bytes, and one load fetches the same field of every row. The last row repeats to fill its panel.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from puna.kernels.cpu.blocks import Block, fields, panel_block
from puna.kernels.cpu.builder import (
    F32,
    I8,
    I32,
    Builder,
    ByteRows,
    FloatRows,
    Integers,
    Pointer,
    Table,
    Value,
)
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.readers import bit_order, read
from puna.kernels.formats import Bytes, Format


@dataclass(frozen=True, eq=False)
class Part:
    format: Format
    rows: int
    columns: int
    data: Bytes
    """A row for each panel; if `mapped`, the file's own rows."""
    mapped: bool
    """Left in the file for want of memory, so that each use repacks a few panels at a time."""

    @property
    def blocks(self) -> int:
        return self.columns // self.format.block_weights


@dataclass(frozen=True)
class Matrix:
    parts: tuple[Part, ...]
    gated: bool


def _reorder(source: Block, target: Block, order: Sequence[int]) -> None:
    """Bit i of `target` becomes bit order[i] of `source`, which may be the same block."""
    pieces = fields(source.format)
    words = {offset: source.load(offset, size).to(I32, signed=False) for offset, size in pieces}
    for offset, size in pieces:
        masks: dict[tuple[int, int], int] = defaultdict(int)  # bits that travel together
        for bit, origin in enumerate(order[8 * offset : 8 * (offset + size)]):
            masks[origin // 32 * 4, origin % 32 - bit] |= 1 << bit
        word = reduce(or_, (words[at].moved(by, 0) & mask for (at, by), mask in masks.items()))
        field = target.field(offset, size)
        field.store(word.to(field.element))


def interleave(
    b: Builder,
    isa: Isa,
    format: Format,
    panel: Pointer,
    source: Table,
    first: Value,
    rows: Value,
    blocks: Value,
) -> None:
    """Fill `panel` from the rows of `source` that start at `first`."""
    with b.loop(0, blocks) as index:
        at, block = index * format.block_bytes, panel_block(isa, format, panel, index)
        with b.loop(0, isa.lanes) as lane:
            row = source[(first + lane).min(rows - 1)] + at
            for offset in range(0, format.block_bytes, 64):
                (row + source.stride_bytes * isa.lanes + offset).prefetch()
            for offset, size in fields(format):
                field = block.field(offset, size)
                field[lane] = (row + offset).view(field.element).load()
        if order := bit_order(format):
            _reorder(block, block, order)


def repack(
    b: Builder,
    isa: Isa,
    format: Format,
    *,
    item: Value,
    out: ByteRows,
    source: ByteRows,
    rows: Value,
    blocks: Value,
    first: Value,
    end: Value,
    per_item: Value,
) -> None:
    """Fill the panels from `first` up to `end`."""
    with b.loop(first + item * per_item, (first + (item + 1) * per_item).min(end)) as panel:
        interleave(b, isa, format, out[panel], source, panel * isa.lanes, rows, blocks)


def look_up(
    b: Builder,
    isa: Isa,
    format: Format,
    mapped: bool,
    *,
    item: Value,
    out: FloatRows,
    weights: ByteRows,
    ids: Integers,
    blocks: Value,
) -> None:
    """out[item] = the dequantized row that ids[item] names."""
    rows = 1 if mapped else isa.lanes
    panel, lane = weights[ids[item] // rows], ids[item] % rows
    with b.loop(0, blocks) as index:
        block = Block(isa, format, panel + index * (format.block_bytes * rows), rows, only=lane)
        if mapped and (order := bit_order(format)):
            stored, block = block, Block(isa, format, b.array(I8, format.block_bytes), rows)
            _reorder(stored, block, order)
        target = out[item] + index * format.block_weights
        if not format.quantized:
            with b.loop(0, format.block_weights) as at:
                (target + at).store(next(read(replace(block, column=at))))
            return
        stream = read(block)
        for column in range(0, format.block_weights, format.group):
            words = [next(stream) for _ in range(format.group // 4)]
            scale = next(stream).lane(0)
            minimum = next(stream).lane(0) if format.has_minimum else 0.0
            for i, word in enumerate(words):
                codes = word.view(I8).to(I32, signed=False) - format.zero
                target[column + 4 * i] = codes.to(F32) * scale - minimum


def gather(
    b: Builder, isa: Isa, *, item: Value, out: FloatRows, x: FloatRows, ids: Integers, width: Value
) -> None:
    """out[item] = x[ids[item]]"""
    with b.loop(0, width, isa.lanes) as column:
        out[item][column] = (x[ids[item]] + column).load(isa.lanes)
