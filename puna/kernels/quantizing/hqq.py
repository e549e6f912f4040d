"""Half-quadratic quantization (HQQ), with codes packed as the hqq package packs them.

A matrix is reshaped to (count, group) for axis 1, or to (group, count) for axis 0. Each group has a scale and
a zero, and weight = (code - zero) * scale. The reshaped codes are cut into slabs of whole rows, and a packed
cell holds one code of each slab, the first slab's in its highest bits.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from puna.errors import PunaError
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

SLABS = {8: 1, 4: 2, 3: 10, 2: 4, 1: 8}
"""By the bits of a code."""

# The optimizer lowers the error's _NORM-norm, by turns of shrinking the error and refitting the zero.
_NORM, _FIRST_BETA, _BETA_GROWTH, _ROUNDS = 0.7, 10.0, 1.01, 20
_KNEES = [(_FIRST_BETA * _BETA_GROWTH**turn) ** (1 / (_NORM - 2)) for turn in range(_ROUNDS)]
"""For each round. Shrinking leaves nothing of an error below it, as most are. What it leaves is set aside."""
_SETTLED = 1e-4
"""A zero that moves by less, in steps of a code, has found its place."""
_LEAST_SCALE, _LARGEST_ZERO = 5e-5, 32768
"""So that both fit an f16."""


class Hqq(NamedTuple):
    packed: Array
    scale: Array
    zero: Array
    shape: tuple[int, int]
    bits: int
    group: int
    axis: int


class Layout(NamedTuple):
    """The shapes of a matrix's parts."""

    codes: tuple[int, int]
    packed: tuple[int, int]
    scale: tuple[int, int]
    cell: type


def layout(shape: tuple[int, ...], bits: int, group: int, axis: int) -> Layout:
    if bits not in SLABS or axis not in (0, 1):
        raise PunaError(f"HQQ has 8, 4, 3, 2 or 1 bits and axis 0 or 1, not {bits} bits and axis {axis}")
    if group < 1 or prod(shape) % group:
        raise PunaError(f"groups of {group} do not divide a matrix of shape {shape}")
    count = prod(shape) // group
    rows, columns = (count, group) if axis else (group, count)
    scale = (count, 1) if axis else (1, count)
    cell = np.int32 if bits == 3 else np.uint8
    return Layout((rows, columns), (ceil_div(rows, SLABS[bits]), columns), scale, cell)


def quantize_hqq(
    x: Array,
    bits: int = 4,
    group: int = 64,
    axis: int = 1,
    dtype: object = "f16",
    optimize: bool = True,
    threads: int | None = None,
) -> Hqq:
    """The scales and zeros have `dtype`. The codes are chosen after those have been rounded to it."""
    check_matrix(x)
    xp, name, shapes = module_of(x), float_type(dtype), layout(x.shape, bits, group, axis)
    values = x.view(STORAGE[float_type(x.dtype)]).reshape(shapes.codes)
    slabs = xp.zeros((SLABS[bits], *shapes.packed), np.uint8)
    codes = slabs.reshape(-1, shapes.codes[1])[: len(values)]
    groups, group_codes = (values, codes) if axis else (values.T, codes.T)
    scale, zero = xp.empty((2, len(groups)), STORAGE[name])

    def fill(band: slice) -> None:
        columns = widened(xp.ascontiguousarray(groups[band].T))  # NumPy is slow to reduce short rows
        chosen, scale[band], zero[band] = _fit(columns, 2**bits - 1, name, optimize)
        group_codes[band] = chosen.T

    for_each_band(groups, fill, threads)
    packed = xp.zeros(shapes.packed, shapes.cell)
    for slab in slabs:
        packed *= 2**bits % 256  # a shift, which NumPy is slow to do on bytes
        packed |= slab
    return Hqq(packed, scale.reshape(shapes.scale), zero.reshape(shapes.scale), x.shape, bits, group, axis)


