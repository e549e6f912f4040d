"""Takes tensors from a model's files to a device: as matrices with their biases, as norms, or as rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from puna.kernels.backend import Backend
from puna.kernels.formats import Tensor
from puna.kernels.operands import PLAIN, Epilogue, Floats, Matrix, Norm, Rows
from puna.models.blocks import Adapter, Linear
from puna.models.rearranging import ALL, Order, joined, of_floats, rows_of
from puna.models.source import LowRank, ModelSource
from puna.models.vectors import floats

RANK_STEP = 32
"""An adapter's rank is padded to a multiple of this."""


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
        return self.backend.load_matrix([self._weights(name)])

    def linear(
        self, norm: Norm | None, *stack: Piece | str, epilogue: Epilogue = PLAIN, gated: bool = False
    ) -> Linear:
        pieces = [Piece(piece) if isinstance(piece, str) else piece for piece in stack]
        # Each is read once, since reading may convert it.
        tensors = {name: self._weights(name) for name in {name for name, _ in pieces}}
        parts = [rows_of(tensors[name], order) for name, order in pieces]
        counts = [part.shape[0] for part in parts]
        if any(self.has(f"{name}.bias") for name, _ in pieces):
            biases = [
                self.values(f"{name}.bias")[order] if self.has(f"{name}.bias") else np.zeros(count)
                for (name, order), count in zip(pieces, counts, strict=True)
            ]
            bias = np.column_stack(biases).reshape(-1) if gated else np.hstack(biases)
            epilogue = replace(epilogue, bias=self.rows(bias))
        if not gated:  # a stack has up to three parts, and only the last may be ragged
            last = min(2, len(parts) - 1, *(index for index, count in enumerate(counts) if count % 16))
            parts[last:] = [joined(parts[last:])]
        matrix = self.backend.load_matrix(parts, gated)
        return Linear(norm, matrix, sum(counts) // (1 + gated), epilogue, self._stack_adapter(pieces, counts))

    def term(self, name: str) -> LowRank | None:
        return self.source.adapters.get(f"{self.prefix}{name}.weight")

    def table_adapter(self, name: str) -> Adapter | None:
        if not (term := self.term(name)):
            return None
        padding = ((0, 0), (0, -len(term.down) % RANK_STEP))
        return self._adapter(np.pad(term.up, padding), np.pad(term.down.T, padding))

    def _stack_adapter(self, pieces: list[Piece], counts: list[int]) -> Adapter | None:
        """The terms of all the pieces as one. Each has its own share of the rank, and zeros in the rest."""
        terms = {name: term for name, _ in pieces if (term := self.term(name))}
        if not terms:
            return None
        down = np.vstack([term.down for term in terms.values()])
        up = np.block(
            [
                [
                    term.up[order] if owner == name else np.zeros((count, len(term.down)), np.float16)
                    for owner, term in terms.items()
                ]
                for (name, order), count in zip(pieces, counts, strict=True)
            ]
        )
        padding = (0, -len(down) % RANK_STEP)
        return self._adapter(np.pad(down, (padding, (0, 0))), np.pad(up, ((0, 0), padding)))

    def _adapter(self, down: NDArray[np.float16], up: NDArray[np.float16]) -> Adapter:
        first, second = (self.backend.load_matrix([of_floats(half, bits=16)]) for half in (down, up))
        return Adapter(first, second, rank=up.shape[1])

    def _weights(self, name: str) -> Tensor:
        return rows_of(self.source.tensors[f"{self.prefix}{name}.weight"])
