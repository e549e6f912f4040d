"""scaled.cu and hqq.cu on a caller's CuPy arrays. Outputs are contiguous, and inputs may have any strides."""

from math import gcd

import cupy

from puna.kernels.cuda.gpu import Array, address
from puna.kernels.cuda.launching import launch
from puna.kernels.cuda.scaled_plan import LARGEST_BLOCK, Pair, plan_dequantize, plan_hqq, plan_quantize
from puna.kernels.rounding import ceil_div


def quantize(codes: Array, scales: Array, x: Array, name: str, block: Pair, kind: str, least: float) -> None:
    (x, stride), (rows, columns), (height, width) = _by_rows(x), x.shape, block

    def run(part: Pair, codes: Array | None, found: Array, given: Array | None) -> None:
        vector = _vector(8, [x], stride, columns, part[1])
        arguments = codes, found, given, x, rows, columns, stride
        launch(lambda device: plan_quantize(device, name, vector, found.size, part, kind, least), *arguments)

    if height * width <= LARGEST_BLOCK:
        run(block, codes, scales, None)
        return
    # A larger block is read twice, in runs that lie within one of its rows.
    length = (
        min(width, LARGEST_BLOCK) if width <= LARGEST_BLOCK or width == columns else gcd(width, LARGEST_BLOCK)
    )
    found, across = cupy.empty((rows, ceil_div(columns, length)), cupy.float32), ceil_div(width, length)
    run((1, length), None, found, None)
    padded = cupy.pad(found, ((0, -rows % height), (0, -found.shape[1] % across)))
    scales[:] = padded.reshape(len(scales), height, -1, across).max(axis=(1, 3))
    given = scales[cupy.arange(rows)[:, None] // height, cupy.arange(found.shape[1]) // across]
    run((1, length), codes, found, given)


def dequantize(out: Array, name: str, codes: Array, scales: Array, block: Pair, kind: str) -> None:
    (codes, stride), scales = _by_rows(codes), cupy.ascontiguousarray(scales)
    vector = _vector(16 // out.itemsize, [codes], stride, out.shape[1], block[1])
    arguments = out, codes, scales, *out.shape, stride
    launch(lambda device: plan_dequantize(device, name, vector, out.shape, block, kind), *arguments)


def dequantize_hqq(
    out: Array, parts: tuple[Array, ...], names: tuple[str, str], bits: int, slabs: int, axis: int
) -> None:
    """`parts` are the packed codes, the scales and the zeros."""
    inputs = [cupy.ascontiguousarray(part) for part in parts]
    vector = _vector(16 // out.itemsize, inputs[:1] if axis else inputs, out.shape[1])
    arguments = out, *inputs, len(out)
    launch(lambda device: plan_hqq(device, names, vector, inputs[0].shape, bits, slabs, axis), *arguments)


def _by_rows(x: Array) -> tuple[Array, int]:
    """With the elements of a row side by side, and its stride in elements."""
    if x.strides[1] == x.itemsize and 0 <= x.strides[0] < 2**31:
        return x, x.strides[0] // x.itemsize
    return cupy.ascontiguousarray(x), x.shape[1]


def _vector(most: int, arrays: list[Array], *lengths: int) -> int:
    return gcd(most, *lengths, *(address(array) // array.itemsize for array in arrays))
