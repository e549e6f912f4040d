"""The matmul kernel.

With few tokens, memory sets the pace: blocks are decoded in registers as they stream past. With many,
arithmetic does: a strip of panels is decoded once into scratch, and every tile of tokens sweeps over that.
"""

from enum import IntEnum
from itertools import product

from puna.kernels.cpu.builder import F32, Builder, ByteRows, FloatRows, Index, Integers, Pointer, Value
from puna.kernels.cpu.elementary import silu
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.products import decode, decoded, multiply_tile
from puna.kernels.cpu.tiles import Tile
from puna.kernels.cpu.weights import interleave
from puna.kernels.formats import Format


class Finish(IntEnum):
    """What becomes of a product p, given what the output held."""

    STORE = 0
    ADD = 1
    GATE = 2
    """silu(out) * p"""


def scratch_bytes(isa: Isa, tile: Tile, columns: int) -> int:
    """For one thread: a tile's sums, and a strip both repacked and decoded, at up to 4 bytes a weight."""
    return 4 * tile.panels * isa.lanes * (tile.tokens + columns)


def _finish(b: Builder, target: Pointer, sums: Value, finish: Value) -> None:
    result, lanes = b.variable(sums), sums.type.lanes
    with b.when(finish.equals(Finish.ADD.value)):
        result.store(target.load(lanes) + sums)
    with b.when(finish.equals(Finish.GATE.value)):
        result.store(silu(target.load(lanes)) * sums)
    target.store(result.load())


def multiply(
    b: Builder,
    isa: Isa,
    format: Format,
    tile: Tile,
    mapped: bool,
    *,
    item: Value,
    thread: Value,
    out: FloatRows,
    x: ByteRows,
    weights: ByteRows,
    scratch: ByteRows,
    rows: Value,
    blocks: Value,
    tokens: Integers,
    item_panels: Value,
    item_tokens: Value,
    finish: Value,
) -> None:
    """An item is `item_panels` by `item_tokens`. `x` is prepared, and has room for whole tiles."""
    panel_count = (rows + (isa.lanes - 1)) // isa.lanes
    across = (panel_count + item_panels - 1) // item_panels
    first_panel, first_token = item % across * item_panels, item // across * item_tokens
    end_token = (first_token + item_tokens).min(tokens[0])
    # A strip's panels lie this far apart, so that each goes on into the next strip as one long stream.
    apart = item_panels // tile.panels

    swept = decoded(isa, format) if tile.decoded_first else format
    swept_blocks = blocks * (format.block_weights // swept.block_weights)
    sums = scratch[thread].view(F32[isa.lanes])
    staged = scratch[thread] + 4 * tile.panels * tile.tokens * isa.lanes
    staged_bytes = swept_blocks * (swept.block_bytes * isa.lanes)

    end_strip = (first_panel + apart).min(panel_count)
    with b.when(first_token < end_token), b.loop(first_panel, end_strip) as strip:

        def panel(p: Index) -> Value:
            return (strip + apart * p).min(panel_count - 1)

        panels = [weights[panel(p)] for p in range(tile.panels)]
        if mapped or tile.decoded_first:
            with b.loop(0, tile.panels) as p:
                source = weights[panel(p)]
                if mapped:
                    source = staged + staged_bytes * (tile.panels if tile.decoded_first else p)
                    interleave(b, isa, format, source, weights, panel(p) * isa.lanes, rows, blocks)
                if tile.decoded_first:
                    decode(isa, format, staged + staged_bytes * p, source, blocks, tile.prefetch_bytes)
            panels = [staged + staged_bytes * p for p in range(tile.panels)]

        with b.loop(first_token, end_token, tile.tokens) as token:
            for row, column in product(range(tile.tokens), range(tile.panels)):
                (out[token + row] + panel(column) * isa.lanes).prefetch()
            inputs = [x[token + t] for t in range(tile.tokens)]
            distance = 0 if tile.decoded_first else tile.prefetch_bytes
            multiply_tile(isa, swept, sums, panels, inputs, swept_blocks, distance)
            with b.loop(0, tile.panels) as p, b.when(strip + apart * p < panel_count):
                with b.loop(0, (end_token - token).min(tile.tokens)) as t:
                    _finish(b, out[token + t] + panel(p) * isa.lanes, sums[t * tile.panels + p], finish)
