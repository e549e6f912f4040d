"""What a split model needs of the way between its two devices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from puna.kernels.formats import Format
from puna.kernels.operands import Matrix, Rows

RING_BYTES = 160 << 20
"""Of the GPU's memory, for weights that are on their way."""


@dataclass(frozen=True, eq=False)
class Hosted:
    """A matrix that the host holds."""

    matrix: Matrix
    parts: tuple[tuple[Format, tuple[int, ...]], ...]
    """The format and shape of each, as in the file."""
    gated: bool


class Link(Protocol):
    def mirror(self, count: int, width: int) -> tuple[Rows, Rows]:
        """The same memory, as the main device sees it and as the host does."""

    def reserve(self, matrices: Sequence[Hosted]) -> bool:
        """Try to make room for streaming one of these that is gated, and one that is not, at a time."""

    def streamed(self, matrix: Hosted) -> Matrix | None:
        """Where `send` puts a matrix on the main device, if room has been reserved for it."""

    def send(self, groups: Sequence[Sequence[Hosted]]) -> Iterator[None]:
        """Yields once the first weights are on their way, and again once each group's arrival is queued."""

    def close(self) -> None: ...
