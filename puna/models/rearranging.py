"""Tensors made from others on the host. Rows are whole blocks, so they move as bytes in any format."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from puna.kernels.formats import FORMATS, Tensor
from puna.models.vectors import floats

Order = slice | NDArray[np.intp]
"""Some rows. Those of a tensor with more than two dimensions are counted through all its matrices."""
ALL = slice(None)


def of_floats(values: ArrayLike) -> Tensor:
    array = np.ascontiguousarray(values, np.float32)
    return Tensor(FORMATS["F32"], array.shape, array.reshape(-1).view(np.uint8))


def rows_of(tensor: Tensor, order: Order = ALL) -> Tensor:
    """A matrix of these rows."""
    rows = tensor.data.reshape(-1, tensor.format.byte_count(tensor.shape[-1]))
    if isinstance(order, np.ndarray) and (np.diff(order) == 1).all():  # a run needs no copy
        order = slice(order[0], order[-1] + 1)
    rows = rows[order]
    return Tensor(tensor.format, (len(rows), tensor.shape[-1]), rows.reshape(-1))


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
