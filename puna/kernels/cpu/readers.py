"""Every weight format as this backend holds it: its geometry, the order of its bits, and its reader."""

from collections.abc import Sequence
from dataclasses import replace

from puna.kernels.cpu import blocks, grids, levels
from puna.kernels.cpu.blocks import Block, Stream
from puna.kernels.formats import Format

_READERS = blocks.READERS | levels.READERS | dict.fromkeys(grids.GRIDS, grids.read)


def as_held(format: Format) -> Format:
    """With a minimum to carry their eighths, the IQ1 formats' codes fit a nibble and need no table."""
    return replace(format, bits=4, zero=0, has_minimum=True) if format.table == "IQ1_S" else format


def bit_order(format: Format) -> Sequence[int] | None:
    """For each bit of a repacked block, its place in the file's. None if repacking moves no bits."""
    if format.name in grids.GRIDS:
        return grids.layout(format.name).order
    return blocks.strided_order(format) if format.name in ("Q1_0", "Q2_0") else None


def read(block: Block) -> Stream:
    """The block has been repacked, and its format is `as_held`."""
    return _READERS[block.format.name](block)
