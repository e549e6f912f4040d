"""Tensors made from others on the host. Rows are whole blocks, so they move as bytes in any format.

Those that convert a checkpoint make their bytes only when these are read.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from numpy.typing import ArrayLike, NDArray

from puna.kernels.formats import FORMATS, Tensor
from puna.kernels.operands import Floats
from puna.models.vectors import floats

Order = slice | NDArray[np.intp]
"""Some rows. Those of a tensor with more than two dimensions are counted through all its matrices."""
ALL = slice(None)


def of_floats(values: ArrayLike, bits: int = 32) -> Tensor:
    array = np.ascontiguousarray(values, f"float{bits}")
    return Tensor(FORMATS[f"F{bits}"], array.shape, array.reshape(-1).view(np.uint8))


def rows_of(tensor: Tensor, order: Order = ALL) -> Tensor:
    """A matrix of these rows."""
    rows = tensor.data.reshape(-1, tensor.format.byte_count(tensor.shape[-1]))
    if isinstance(order, np.ndarray) and (np.diff(order) == 1).all():  # a run needs no copy
        order = slice(order[0], order[-1] + 1)
    rows = rows[order]
    return Tensor(tensor.format, (len(rows), tensor.shape[-1]), rows.reshape(-1))


def split_rows(tensor: Tensor, count: int) -> list[Tensor]:
    """So many matrices of equal height, from the top down."""
    whole = rows_of(tensor)
    height = whole.shape[0] // count
    return [rows_of(whole, slice(index * height, (index + 1) * height)) for index in range(count)]


def joined(matrices: Sequence[Tensor]) -> Tensor:
    """One below the other, as floats if their formats differ."""
    if len(matrices) == 1:
        return matrices[0]
    if len({matrix.format for matrix in matrices}) > 1:
        matrices = [of_floats(floats(matrix).reshape(matrix.shape)) for matrix in matrices]
    shape = (sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1])
    return Tensor(matrices[0].format, shape, np.concatenate([matrix.data for matrix in matrices]))


def paired(heads: int, size: int, rotated: int, stride: int = 0) -> NDArray[np.intp]:
    """The order that puts element i of each head next to element i + rotated / 2, with which it turns."""
    head = np.append(np.arange(rotated).reshape(2, -1).T, np.arange(rotated, size))
    return (np.arange(heads)[:, None] * (stride or size) + head).reshape(-1)


def computed(tensor: Tensor, change: Callable[[Floats], ArrayLike] = np.asarray) -> Tensor:
    """In F32, with the same shape."""
    return Tensor(
        FORMATS["F32"], tensor.shape, lambda: of_floats(change(floats(tensor).reshape(tensor.shape))).data
    )


def reordered(tensor: Tensor, order: NDArray[np.intp], columns: bool = False) -> Tensor:
    """With its first dimension in this order, or else its columns."""
    if not columns:
        return replace(tensor, data=lambda: tensor.data.reshape(len(order), -1)[order].reshape(-1))
    step = tensor.format.block_weights
    if len(order) % step or (order != np.repeat(order[::step], step) + np.arange(len(order)) % step).any():
        return computed(tensor, lambda values: values[:, order])  # blocks would be torn apart
    shape = (-1, len(order) // step, tensor.format.block_bytes)
    return replace(tensor, data=lambda: tensor.data.reshape(shape)[:, order[::step] // step].reshape(-1))


def transposed(tensor: Tensor) -> Tensor:
    """Each matrix of it."""
    plain = computed(tensor) if tensor.format.block_weights > 1 else tensor

    def data() -> NDArray[np.uint8]:
        values = plain.data.view(f"u{plain.format.block_bytes}").reshape(plain.shape)
        return np.ascontiguousarray(values.swapaxes(-1, -2)).reshape(-1).view(np.uint8)

    return Tensor(plain.format, plain.shape[:-2] + plain.shape[-2:][::-1], data)


def half_of(tensor: Tensor, half: int, axis: int, alternating: bool = False) -> Tensor:
    """The first half (0) or the second (1) along a negative axis, or else the even or the odd indices."""
    if len(tensor.shape) < -axis or tensor.shape[axis] % 2:
        return tensor  # to be refused for its shape
    shape = list(tensor.shape)
    shape[axis] //= 2
    run = tensor.format.byte_count(prod(shape[axis:]) // (shape[axis] if alternating else 1))
    return Tensor(tensor.format, tuple(shape), lambda: tensor.data.reshape(-1, 2, run)[:, half].flatten())


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Of one format and shape, along a new first dimension."""
    shape = (len(tensors), *tensors[0].shape)
    return Tensor(tensors[0].format, shape, lambda: np.concatenate([tensor.data for tensor in tensors]))
