"""Weights on the device: uploading and repacking them into units (unit.cuh), and reading rows back."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from puna.kernels.cuda.device import Device, Kernel
from puna.kernels.cuda.gpu import Array, Launch
from puna.kernels.cuda.matmul_plan import Ending
from puna.kernels.cuda.units import unit_bytes, unit_columns, weights_program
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
    rows, columns = tensors[0].shape
    if gated:
        gate, up = tensors
        if gate.format == up.format:
            parts = [Part(gate.format, _repack(uploader, [(gate, up)]), 0, "GATE_PAIRS")]
        else:
            parts = [Part(gate.format, _repack(uploader, [(gate,)]), 0, "STORE")]
            parts.append(Part(up.format, _repack(uploader, [(up,)]), 0, "GATE_STORED"))
        return DeviceMatrix(tuple(parts), rows, columns)
    parts, rows = [], 0
    for format, group in groupby(tensors, lambda tensor: tensor.format):
        run = [(tensor,) for tensor in group]
        parts.append(Part(format, _repack(uploader, run), rows, "STORE"))
        rows += sum(tensor.shape[0] for (tensor,) in run)
    return DeviceMatrix(tuple(parts), rows, columns)


def dequantize(device: Device, out: Rows, matrix: DeviceMatrix, ids: Array | None) -> Launch:
    (part,) = matrix.parts
    grid = (out.count, ceil_div(matrix.columns, 4 * 128), 1)
    kernel = Kernel(weights_program(device, part.format), "dequantize", grid, 128)
    return Launch(kernel, (out.memory, out.stride, part.units, matrix.rows, matrix.columns, ids))


def _repack(uploader: Uploader, stack: Sequence[tuple[Tensor, ...]]) -> Array:
    """Stack matrices of one format. An entry of two tensors has their rows alternate."""
    gpu, format, columns = uploader.gpu, stack[0][0].format, stack[0][0].shape[1]
    row_bytes, row_units = format.byte_count(columns), ceil_div(columns, unit_columns(format))
    total = sum(tensor.shape[0] for entry in stack for tensor in entry)
    units = gpu.empty((ceil_div(total, 16), row_units * unit_bytes(format)))
    done = 0
    for entry in stack:
        step = min(PIECE_BYTES // row_bytes // 16 * 16, 1 << 18)
        sources = [tensor.data for tensor in entry]
        for first in range(0, entry[0].shape[0], step):
            pieces = [data[first * row_bytes : (first + step) * row_bytes] for data in sources]
            rows = sum(map(len, pieces)) // row_bytes
            even, odd, *_ = (*map(uploader.send, pieces), None)
            kernel = Kernel(
                weights_program(gpu.device, format), "repack", (row_units, ceil_div(rows, 16), 1), 32
            )
            gpu.run([Launch(kernel, (units[done // 16 :], even, odd, rows, columns))])
            done += rows
    return units
