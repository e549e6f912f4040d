"""Eight-bit codes with a scale for each block of a matrix: blockwise FP8, and dynamic scaling.

A block's scale is its greatest magnitude over the type's largest code. A code is the element over that
scale, to the nearest value of the type, ties to even, saturating. NaN or infinity in a block makes its
scale NaN or infinite, so that it dequantizes to nothing finite.
"""

from typing import Literal, NamedTuple

import numpy as np

from puna.errors import PunaError
from puna.kernels.formats.ranges import RANGES
from puna.kernels.formats.scaled import E4M3
from puna.kernels.quantizing.arrays import (
    STORAGE,
    Array,
    as_asked,
    check_matrix,
    float_type,
    for_each_band,
    module_of,
    narrowed,
    widened,
)
from puna.kernels.rounding import ceil_div

LEAST_BLOCKWISE_SCALE = 1e-12


class Scaled(NamedTuple):
    """matrix[r, c] = codes[r, c] * scales[r // block[0], c // block[1]]"""

    codes: Array
    """int8, or the bits of FP8 as uint8."""
    scales: Array
    block: tuple[int, int]
    kind: str = "e4m3"
    """A key of `RANGES`."""


def quantize_fp8(x: Array, block: tuple[int, int] = (128, 128), threads: int | None = None) -> Scaled:
    """E4M3 in blocks of any size. Those at the bottom and right edges may be partial."""
    check_matrix(x)
    return _quantize(x, block, "e4m3", LEAST_BLOCKWISE_SCALE, threads)


def quantize_dynamic(
    x: Array, kind: str = "e4m3", per: Literal["tensor", "token"] | int = "token", threads: int | None = None
) -> Scaled:
    """One scale for the matrix, for each row, or for each group of `per` neighbours in a row."""
    check_matrix(x)
    _check_kind(kind)
    block = {"tensor": x.shape, "token": (1, x.shape[1])}.get(str(per), (1, per))
    return _quantize(x, block, kind, RANGES[kind].least_scale, threads)


def dequantize_scaled(scaled: Scaled, dtype: object = "f32") -> Array:
    codes, scales, block, kind = scaled
    check_matrix(codes)
    _check_kind(kind)
    xp, name, block = module_of(codes), float_type(dtype), _clipped(block, codes.shape)
    if codes.itemsize != 1 or scales.shape != tuple(map(ceil_div, codes.shape, block)):
        raise PunaError(f"expected codes of one byte, and a scale for each block of {scaled.block}")
    codes, scales = codes.view(np.uint8), widened(xp.asarray(scales))
    out = xp.empty(codes.shape, STORAGE[name])
    if xp is not np:
        from puna.kernels.cuda import scaled as gpu

        gpu.dequantize(out, name, codes, scales, block, kind)
        return as_asked(out, dtype)
    values = _code_values(kind)

    def fill(band: slice) -> None:
        factors = scales[np.arange(band.start, band.stop) // block[0]]
        spread = factors.repeat(block[1], axis=1)[:, : out.shape[1]]
        out[band] = narrowed(values.take(codes[band]) * spread, name)

    for_each_band(out, fill)
    return as_asked(out, dtype)


def _code_values(kind: str) -> Array:
    """Of each byte."""
    if kind == "int8":
        return np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32)
    if kind == "e4m3":
        return E4M3
    values = E4M3 / 2  # FNUZ: its one NaN takes the place of -0
    values[[0x7F, 0x80, 0xFF]] = 240, np.nan, -240
    return values


def _check_kind(kind: str) -> None:
    if kind not in RANGES:
        raise PunaError(f"cannot scale to {kind!r}; the choices are {', '.join(RANGES)}")


def _clipped(block: tuple[int, int], shape: tuple[int, int]) -> tuple[int, int]:
    if len(block) != 2 or not all(isinstance(side, int | np.integer) and side > 0 for side in block):
        raise PunaError(f"a block should be two positive whole numbers, not {block}")
    return int(min(block[0], shape[0])), int(min(block[1], shape[1]))


def _quantize(x: Array, block: tuple[int, int], kind: str, least_scale: float, threads: int | None) -> Scaled:
    xp, name, (height, width) = module_of(x), float_type(x.dtype), _clipped(block, x.shape)
    x = x.view(STORAGE[name])
    codes = xp.empty(x.shape, np.int8 if kind == "int8" else np.uint8)
    scales = xp.empty(tuple(map(ceil_div, x.shape, (height, width))), np.float32)
    if xp is not np:
        from puna.kernels.cuda import scaled as gpu

        gpu.quantize(codes, scales, x, name, (height, width), kind, least_scale)
        return Scaled(codes, scales, block, kind)

    def fill(band: slice) -> None:
        values = widened(x[band])
        rows, columns = values.shape
        if rows % height or columns % width:
            values = np.pad(values, ((0, -rows % height), (0, -columns % width)))
        blocks = values.reshape(-1, height, scales.shape[1], width)
        peaks = abs(blocks).max(axis=1).max(axis=2)
        found = np.maximum(peaks / np.float32(RANGES[kind].largest), np.float32(least_scale))
        scales[band.start // height :][: len(found)] = found
        codes[band] = _encode((blocks / found[:, None, :, None]).reshape(values.shape), kind)[:rows, :columns]

    for_each_band(x, fill, threads, height)
    return Scaled(codes, scales, block, kind)


def _encode(x: Array, kind: str) -> Array:
    largest = RANGES[kind].largest
    if kind == "int8":
        return np.rint(x.clip(-largest, largest)).astype(np.int8)
    size = np.minimum(abs(x), largest)
    if kind == "e4m3fnuz":  # whose exponents have a bias of one more
        size *= 2
    # Adding 2^20 times its power of two rounds a number, and leaves it in the lowest bits, in eighths.
    least_normal = (127 - 6) << 23
    power = np.maximum(size.view(np.uint32) & 0x7F800000, least_normal)
    eighths = (size + (power + (20 << 23)).view(np.float32)).view(np.uint32)
    codes = (eighths + ((power - least_normal) >> 20)).astype(np.uint8)
    negative = np.signbit(x) if kind == "e4m3" else (x < 0) & (codes > 0)
    return codes | negative.view(np.uint8) * 0x80
