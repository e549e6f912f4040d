"""The matmul kernel: walks an item strip by strip and tile by tile, and writes the results."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import product

from puna.kernels.cpu import amx, products
from puna.kernels.cpu.builder import F32, Builder, ByteRows, FloatRows, Index, Integers, Pointer, Table, Value
from puna.kernels.cpu.elementary import silu
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import LINE_BYTES
from puna.kernels.cpu.tiles import Method, Tile
from puna.kernels.cpu.weights import interleave
from puna.kernels.formats import Format


class Finish(IntEnum):
    """What becomes of a product p, given what the output held."""

    STORE = 0
    ADD = 1
    GATE = 2
    """silu(out) * p"""


def scratch_bytes(isa: Isa, tile: Tile, columns: int) -> int:
    """For one thread: a tile's sums, and a strip at 4 bytes a weight, or at 2 beside a repacked panel."""
    return 4 * tile.panels * isa.lanes * (tile.tokens + columns + LINE_BYTES)


@dataclass(frozen=True)
class Strip:
    """The panels of one tile."""

    isa: Isa
    format: Format
    tile: Tile
    weights: Table
    rows: Value
    blocks: Value
    first: Value
    apart: Value

    def index(self, p: Index) -> Value:
        """Past the matrix's end, its last panel stands in."""
        return (self.first + self.apart * p).min((self.rows - 1) // self.isa.lanes)

    def panels(self, scratch: Pointer, mapped: bool) -> list[Pointer]:
        """Where to read them, once any that need it have been repacked or decoded into `scratch`."""
        isa, format, tile, b = self.isa, self.format, self.tile, scratch.b
        decode = {Method.DECODE_AND_SWEEP: products.decode, Method.AMX: amx.decode}.get(tile.method)
        if not mapped and not decode:
            return [self.weights[self.index(p)] for p in range(tile.panels)]
        room = self.blocks * (format.block_weights * isa.lanes * (2 if decode else 4)) + LINE_BYTES
        with b.loop(0, tile.panels) as p:
            source = self.weights[self.index(p)]
            if mapped:
                source = scratch + room * (tile.panels if decode else p)
                first_row = self.index(p) * isa.lanes
                interleave(b, isa, format, source, self.weights, first_row, self.rows, self.blocks)
            if decode:
                decode(isa, format, scratch + room * p, source, self.blocks, tile.prefetch_bytes)
        return [scratch + room * p for p in range(tile.panels)]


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
    end_panel = (first_token < end_token).select((first_panel + item_panels).min(panel_count), 0)
    # Streamed panels lie far apart, so that each runs on into the next strip as one long stream.
    streamed = tile.method is Method.STREAM
    apart, step = (item_panels // tile.panels, 1) if streamed else (b.index(1), tile.panels)
    sums = scratch[thread].view(F32[isa.lanes])
    unit = isa.matrix_unit(b) if isa.matrix_unit and tile.method is Method.AMX else None

    with b.loop(first_panel, (first_panel + apart).min(end_panel) if streamed else end_panel, step) as first:
        strip = Strip(isa, format, tile, weights, rows, blocks, first, apart)
        panels = strip.panels(scratch[thread] + 4 * tile.panels * tile.tokens * isa.lanes, mapped)
        with b.loop(first_token, end_token, tile.tokens) as token:
            for row, panel in product(range(tile.tokens), range(tile.panels)):
                (out[token + row] + strip.index(panel) * isa.lanes).prefetch()
            inputs = Table(x[token], x.stride_bytes)
            if unit:
                amx.multiply_tile(unit, sums, panels, inputs, blocks * format.block_weights)
            else:
                products.multiply_tile(isa, format, tile, sums, panels, inputs, blocks)
            with b.loop(0, tile.panels) as p, b.when(first + apart * p < panel_count):
                with b.loop(0, (end_token - token).min(tile.tokens)) as t:
                    _finish(b, out[token + t] + strip.index(p) * isa.lanes, sums[t * tile.panels + p], finish)
    if unit:
        unit.release()
