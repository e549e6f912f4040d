"""Weights on the device: uploading and repacking them into units (unit.cuh), and reading rows back."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from puna.kernels.cuda.device import Device, Kernel
from puna.kernels.cuda.gpu import Array, Launch
from puna.kernels.cuda.product import Ending
from puna.kernels.cuda.units import unit_columns, units_shape, weights_program
from puna.kernels.cuda.uploader import PIECE_BYTES, Uploader
from puna.kernels.formats import Format, Tensor
from puna.kernels.operands import Rows
from puna.kernels.rounding import ceil_div


class Part(NamedTuple):
    """Rows of one format."""

    format: Format
    units: Array
    """Bytes, by strip of 16 rows."""
    first_row: int
    """In the product."""
    ending: Ending
    """When the product is not added to anything."""


class DeviceMatrix(NamedTuple):
    parts: tuple[Part, ...]
    rows: int
    columns: int


def load_matrix(uploader: Uploader, tensors: Sequence[Tensor], gated: bool) -> DeviceMatrix:
    return arrange(tensors, gated, partial(_repack, uploader))


def arrange(
    tensors: Sequence[Tensor], gated: bool, repack: Callable[[Sequence[tuple[Tensor, ...]]], Array]
) -> DeviceMatrix:
    """`repack` stacks matrices of one format. An entry of two tensors has their rows alternate."""
    rows, columns = tensors[0].shape
    if gated:
        gate, up = tensors
        if gate.format == up.format:
            parts = [Part(gate.format, repack([(gate, up)]), 0, "GATE_PAIRS")]
        else:
            parts = [Part(gate.format, repack([(gate,)]), 0, "STORE")]
            parts.append(Part(up.format, repack([(up,)]), 0, "GATE_STORED"))
        return DeviceMatrix(tuple(parts), rows, columns)
    parts, rows = [], 0
    for format, group in groupby(tensors, lambda tensor: tensor.format):
        run = [(tensor,) for tensor in group]
        parts.append(Part(format, repack(run), rows, "STORE"))
        rows += sum(tensor.shape[0] for (tensor,) in run)
    return DeviceMatrix(tuple(parts), rows, columns)


def dequantize(device: Device, out: Rows, matrix: DeviceMatrix, ids: Array | None) -> Launch:
    (part,) = matrix.parts
    grid = (out.count, ceil_div(matrix.columns, 4 * 128), 1)
    kernel = Kernel(weights_program(device, part.format), "dequantize", grid, 128)
    return Launch(kernel, (out.memory, out.stride, part.units, matrix.rows, matrix.columns, ids))


def piece_rows(format: Format, columns: int, byte_count: int) -> int:
    """Of a tensor, that are sent at once: whole strips, and at least one."""
    return 16 * min(max(1, byte_count // format.byte_count(16 * columns)), 1 << 14)


def repacking(
    device: Device, format: Format, units: Array, sources: Sequence[Array], rows: int, columns: int
) -> Launch:
    """The rows of two `sources` alternate."""
    grid = (ceil_div(columns, unit_columns(format)), ceil_div(rows, 16), 1)
    even, odd, *_ = (*sources, None)
    kernel = Kernel(weights_program(device, format), "repack", grid, 32)
    return Launch(kernel, (units, even, odd, rows, columns))


def _repack(uploader: Uploader, stack: Sequence[tuple[Tensor, ...]]) -> Array:
    gpu, format, columns = uploader.gpu, stack[0][0].format, stack[0][0].shape[1]
    row_bytes, step = format.byte_count(columns), piece_rows(format, columns, PIECE_BYTES // len(stack[0]))
    total = sum(tensor.shape[0] for entry in stack for tensor in entry)
    units, done = gpu.empty(units_shape(format, total, columns)), 0

    def launch(first_row: int, count: int, tensors: int, piece: Array) -> Launch:
        sources = [piece[index * count * row_bytes :] for index in range(tensors)]
        return repacking(gpu.device, format, units[first_row // 16 :], sources, tensors * count, columns)

    for entry in stack:
        for first in range(0, entry[0].shape[0], step):
            count = min(step, entry[0].shape[0] - first)
            parts = [tensor.data[first * row_bytes : (first + count) * row_bytes] for tensor in entry]
            uploader.send(parts, partial(launch, done, count, len(entry)))
            done += len(entry) * count
    return units
