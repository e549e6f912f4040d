"""Takes tensors from a model's files to a device: as matrices with their biases, as norms, or as rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from puna.kernels.backend import Backend
from puna.kernels.operands import PLAIN, Epilogue, Floats, Matrix, Norm, Rows
from puna.models.blocks import Linear
from puna.models.rearranging import ALL, Order, joined, rows_of
from puna.models.source import ModelSource
from puna.models.vectors import floats


class Piece(NamedTuple):
    """Some rows of a matrix."""

    name: str
    order: Order = ALL


@dataclass(frozen=True)
class Weights:
    source: ModelSource
    backend: Backend
    prefix: str
    """Stands before each name."""
    epsilon: float

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source.tensors

    def values(self, name: str) -> Floats:
        return floats(self.source.tensors[self.prefix + name])

    def rows(self, values: ArrayLike) -> Rows:
        array = np.atleast_2d(np.asarray(values, np.float32))
        rows = self.backend.rows(*array.shape)
        self.backend.write(rows, array)
        return rows

    def norm(self, name: str, order: Order = ALL, factor: float = 1) -> Norm:
        bias = self.rows(self.values(f"{name}.bias")) if self.has(f"{name}.bias") else None
        return replace(self.norm_of(self.values(f"{name}.weight")[order] * factor), bias=bias)

    def norm_of(self, weight: ArrayLike) -> Norm:
        return Norm(self.rows(weight), self.epsilon)

    def matrix(self, name: str) -> Matrix:
        return self.linear(None, name).matrix

    def linear(
        self, norm: Norm | None, *stack: Piece | str, epilogue: Epilogue = PLAIN, gated: bool = False
    ) -> Linear:
        pieces = [Piece(piece) if isinstance(piece, str) else piece for piece in stack]
        parts = [rows_of(self.source.tensors[f"{self.prefix}{name}.weight"], order) for name, order in pieces]
        counts = [part.shape[0] for part in parts]
        if any(self.has(f"{name}.bias") for name, _ in pieces):
            biases = [
                self.values(f"{name}.bias")[order] if self.has(f"{name}.bias") else np.zeros(count)
                for (name, order), count in zip(pieces, counts, strict=True)
            ]
            epilogue = replace(
                epilogue, bias=self.rows(np.stack(biases, 1).reshape(-1) if gated else np.hstack(biases))
            )
        if not gated:
            last = next(
                index for index, count in enumerate(counts) if count % 16 or index in (2, len(counts) - 1)
            )
            parts[last:] = [joined(parts[last:])]
        return Linear(norm, self.backend.load_matrix(parts, gated), sum(counts) // (1 + gated), epilogue)