def dequantize_hqq(matrix: Hqq, dtype: object = "f32") -> Array:
    """Worked out in f32, and then rounded to `dtype`."""
    xp, name, shapes = module_of(matrix.packed), float_type(dtype), checked_layout(matrix)
    out = xp.empty(shapes.codes, STORAGE[name])
    if xp is not np:
        from puna.kernels.cuda import scaled as gpu

        parts = map(xp.asarray, matrix[:3])
        types = name, float_type(matrix.scale.dtype)
        gpu.dequantize_hqq(out, tuple(parts), types, matrix.bits, SLABS[matrix.bits], matrix.axis)
        return as_asked(out.reshape(matrix.shape), dtype)
    scale, zero = (np.broadcast_to(widened(part), out.shape) for part in (matrix.scale, matrix.zero))

    def fill(band: slice) -> None:
        codes = unpack(matrix, band.start * out.shape[1], band.stop * out.shape[1])
        out[band] = narrowed((codes.reshape(-1, out.shape[1]) - zero[band]) * scale[band], name)

    for_each_band(out, fill)
    return as_asked(out.reshape(matrix.shape), dtype)


def checked_layout(matrix: Hqq) -> Layout:
    shapes = layout(matrix.shape, matrix.bits, matrix.group, matrix.axis)
    packed, scale, zero = matrix[:3]
    if (packed.shape, packed.dtype) != (shapes.packed, shapes.cell):
        raise PunaError(f"the packed codes should be {shapes.cell.__name__} of shape {shapes.packed}")
    if (scale.shape, zero.shape, scale.dtype) != (shapes.scale, shapes.scale, zero.dtype):
        raise PunaError(f"the scale and the zero should have one type, and shape {shapes.scale}")
    return shapes


def unpack(matrix: Hqq, start: int, stop: int) -> Array:
    """A byte for each of these weights, which are counted row after row."""
    cells, bits = matrix.packed.reshape(-1), matrix.bits
    codes = module_of(cells).empty(stop - start, np.uint8)
    for slab in range(start // len(cells), ceil_div(stop, len(cells))):
        first = slab * len(cells)
        piece = cells[max(0, start - first) : stop - first]
        at = max(0, first - start)
        codes[at : at + len(piece)] = piece >> (bits * (SLABS[bits] - 1 - slab))
    codes &= 2**bits - 1
    return codes


def _fit(x: Array, top: int, name: str, optimize: bool) -> tuple[Array, Array, Array]:
    """Codes up to `top`, a scale and a zero for each column."""
    xp, low = module_of(x), x.min(axis=0)
    least = xp.maximum(abs(low) / _LARGEST_ZERO, _LEAST_SCALE)
    stored_scale = narrowed(xp.maximum((x.max(axis=0) - low) / top, least), name)
    scale = widened(stored_scale)
    steps, zero = x / scale, -low / scale
    stored_zero = narrowed(_best_zero(steps, scale, zero, top) if optimize else zero, name)
    return _nearest_codes(steps + widened(stored_zero), top), stored_scale, stored_zero


def _best_zero(steps: Array, scale: Array, zero: Array, top: int) -> Array:
    """Of any round, for each column. A column drops out once its zero has settled, as most soon do."""
    xp = module_of(steps)
    best, least_error, columns = zero.copy(), xp.full_like(zero, np.inf), xp.arange(len(zero))
    for knee in _KNEES:
        errors = steps + zero
        errors -= _nearest_codes(errors, top)
        sizes = abs(errors)
        error = sizes.sum(axis=0)
        best[columns] = xp.where(error < least_error, zero, best[columns])
        least_error = xp.minimum(error, least_error)
        # A column that will ever be shrunk does not settle, since the knee keeps moving.
        shrinks = sizes.max(axis=0) > _KNEES[-1] / scale
        if len(wide := xp.flatnonzero(shrinks)):
            kept = xp.maximum(sizes.take(wide, axis=1) / (knee / scale[wide]), 1) ** np.float32(_NORM - 2)
            errors[:, wide] = errors.take(wide, axis=1) * kept
        shift = errors.sum(axis=0) / len(steps)
        if not len(moving := xp.flatnonzero(shrinks | (abs(shift) > _SETTLED))):
            break
        steps, zero = steps.take(moving, axis=1), (zero - shift)[moving]
        scale, least_error, columns = scale[moving], least_error[moving], columns[moving]
    return best


def _nearest_codes(steps: Array, top: int) -> Array:
    codes = module_of(steps).rint(steps)
    return codes.clip(0, top, out=codes)
