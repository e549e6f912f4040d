"""From codes and scales that are kept apart, as NumPy arrays, to tensors that a backend can load.

Each tensor is made when it is read. Where fewer than 32 neighbours in a row share a scale, it is expanded to
F16. `label` names the tensor in errors.
"""

from collections.abc import Callable

import numpy as np

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Bytes, Format, Tensor
from puna.kernels.formats.scaled import fitted, pack
from puna.kernels.quantizing.arrays import Array, for_each_band, widened
from puna.kernels.quantizing.hqq import Hqq, dequantize_hqq, unpack
from puna.kernels.quantizing.scaling import Scaled, dequantize_scaled

KINDS = {"FP8": "e4m3", "INT8": "int8"}


def scaled_tensor(
    name: str, codes: Array, scales: Array, block: tuple[int, int], label: str, unsigned: bool = False
) -> Tensor:
    """FP8 or INT8, whose codes are 128 too large if `unsigned`. A stack of matrices has a stack of scales."""
    *_, rows, columns = codes.shape
    all_rows, grids = codes.view(np.uint8).reshape(-1, columns), scales.reshape(-1, *scales.shape[-2:])

    def signed(band: slice) -> Array:
        return all_rows[band] ^ 128 if unsigned else all_rows[band]

    def values() -> Array:
        pairs = zip(signed(slice(None)).reshape(-1, rows, columns), grids, strict=True)
        return np.stack([dequantize_scaled(Scaled(*pair, block, KINDS[name]), "F16") for pair in pairs])

    if (format := fitted(FORMATS[name], columns, min(block[1], columns))) is None:
        return _expanded(codes.shape, values, label)
    grid_columns = np.arange(0, columns, format.block_weights) // block[1]

    def fill(blocks: Bytes, band: slice) -> None:
        matrix, row = np.divmod(np.arange(band.start, band.stop), rows)
        own, factors = signed(band), widened(grids[matrix, row // block[0]]).take(grid_columns, axis=1)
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
        for_each_band(rows, lambda band: fill(rows[band], band))
        return rows.reshape(-1)

    return Tensor(format, shape, make)


def _expanded(shape: tuple[int, ...], values: Callable[[], Array], label: str) -> Tensor:
    return Tensor(FORMATS["F16"], shape, lambda: _halves(values(), label).reshape(-1).view(np.uint8))


def _halves(x: Array, label: str) -> Array:
    halves = x if x.dtype == np.float16 else widened(x).astype(np.float16)
    if (halves.view(np.uint16) & 0x7FFF).max() >= 0x7C00:
        raise PunaError(f"{label} holds NaN, or a number too large for f16")
    return halves
