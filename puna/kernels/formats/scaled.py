"""The blocks in which FP8, INT8 and HQQ weights are held. Their files keep codes and scales apart.

A block is a header of four bytes, and then its codes. The header is an f32 scale, or for HQQ an f16 scale
and an f16 zero. Codes of three bits are a plane of their low two and a plane of their third. Each word of a
plane has four neighbours in the lowest bits of its four bytes, the next four above those, and so on.
"""

from dataclasses import replace
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.kernels.formats import Bytes, Format

HEADER_BYTES = 4
LEAST_BLOCK = 32


def _e4m3_values() -> NDArray[np.float32]:
    exponents, fractions = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(fractions + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3 = _e4m3_values()
"""The value of each byte."""


def fitted(format: Format, columns: int, span: int) -> Format | None:
    """The format with blocks narrow enough for rows in which `span` neighbours share a scale, if any are."""
    width = gcd(format.block_weights, columns, span)
    if width < LEAST_BLOCK:
        return None
    return replace(format, block_weights=width, block_bytes=HEADER_BYTES + width * format.bits // 8)


def planes(bits: int) -> list[tuple[int, int]]:
    """The first bit of a code that each holds, and how many."""
    return [(0, 2), (2, 1)] if bits == 3 else [(0, bits)]


def pack(format: Format, blocks: Bytes, codes: Bytes, scales: NDArray[Any], zeros: Any = None) -> None:
    """Fill `blocks` from a byte for each weight and a scale, and for HQQ a zero, for each block."""
    blocks = blocks.reshape(-1, format.block_bytes)
    headers = blocks[:, :HEADER_BYTES].view(np.float32 if zeros is None else np.float16)
    headers[:, 0] = scales.reshape(-1)
    if zeros is not None:
        headers[:, 1] = zeros.reshape(-1)
    for first, width in planes(format.bits):
        words = np.ascontiguousarray(codes).reshape(-1).view(np.uint32)
        if width != format.bits:
            words = words >> first & (2**width - 1) * 0x01010101
        for filled in (bits for bits in (1, 2, 4) if bits >= width):  # of each byte, so far
            pairs = words.view(np.uint64)
            words = (pairs | pairs >> 32 - filled).astype(np.uint32)
        plane = _plane(format, blocks, first, width)
        whole = np.dtype((np.void, plane.shape[1]))  # NumPy is slow to copy short rows
        plane.view(whole)[:, 0] = words.view(whole)


def decode(format: Format, blocks: Bytes) -> NDArray[np.float32]:
    """The weights of whole blocks, flat."""
    blocks = blocks.reshape(-1, format.block_bytes)
    headers, codes = blocks[:, :HEADER_BYTES], blocks[:, HEADER_BYTES:]
    weights: NDArray[np.float32]
    if not format.has_minimum:
        weights = headers.view(np.float32) * (codes.view(np.int8) if format.quantized else E4M3.take(codes))
        return weights.reshape(-1)
    levels = np.zeros((len(blocks), format.block_weights), np.uint8)
    for first, width in planes(format.bits):
        words = _plane(format, blocks, first, width).copy().view(np.uint32).reshape(-1)
        for place, target in enumerate(levels.view(np.uint32).reshape(len(words), -1).T):
            target |= (words >> place * width & (2**width - 1) * 0x01010101) << first
    lines = headers.view(np.float16).astype(np.float32)
    weights = (levels - lines[:, 1:]) * lines[:, :1]
    return weights.reshape(-1)


def random_blocks(format: Format, count: int, deviation: float, generator: "np.random.Generator") -> Bytes:
    """Flat blocks whose weights lie around zero."""
    codes = generator.integers(2**format.bits, size=count * format.block_weights, dtype=np.uint8)
    if not format.quantized:
        codes[np.isnan(E4M3[codes])] = 0
    zeros = np.full(count, (2**format.bits - 1) / 2) if format.has_minimum else None
    blocks = np.empty(count * format.block_bytes, np.uint8)
    pack(format, blocks, codes, np.ones(count), zeros)
    pack(format, blocks, codes, np.full(count, deviation / decode(format, blocks).std()), zeros)
    return blocks


def _plane(format: Format, blocks: Bytes, first: int, width: int) -> Bytes:
    start = HEADER_BYTES + format.block_weights * first // 8
    return blocks[:, start : start + format.block_weights * width // 8]
