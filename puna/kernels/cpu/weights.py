"""Matrices in memory, and the kernels that repack them and look up their rows.

A panel is as many rows as a vector has lanes, with their blocks interleaved field by field (see `Block`).
That adds no bytes, and one load fetches the same field of every row. The last row repeats to fill its panel.
"""

from dataclasses import dataclass

from puna.kernels.cpu.blocks import READERS, Block, fields
from puna.kernels.cpu.builder import (
    F32,
    I8,
    I16,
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
from puna.kernels.cpu.memory import Bytes
from puna.kernels.formats import Format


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
    with b.loop(0, blocks) as block:
        at = block * format.block_bytes
        with b.loop(0, isa.lanes) as lane:
            row = source[(first + lane).min(rows - 1)] + at
            for offset in range(0, format.block_bytes, 64):
                (row + source.stride_bytes * isa.lanes + offset).prefetch()
            for offset, size in fields(format):
                element = I32 if size == 4 else I16
                (panel + (at + offset) * isa.lanes).view(element)[lane] = (row + offset).view(element).load()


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
        target = out[item] + index * format.block_weights
        stream = READERS[format.name](block)
        if not format.quantized:
            target.store(next(stream))
            return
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
