"""The matmul kernel: walks an item strip by strip and tile by tile, and writes the results."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import product
from typing import get_args

from puna.kernels.cpu import amx, products
from puna.kernels.cpu.builder import (
    F32,
    Builder,
    ByteRows,
    FloatRows,
    Floats,
    Index,
    Integers,
    Pointer,
    Real,
    Table,
    Value,
)
from puna.kernels.cpu.elementary import CLAMP, activate, tanh
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import LINE_BYTES
from puna.kernels.cpu.tiles import MOST_PANELS, Method, Tile
from puna.kernels.cpu.weights import interleave
from puna.kernels.formats import Format
from puna.kernels.operands import Activation

RUN_WORDS = 3
"""A run of tokens: the first, the end, and which of the matrices in a stack of experts multiplies them."""

_LINES_AHEAD = 32
"""Of the next strip, to fetch during each tile of a sweep, when memory would otherwise be idle."""


class Finish(IntEnum):
    """What becomes of a product p, once it has its bias and scale."""

    STORE = 0
    ADD = 1
    CAP = 2
    ACTIVATE = 3
    GATE = 4
    """activation(out) * p"""


Outcome = Callable[[Value, Value], Value]
"""Of what the output held, and a product."""


def scratch_bytes(isa: Isa, columns: int) -> int:
    """For one thread: a tile's sums, a strip and a repacked panel, at up to 4 bytes a weight.

    It is the same for every tile, since the calls of one stage must agree on which bytes are whose.
    """
    return 4 * (MOST_PANELS + 1) * isa.lanes * (amx.TOKENS + columns + LINE_BYTES)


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
        weight_bytes = 2 if decode and format.quantized else 4
        room = self.blocks * (format.block_weights * isa.lanes * weight_bytes) + LINE_BYTES
        with b.loop(0, tile.panels) as p:
            source = self.weights[self.index(p)]
            if mapped:
                source = scratch + room * (tile.panels if decode else p)
                first_row = self.index(p) * isa.lanes
                interleave(b, isa, format, source, self.weights, first_row, self.rows, self.blocks)
            if decode:
                decode(isa, format, scratch + room * p, source, self.blocks, tile.prefetch_bytes)
        return [scratch + room * p for p in range(tile.panels)]


def _bias(b: Builder, bias: Pointer, step: Value, row: Value, lanes: int) -> Value:
    """For the panel that starts at `row`, where each row's is `step` from the next. At 0 there is none."""
    values = b.variable(b.constant(F32[lanes], 0.0))
    for apart in 1, 2:
        with b.when(step.equals(apart)):
            values.store((bias + row * apart).load(lanes * apart).shuffle(range(0, lanes * apart, apart)))
    return values.load()


def _finish(
    b: Builder, write: Callable[[Outcome], None], finish: Value, activation: Value, softcap: Value
) -> None:
    """Each kind gets a loop of its own from `write`, which keeps the choice out of it."""
    outcomes: dict[Finish, Outcome] = {
        Finish.STORE: lambda _, p: p,
        Finish.ADD: lambda held, p: held + p,
        Finish.CAP: lambda _, p: tanh(p / softcap) * softcap,
    }
    for kind, outcome in outcomes.items():
        with b.when(finish.equals(kind.value)):
            write(outcome)

    def activated(name: Activation, held: Value, p: Value) -> Value:
        gated = finish.equals(Finish.GATE.value)
        x, up = gated.select(held, p), gated.select(p, 1.0)
        return activate(name, x) * (up.max(-CLAMP).min(CLAMP) + 1.0 if name == "clamped" else up)

    for index, name in enumerate(get_args(Activation)):
        with b.when((finish > Finish.CAP.value) & activation.equals(index)):
            write(partial(activated, name))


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
    runs: Integers,
    bias: Floats,
    bias_step: Value,
    scale: Real,
    finish: Value,
    activation: Value,
    softcap: Real,
) -> None:
    """An item is `item_panels` by a run of tokens. `x` is prepared, and has room for whole tiles.

    In a stack of experts, each has `rows` rows, which are whole panels.
    """
    panel_count = (rows + (isa.lanes - 1)) // isa.lanes
    across = (panel_count + item_panels - 1) // item_panels
    first_panel, run = item % across * item_panels, runs + item // across * RUN_WORDS
    first_token, end_token, first_row = run[0], run[1].min(tokens[0]), run[2] * rows
    weights = Table(weights[first_row if mapped else first_row // isa.lanes], weights.stride_bytes)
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
            if tile.method is not Method.STREAM and not mapped:
                ahead = (token - first_token) // tile.tokens * (_LINES_AHEAD * LINE_BYTES)
                with b.when(ahead < weights.stride_bytes * tile.panels):
                    for line in range(_LINES_AHEAD):
                        (weights[first + step] + ahead + line * LINE_BYTES).prefetch()
            inputs = Table(x[token], x.stride_bytes)
            if unit:
                amx.multiply_tile(unit, sums, panels, inputs, blocks * format.block_weights)
            else:
                products.multiply_tile(isa, format, tile, sums, panels, inputs, blocks)

            def write(outcome: Outcome) -> None:
                with b.loop(0, tile.panels) as p, b.when(first + apart * p < panel_count):
                    column = strip.index(p) * isa.lanes
                    offsets = _bias(b, bias, bias_step, first_row + column, isa.lanes)
                    with b.loop(0, (end_token - token).min(tile.tokens)) as t:
                        target, result = out[token + t] + column, sums[t * tile.panels + p] + offsets
                        target.store(outcome(target.load(isa.lanes), result * scale.to(F32)))

            _finish(b, write, finish, activation, softcap.to(F32))
    if unit:
        unit.release()
