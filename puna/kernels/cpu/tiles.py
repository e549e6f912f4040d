"""How a matmul is cut into tiles, which fit the registers, and items, which threads claim."""

from enum import Enum, auto
from typing import NamedTuple

from puna.kernels.cpu import amx
from puna.kernels.cpu.activations import Form
from puna.kernels.cpu.grids import GRIDS
from puna.kernels.cpu.isa import Isa
from puna.kernels.formats import Format
from puna.kernels.rounding import ceil_div, round_up

MOST_PANELS = 4
"""In any tile."""

_FEW_TOKENS = 8
"""Up to this many, or twice as many for 8-bit codes, decoding in registers beats a trip through scratch."""
_FEW_GRID_TOKENS = 2
"""The same for grids, whose look-ups leave few registers for sums."""
_STREAMED_BYTES = 1 << 20
"""An item's weights: long enough for the prefetchers to reach their stride, and no longer."""
_SWEPT_BYTES, _AMX_SWEPT_BYTES = 4 << 20, 1 << 20
"""An item's activations, for which its weights are decoded once. L3 can feed vectors, but AMX needs L2."""
_ITEMS_PER_THREAD, _LEAST_ITEMS = 4, 48
"""With many tokens: enough that a slow core holds nobody up."""


class Method(Enum):
    STREAM = auto()
    """Few tokens, so memory sets the pace. Blocks are decoded in registers as they pass."""
    SWEEP = auto()
    """Many tokens, so arithmetic does. Every tile of tokens passes over a strip of panels in the cache."""
    DECODE_AND_SWEEP = auto()
    """The strip is first decoded into scratch."""
    AMX = auto()
    """The same, on the matrix unit."""


class Tile(NamedTuple):
    method: Method
    panels: int
    tokens: int
    prefetch_bytes: int = 0
    """How far ahead of each panel to ask for weights. At 0 that is left to the processor."""

    def form(self, isa: Isa, format: Format) -> Form:
        return Form.BF16 if self.method is Method.AMX else Form.of(isa, format)


class Items(NamedTuple):
    panels: int
    tokens: int
    total: int


def choose_tile(isa: Isa, format: Format, tokens: int) -> Tile:
    roomy, grid = isa.registers > 16, format.name in GRIDS
    if tokens > (_FEW_GRID_TOKENS if grid else 2 * _FEW_TOKENS if format.bits == 8 else _FEW_TOKENS):
        if not format.quantized:
            method = Method.DECODE_AND_SWEEP if format.name == "FP8" else Method.SWEEP
            if isa.lanes == 16 and tokens > 32:  # fewer weights to widen for each multiply-add
                return Tile(method, 2, 12)
            return Tile(method, 4 if roomy else 2, 6)
        if isa.matrix_unit and tokens >= amx.TOKENS:
            return Tile(Method.AMX, amx.PANELS, amx.TOKENS, 4096)
        shape = (3, 4) if roomy else (3, 3) if format.bits == 8 else (2, 4)
        return Tile(Method.DECODE_AND_SWEEP, *shape, prefetch_bytes=2048)
    tokens = ceil_div(tokens, ceil_div(tokens, 4))
    if grid:  # look-ups set the pace, and a second panel would only double the code
        return Tile(Method.STREAM, 1, tokens, 2048)
    if isa.lanes == 16:
        panels = 1 if format.quantized and tokens == 1 else 2
        return Tile(Method.STREAM, panels, tokens, 8192 // panels)
    # Each panel is a stream from memory, and these cores read several streams faster than one. Formats that
    # take longer to decode, or read their blocks out of order, run ahead too little by themselves.
    if format.bits < 8:
        return Tile(Method.STREAM, 2, tokens, 2048)
    return Tile(Method.STREAM, 4 if roomy or tokens <= 2 else 2, tokens)


def choose_items(
    tile: Tile, panels: int, panel_bytes: int, tokens: int, token_bytes: int, threads: int
) -> Items:
    if tile.method is Method.STREAM:
        item_tokens = tokens
        across = threads * max(1, panels * panel_bytes // (threads * _STREAMED_BYTES))
    else:
        wanted = max(threads * _ITEMS_PER_THREAD, _LEAST_ITEMS)
        swept_bytes = _AMX_SWEPT_BYTES if tile.method is Method.AMX else _SWEPT_BYTES
        down = max(ceil_div(tokens * token_bytes, swept_bytes), wanted * tile.panels // panels)
        item_tokens = round_up(max(64, ceil_div(tokens, down)), tile.tokens)
        across = ceil_div(wanted, ceil_div(tokens, item_tokens))
    item_panels = round_up(ceil_div(panels, across), tile.panels)
    return Items(item_panels, item_tokens, ceil_div(panels, item_panels) * ceil_div(tokens, item_tokens))


def choose_expert_panels(tile: Tile, panels: int, panel_bytes: int, runs: int, threads: int) -> int:
    """In an item of one expert's matrix, when a stage has at least `runs` runs of tokens."""
    across = max(ceil_div(threads * _ITEMS_PER_THREAD, runs), panels * panel_bytes // _STREAMED_BYTES)
    return round_up(ceil_div(panels, across), tile.panels)
