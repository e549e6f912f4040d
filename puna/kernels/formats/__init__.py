"""The geometry of each weight format, and a tensor stored in one.

A quantized weight is `scale * (code - zero) - minimum`, where `group` neighbours in a row share the scale
and the minimum. Each backend has one short function a format that finds those three in a block.
"""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Format:
    name: str
    ggml_type: int
    block_weights: int
    block_bytes: int
    bits: int
    """Of one code, or of one float."""
    group: int = 0
    """Weights that share a scale; 0 for floats."""
    zero: int = 0
    """Subtracted from the code, read as unsigned."""
    has_minimum: bool = False

    @property
    def quantized(self) -> bool:
        return self.group > 0

    def byte_count(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


FORMATS = {
    format.name: format
    for format in (
        Format("F32", 0, 1, 4, bits=32),
        Format("F16", 1, 1, 2, bits=16),
        Format("BF16", 30, 1, 2, bits=16),
        Format("Q4_0", 2, 32, 18, bits=4, group=32, zero=8),
        Format("Q4_1", 3, 32, 20, bits=4, group=32, has_minimum=True),
        Format("Q5_0", 6, 32, 22, bits=5, group=32, zero=16),
        Format("Q5_1", 7, 32, 24, bits=5, group=32, has_minimum=True),
        Format("Q8_0", 8, 32, 34, bits=8, group=32, zero=128),
        Format("Q2_K", 10, 256, 84, bits=2, group=16, has_minimum=True),
        Format("Q3_K", 11, 256, 110, bits=3, group=16, zero=4),
        Format("Q4_K", 12, 256, 144, bits=4, group=32, has_minimum=True),
        Format("Q5_K", 13, 256, 176, bits=5, group=32, has_minimum=True),
        Format("Q6_K", 14, 256, 210, bits=6, group=16, zero=32),
    )
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """Weights as a file stores them: row after row of whole blocks."""

    format: Format
    shape: tuple[int, ...]
    """Outermost first, as in NumPy: a matrix is (rows, columns)."""
    data: NDArray[np.uint8]
    """Flat, and usually a read-only view of a memory-mapped file."""

    def __post_init__(self) -> None:
        assert self.shape[-1] % self.format.block_weights == 0
        assert self.data.shape == (self.format.byte_count(prod(self.shape)),)
