"""The inner loop of a matmul, generic over formats and instruction sets.

Each lane sums one row of weights, so nothing is summed across lanes.
"""

from collections.abc import Sequence
from dataclasses import replace

from puna.kernels.cpu.activations import PACKET_COLUMNS, Form, Packet
from puna.kernels.cpu.blocks import Block, Stream, panel_block
from puna.kernels.cpu.builder import F32, I32, Pointer, Table, Value
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.readers import read
from puna.kernels.cpu.tiles import Method, Tile
from puna.kernels.formats import FORMATS, Format

_DECODED = "decoded"


def _shift(isa: Isa, format: Format) -> int:
    """Taken from each code: those of 8 bits become signed where `Dot` allows."""
    return 128 if format.bits == 8 and isa.dot.unsigned != "codes" else 0


def _has_minimum(isa: Isa, format: Format) -> bool:
    """What is left of a format's zero turns into a minimum."""
    return format.has_minimum or format.zero != _shift(isa, format)


def _stream(block: Block) -> Stream:
    """The block as `Dot` takes it."""
    format = block.format
    if format.name == _DECODED:
        yield from (block.word(offset) for offset in range(0, format.block_bytes, 4))
        return
    if not format.quantized:
        yield from read(block)
        return
    stream, shift = read(block), _shift(block.isa, format)
    zero = float(format.zero - shift)
    for _ in range(format.block_weights // format.group):
        yield from (next(stream) ^ shift * 0x01010101 for _ in range(format.group // 4))
        yield (scale := next(stream))
        if format.has_minimum:
            yield scale.fma(zero, next(stream)) if zero else next(stream)
        elif zero:
            yield scale * zero


def _decoded(isa: Isa, format: Format) -> Format:
    """The format of a panel whose stream has been written out."""
    if not format.quantized:
        return FORMATS["F32"]
    size = PACKET_COLUMNS // format.group * (format.group + 4 + 4 * _has_minimum(isa, format))
    return replace(format, name=_DECODED, block_weights=PACKET_COLUMNS, block_bytes=size)


def decode(isa: Isa, format: Format, target: Pointer, panel: Pointer, blocks: Value, distance: int) -> None:
    b = target.b
    cursor = b.variable(b.index(0))
    with b.loop(0, blocks) as index:
        block = panel_block(isa, format, panel, index)
        block.prefetch(distance)
        for value in _stream(block):
            target.view(I32[isa.lanes])[cursor.load()] = value.view(I32)
            cursor.store(cursor.load() + 1)


def _add_group(
    isa: Isa, format: Format, sums: Pointer, streams: Sequence[Stream], packets: Sequence[Packet], column: int
) -> None:
    """Multiply the next group of each panel by each token's packet, from `column` of the packet on."""
    split = Form.of(isa, format) is Form.SPLIT
    dots = [[isa.dot(sums.b.constant(I32[isa.lanes], 0), format.bits) for _ in streams] for _ in packets]
    for at in range(column, column + format.group, 4):
        words = [next(stream) for stream in streams]
        for packet, row in zip(packets, dots, strict=True):
            x, signs = packet.four_codes(at).splat(isa.lanes), packet.four_signs(at) if split else 0
            for codes, dot in zip(words, row, strict=True):
                dot.add(codes ^ signs, x)
    scales = [next(stream).view(F32) for stream in streams]
    minimums = [next(stream).view(F32) for stream in streams if _has_minimum(isa, format)]
    for t, (packet, row) in enumerate(zip(packets, dots, strict=True)):
        scale, offset = packet.scale(), packet.offset(column, format.group)
        for p, dot in enumerate(row):
            slot, unscaled = sums + (t * len(row) + p), dot.total().to(F32)
            if split:
                total = unscaled.fma(scale, offset).fma(scales[p], slot.load())
            else:
                total = (unscaled * scale).fma(scales[p], slot.load())
            if minimums:
                plain = packet.offset(0, 16) + packet.offset(16, 16) if split else offset
                total = minimums[p].fma(plain, total)
            slot.store(total)


def _add_floats(sums: Pointer, blocks: Sequence[Block], x: Sequence[Pointer]) -> None:
    """Multiply a block of each panel by each token's columns, which start at `x`."""
    isa, width = blocks[0].isa, blocks[0].format.block_weights
    cramped = isa.registers <= 16  # LLVM would load several tokens' values ahead, and spill a sum
    with sums.b.loop(0, width, step := min(width, 4)) as first:
        streams = [read(replace(block, column=first)) for block in blocks]
        for column in range(step):
            weights = [next(stream) for stream in streams]
            for t, row in enumerate(x):
                value = row[first + column]
                for slot, weight in enumerate(weights, t * len(weights)):
                    total = weight.fma(value, sums[slot])
                    sums[slot] = total.pinned() if cramped else total


def multiply_tile(
    isa: Isa,
    format: Format,
    tile: Tile,
    results: Pointer,
    panels: list[Pointer],
    inputs: Table,
    blocks: Value,
) -> None:
    """Fill `results` with a vector of sums for each panel, token after token."""
    distance = tile.prefetch_bytes
    if tile.method is Method.DECODE_AND_SWEEP:
        decoded = _decoded(isa, format)
        format, blocks, distance = decoded, blocks * (format.block_weights // decoded.block_weights), 0
    b, size, x = results.b, tile.tokens * tile.panels, [inputs[t] for t in range(tile.tokens)]
    # Where the integer sums need the registers, an update in memory beats the spills that LLVM would choose.
    in_registers = not format.quantized or 2 * size + len(panels) + 4 <= isa.registers
    sums = b.array(results.element, size) if in_registers else results
    for slot in range(size):
        sums[slot] = b.constant(sums.element, 0.0)
    with b.loop(0, blocks) as index:
        current = [panel_block(isa, format, panel, index) for panel in panels]
        streams = [_stream(block) for block in current]
        groups = format.block_weights // format.group if format.quantized else 1
        for group in range(groups):
            for block in current:
                block.prefetch(distance, group, groups)
            if format.quantized:
                packet, column = divmod(group * format.group, PACKET_COLUMNS)
                at = index * (format.block_weights // PACKET_COLUMNS) + packet
                packets = [Packet(row, Form.of(isa, format), at) for row in x]
                _add_group(isa, format, sums, streams, packets, column)
                b.keep_order()
            else:
                _add_floats(sums, current, [row.view(F32) + index * format.block_weights for row in x])
    for slot in range(size):
        results[slot] = sums[slot]
