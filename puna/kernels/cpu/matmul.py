"""The matmul kernel, generic over formats and instruction sets.

A tile is a few panels by a few tokens. Each lane sums one row of weights, so nothing is summed across lanes.
With few tokens, memory sets the pace: blocks are decoded in registers as they stream past. With many,
arithmetic does: a strip of panels is decoded once into scratch, and every tile of tokens sweeps over that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from puna.kernels.cpu.activations import PACKET_BYTES, PACKET_COLUMNS, packet_scale, packet_sum
from puna.kernels.cpu.blocks import FLOATS, GROUPS, Block, Group
from puna.kernels.cpu.builder import F32, I32, Builder, ByteRows, FloatRows, Integers, Pointer, Value
from puna.kernels.cpu.elementary import silu
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import LINE_BYTES
from puna.kernels.cpu.weights import interleave
from puna.kernels.formats import FORMATS, Format

_PREFETCH_BYTES = 2048
_DECODED = "decoded"


class Finish(IntEnum):
    """What becomes of a product p, given what the output held."""

    STORE = 0
    ADD = 1
    GATE = 2
    """silu(out) * p"""


class Tile(NamedTuple):
    panels: int
    tokens: int
    decoded_first: bool


def choose_tile(isa: Isa, format: Format, tokens: int) -> Tile:
    if tokens <= 4:
        return Tile(1 if format.quantized else 2, tokens, False)
    return Tile(2, 4 if format.quantized else 6, True)


def decoded_format(isa: Isa, format: Format) -> Format:
    """The form of weights in scratch: f32, or groups of a byte a code, an f32 scale and an f32 minimum."""
    if not format.quantized:
        return FORMATS["F32"]
    has_minimum = not (format.bits == 8 and isa.dot.signed) or format.has_minimum
    size = PACKET_COLUMNS // format.group * (format.group + 4 + 4 * has_minimum)
    return replace(
        format, name=_DECODED, block_weights=PACKET_COLUMNS, block_bytes=size, has_minimum=has_minimum
    )


def _groups(block: Block) -> Iterator[Group]:
    """The block's groups as `Dot` takes them, with the format's zero moved into the codes or the minimum."""
    format = block.format
    if format.name == _DECODED:
        size = format.block_bytes * format.group // PACKET_COLUMNS
        for start in range(0, format.block_bytes, size):
            words = [block.word(offset) for offset in range(start, start + size, 4)]
            yield Group(words[: format.group // 4], *(word.view(F32) for word in words[format.group // 4 :]))
        return
    for group in GROUPS[format.name](block):
        if format.bits == 8 and block.isa.dot.signed:
            yield group._replace(codes=[word ^ 0x80808080 for word in group.codes])
        elif format.zero:
            yield group._replace(minimum=group.scale * float(format.zero))
        else:
            yield group


def _blocks(isa: Isa, format: Format, panels: Sequence[Pointer], index: Value) -> list[Block]:
    return [
        Block(isa, format, panel + index * (format.block_bytes * isa.lanes), isa.lanes) for panel in panels
    ]


def _prefetch(blocks: Sequence[Block], part: int = 0, parts: int = 1) -> None:
    """Ask for one of `parts` shares of the bytes that lie a fixed way past each block."""
    for block in blocks:
        lines = -(-block.format.block_bytes * block.rows // LINE_BYTES)
        for line in range(lines * part // parts, lines * (part + 1) // parts):
            (block.start + (_PREFETCH_BYTES + line * LINE_BYTES)).prefetch()


def _decode(b: Builder, isa: Isa, format: Format, target: Pointer, panel: Pointer, count: Value) -> None:
    decoded = decoded_format(isa, format)
    block_words = format.block_weights * decoded.block_bytes // decoded.block_weights // 4
    with b.loop(0, count) as index:
        [block] = _blocks(isa, format, [panel], index)
        _prefetch([block])
        cursor = target.view(I32[isa.lanes]) + index * block_words
        if format.quantized:
            words = (x for group in _groups(block) for x in (*group.codes, *group[1:]) if x is not None)
        for offset, word in enumerate(words if format.quantized else [FLOATS[format.name](block)]):
            cursor[offset] = word.view(I32)


def _add_floats(isa: Isa, sums: Pointer, blocks: Sequence[Block], x: Sequence[Pointer], index: Value) -> None:
    weights = [FLOATS[block.format.name](block) for block in blocks]
    for t, row in enumerate(x):
        value = row.view(F32)[index]
        for p, weight in enumerate(weights):
            slot = sums + (t * len(blocks) + p)
            slot.store(weight.fma(value, slot.load()))


def _add_group(
    b: Builder,
    isa: Isa,
    format: Format,
    sums: Pointer,
    groups: Sequence[Group],
    packets: Sequence[Pointer],
    column: int,
) -> None:
    """Multiply one group of each panel by each token's packet, from `column` of the packet on."""
    dots = [[isa.dot(b.constant(I32[isa.lanes], 0), format.bits) for _ in groups] for _ in packets]
    for word in range(format.group // 4):
        for packet, row in zip(packets, dots, strict=True):
            x = (packet + column).view(I32)[word].splat(isa.lanes)
            for group, dot in zip(groups, row, strict=True):
                dot.add(group.codes[word], x)
    for t, (packet, row) in enumerate(zip(packets, dots, strict=True)):
        for p, (group, dot) in enumerate(zip(groups, row, strict=True)):
            slot = sums + (t * len(groups) + p)
            total = dot.total().to(F32).fma(group.scale * packet_scale(packet), slot.load())
            if group.minimum is not None:
                total = group.minimum.fma(packet_sum(packet, column, format.group), total)
            slot.store(total)


def _multiply_tile(
    b: Builder,
    isa: Isa,
    format: Format,
    panels: Sequence[Pointer],
    x: Sequence[Pointer],
    count: Value,
    stream: bool,
) -> Pointer:
    """The sums of `count` blocks: a vector for each panel, token after token."""
    size = len(x) * len(panels)
    sums, results = (b.array(F32[isa.lanes], size) for _ in range(2))
    for slot in range(size):
        sums[slot] = b.constant(sums.element, 0.0)
    with b.loop(0, count) as index:
        blocks = _blocks(isa, format, panels, index)
        if not format.quantized:
            _prefetch(blocks if stream else [])
            _add_floats(isa, sums, blocks, x, index)
        else:
            first_packet = index * (format.block_weights // PACKET_COLUMNS)
            for g, groups in enumerate(zip(*map(_groups, blocks), strict=True)):
                _prefetch(blocks if stream else [], g, format.block_weights // format.group)
                packet, column = divmod(g * format.group, PACKET_COLUMNS)
                packets = [row + (first_packet + packet) * PACKET_BYTES for row in x]
                _add_group(b, isa, format, sums, groups, packets, column)
                b.keep_order()
    for slot in range(size):
        results[slot] = sums[slot]
    return results


def _finish(b: Builder, target: Pointer, product: Value, finish: Value) -> None:
    result, lanes = b.variable(product), product.type.lanes
    with b.when(finish.equals(Finish.ADD.value)):
        result.store(target.load(lanes) + product)
    with b.when(finish.equals(Finish.GATE.value)):
        result.store(silu(target.load(lanes)) * product)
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
    with b.loop(first_panel, end_panel, tile.panels) as strip:
        panels, free = [weights[strip + p] for p in range(tile.panels)], scratch[thread]
        swept, swept_blocks = format, blocks
        if mapped:
            size = blocks * (format.block_bytes * isa.lanes)
            with b.loop(0, tile.panels) as p:
                interleave(b, isa, format, free + size * p, weights, (strip + p) * isa.lanes, rows, blocks)
            panels, free = [free + size * p for p in range(tile.panels)], free + size * tile.panels
        if tile.decoded_first:
            swept = decoded_format(isa, format)
            swept_blocks = blocks * (format.block_weights // swept.block_weights)
            size = swept_blocks * (swept.block_bytes * isa.lanes)
            with b.loop(0, tile.panels) as p:
                source = panels[0] + p * blocks * (format.block_bytes * isa.lanes)
                _decode(b, isa, format, free + size * p, source, blocks)
            panels = [free + size * p for p in range(tile.panels)]
        with b.loop(first_token, end_token, tile.tokens) as token:
            for t in range(tile.tokens):
                for line in range(0, tile.panels * isa.lanes, LINE_BYTES // 4):
                    (out[token + t] + strip * isa.lanes + line).prefetch()
            inputs = [x[token + t] for t in range(tile.tokens)]
            sums = _multiply_tile(b, isa, swept, panels, inputs, swept_blocks, not tile.decoded_first)
            with b.loop(0, (end_token - token).min(tile.tokens)) as t:
                with b.loop(0, (panel_count - strip).min(tile.panels)) as p:
                    _finish(b, out[token + t] + (strip + p) * isa.lanes, sums[t * tile.panels + p], finish)
