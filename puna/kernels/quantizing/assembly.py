"""From codes and scales that are kept apart, as NumPy arrays, to tensors that a backend can load.

Each tensor is made when it is read. Where fewer than 32 neighbours in a row share a scale, it is expanded to
F16. `label` names the tensor in errors.
"""

from collections.abc import Callable

import numpy as np

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Format, Tensor
from puna.kernels.formats.scaled import Bytes, fitted, pack
from puna.kernels.quantizing.arrays import Array, for_each_band, widened
from puna.kernels.quantizing.hqq import Hqq, dequantize_hqq, unpack
from puna.kernels.quantizing.scaling import Scaled, dequantize_scaled

KINDS = {"FP8": "e4m3", "INT8": "int8"}


def scaled_tensor(name: str, codes: Array, scales: Array, block: tuple[int, int], label: str) -> Tensor:
    """FP8 or INT8. A stack of matrices has a stack of scales."""
    *_, rows, columns = codes.shape
    stack, grids = codes.view(np.uint8).reshape(-1, rows, columns), scales.reshape(-1, *scales.shape[-2:])
    format = fitted(FORMATS[name], columns, min(block[1], columns))
    if format is None:
        matrices = [Scaled(*pair, block, KINDS[name]) for pair in zip(stack, grids, strict=True)]
        return _expanded(
            codes.shape, lambda: np.stack([dequantize_scaled(m, "F16") for m in matrices]), label
        )
    all_rows, grid_columns = (
        stack.reshape(-1, columns),
        np.arange(0, columns, format.block_weights) // block[1],
    )

    def fill(blocks: Bytes, band: slice) -> None:
        matrix, row = np.divmod(np.arange(band.start, band.stop), rows)
        own, factors = all_rows[band], widened(grids[matrix, row // block[0]]).take(grid_columns, axis=1)
        nan = name == "FP8" and (own.max() == 0xFF or own.view(np.int8).max() == 0x7F)
        if nan or not np.isfinite(factors).all():
            raise PunaError(f"{label} holds NaN or infinity")
        pack(format, blocks, own, factors)

    return _assembled(format, codes.shape, fill)


def hqq_tensor(matrix: Hqq, label: str) -> Tensor:
    columns = matrix.shape[1]
    format = fitted(FORMATS[f"HQQ{matrix.bits}"], columns, matrix.group if matrix.axis else 1)
    if format is None:
        return _expanded(matrix.shape, lambda: dequantize_hqq(matrix, "F16"), label)

    def fill(blocks: Bytes, band: slice) -> None:
        start, stop = band.start * columns, band.stop * columns
        groups = np.arange(start, stop, format.block_weights) // matrix.group
        scales, zeros = (
            _halves(part.reshape(-1).take(groups), label) for part in (matrix.scale, matrix.zero)
        )
        pack(format, blocks, unpack(matrix, start, stop), scales, zeros)

    return _assembled(format, matrix.shape, fill)


def _assembled(format: Format, shape: tuple[int, ...], fill: Callable[[Bytes, slice], None]) -> Tensor:
    def make() -> Bytes:
        rows = np.empty((*shape[:-1], format.byte_count(shape[-1])), np.uint8)
        rows = rows.reshape(-1, rows.shape[-1])
        for_each_band(rows, lambda band: fill(rows[band], band), light=True)
        return rows.reshape(-1)

    return Tensor(format, shape, make)


def _expanded(shape: tuple[int, ...], values: Callable[[], Array], label: str) -> Tensor:
    return Tensor(FORMATS["F16"], shape, lambda: _halves(values(), label).reshape(-1).view(np.uint8))


def _halves(x: Array, label: str) -> Array:
    halves = x if x.dtype == np.float16 else widened(x).astype(np.float16)
    if (halves.view(np.uint16) & 0x7FFF).max() >= 0x7C00:
        raise PunaError(f"{label} holds NaN, or a number too large for f16")
    return halves
