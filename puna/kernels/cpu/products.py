"""The inner loop of a matmul, generic over formats and instruction sets.

Each lane sums one row of weights, so nothing is summed across lanes.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from puna.kernels.cpu.activations import PACKET_COLUMNS, Form, Packet
from puna.kernels.cpu.blocks import Block, Stream, panel_block
from puna.kernels.cpu.builder import F32, I32, Pointer, Table, Value
from puna.kernels.cpu.isa import Dot, Isa
from puna.kernels.cpu.readers import read
from puna.kernels.cpu.tiles import Method, Tile
from puna.kernels.formats import FORMATS, Format

_DECODED = "decoded"


def _shift(isa: Isa, format: Format) -> int:
    """Taken from each code: those of 8 bits become signed where `Dot` allows."""
    return 128 if format.bits == 8 and isa.dot.unsigned != "codes" else 0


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
    for _ in range(format.block_weights // format.group):
        yield from (next(stream) ^ shift * 0x01010101 for _ in range(format.group // 4))
        yield from islice(stream, 1 + format.has_minimum)


def _decoded(format: Format) -> Format:
    """The format of a panel whose stream has been written out."""
    if not format.quantized:
        return FORMATS["F32"]
    size = PACKET_COLUMNS // format.group * (format.group + 4 + 4 * format.has_minimum)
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


def _group_dots(
    isa: Isa, format: Format, streams: Sequence[Stream], packets: Sequence[Packet], column: int
) -> list[list[Dot]]:
    """The next group of each panel times each token's packet, from `column` of the packet on."""
    split, zero = Form.of(isa, format) is Form.SPLIT, format.zero - _shift(isa, format)
    dots = []
    for packet in packets:
        start = packet.offset(column, format.group).splat(isa.lanes) * zero
        dots.append([isa.dot(start + packet.sign_offset() if split else start, format.bits) for _ in streams])
    for at in range(column, column + format.group, 4):
        words = [next(stream) for stream in streams]
        for packet, row in zip(packets, dots, strict=True):
            x, signs = packet.four_codes(at).splat(isa.lanes), packet.four_signs(at) if split else 0
            for codes, dot in zip(words, row, strict=True):
                dot.add(codes ^ signs, x)
    return dots


def _add_packet(
    isa: Isa, format: Format, sums: Pointer, streams: Sequence[Stream], packets: Sequence[Packet]
) -> None:
    """The groups of a packet share its scale, so that is applied once, after the last of them."""
    # In memory, and each sum pinned: left to itself, LLVM puts off the scaling and spills far more.
    earlier = sums.b.array(sums.element, len(packets) * len(streams)).disguised()
    for column in range(0, PACKET_COLUMNS, format.group):
        dots = _group_dots(isa, format, streams, packets, column)
        scales = [next(stream).view(F32) for stream in streams]
        minimums = [next(stream).view(F32) for stream in streams if format.has_minimum]
        for t, (packet, row) in enumerate(zip(packets, dots, strict=True)):
            offset = packet.offset(column, format.group).splat(isa.lanes).to(F32)
            for p, dot in enumerate(row):
                slot, product = t * len(row) + p, dot.total().to(F32)
                total = product.fma(scales[p], earlier[slot]) if column else product * scales[p]
                if minimums:
                    total = minimums[p].fma(offset, total)
                if column + format.group < PACKET_COLUMNS:
                    earlier[slot] = total
                else:
                    total = total.fma(packet.scale(), sums[slot])
                    sums[slot] = total.pinned() if isa.features else total
        sums.b.keep_order()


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
        decoded = _decoded(format)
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
        count = format.block_weights // PACKET_COLUMNS if format.quantized else 1
        for part in range(count):
            for block in current:
                block.prefetch(distance, part, count)
            if format.quantized:
                packets = [Packet(row, Form.of(isa, format), index * count + part) for row in x]
                _add_packet(isa, format, sums, streams, packets)
            else:
                _add_floats(sums, current, [row.view(F32) + index * format.block_weights for row in x])
    for slot in range(size):
        results[slot] = sums[slot]
