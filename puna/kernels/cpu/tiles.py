"""How a matmul is cut into tiles, which fit the registers, and items, which threads claim."""

from typing import NamedTuple

from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import round_up
from puna.kernels.formats import Format

FEW_TOKENS = 4
"""Up to this many, decoding blocks in registers costs less than a trip through scratch."""

_ITEM_BYTES = 256 << 10
"""Long enough for the prefetchers to reach their stride; short enough that a slow core holds nobody up."""
_ITEM_TOKENS = 264
"""Enough to make decoding a strip negligible."""


class Tile(NamedTuple):
    panels: int
    tokens: int
    decoded_first: bool = False
    prefetch_bytes: int = 0
    """How far ahead of each panel to ask for weights. At 0 that is left to the processor."""


class Items(NamedTuple):
    panels: int
    tokens: int
    total: int


def choose_tile(isa: Isa, format: Format, tokens: int) -> Tile:
    roomy = isa.registers > 16
    if tokens > FEW_TOKENS:
        if not format.quantized:
            return Tile(4 if roomy else 2, 6)
        return Tile(3, 4 if roomy else 3, decoded_first=True, prefetch_bytes=2048)
    # Each panel is a stream from memory, and a core reads several streams faster than one. Formats that take
    # longer to decode, or read their blocks out of order, run ahead too little by themselves.
    if format.bits < 8:
        return Tile(2, tokens, prefetch_bytes=1536)
    return Tile(4 if roomy or tokens <= 2 else 2, tokens)


def choose_items(tile: Tile, panels: int, panel_bytes: int, tokens: int, threads: int) -> Items:
    if tokens > FEW_TOKENS:
        item_panels = tile.panels
        blocks = max(-(-tokens // _ITEM_TOKENS), 4 * threads * tile.panels // panels)
        item_tokens = round_up(max(32, -(-tokens // blocks)), tile.tokens)
    else:
        count = threads * max(1, panels * panel_bytes // (threads * _ITEM_BYTES))
        item_panels, item_tokens = round_up(-(-panels // count), tile.panels), tokens
    return Items(item_panels, item_tokens, -(-panels // item_panels) * -(-tokens // item_tokens))
