"""The geometry of each weight format, and a tensor stored in one.

A quantized weight is `scale * (code - zero) - minimum`, where `group` neighbours in a row share the scale
and the minimum. Each backend has one short function a format that finds those three in a block. Some formats
store indices into a table of signed values; their code is then the value plus `zero`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Format:
    name: str
    ggml_type: int
    """-1 if GGUF has none."""
    block_weights: int
    block_bytes: int
    bits: int
    """Of one code (after any table), or of one float."""
    group: int = 0
    """16 or 32 weights that share a scale; 0 for floats."""
    zero: int = 0
    """Subtracted from the code, read as unsigned."""
    has_minimum: bool = False
    table: str = ""
    """The name of its `lookup_table`, if it has one."""

    @property
    def quantized(self) -> bool:
        """Its codes are integers. FP8's are not: kernels multiply them as they do any other floats."""
        return self.group > 0

    @property
    def in_gguf(self) -> bool:
        return self.ggml_type >= 0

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
        Format("IQ4_NL", 20, 32, 18, bits=8, group=32, zero=128, table="IQ4_NL"),
        Format("IQ4_XS", 23, 256, 136, bits=8, group=32, zero=128, table="IQ4_NL"),
        Format("MXFP4", 39, 32, 17, bits=5, group=32, zero=16, table="MXFP4"),
        Format("NVFP4", 40, 64, 36, bits=5, group=16, zero=16, table="MXFP4"),
        Format("IQ3_S", 21, 256, 110, bits=5, group=32, zero=16, table="IQ3_S"),
        Format("IQ3_XXS", 18, 256, 98, bits=7, group=32, zero=64, table="IQ3_XXS"),
        Format("IQ2_S", 22, 256, 82, bits=7, group=16, zero=64, table="IQ2_S"),
        Format("IQ2_XS", 17, 256, 74, bits=7, group=16, zero=64, table="IQ2_XS"),
        Format("IQ2_XXS", 16, 256, 66, bits=7, group=32, zero=64, table="IQ2_XXS"),
        # In eighths: eight times the table's value, plus or minus one.
        Format("IQ1_S", 19, 256, 50, bits=5, group=32, zero=16, table="IQ1_S"),
        Format("IQ1_M", 29, 256, 56, bits=5, group=16, zero=16, table="IQ1_S"),
        Format("TQ2_0", 35, 256, 66, bits=2, group=32, zero=1),
        Format("TQ1_0", 34, 256, 54, bits=2, group=32, zero=1),
        Format("Q2_0", 42, 64, 18, bits=2, group=32, zero=1),
        # Plus or minus d, as 2d * code - d.
        Format("Q1_0", 41, 128, 18, bits=1, group=32, has_minimum=True),
        # In memory only: see scaled.py, which also narrows their blocks to fit a matrix.
        Format("FP8", -1, 128, 132, bits=8),
        Format("INT8", -1, 128, 132, bits=8, group=32, zero=128),
        *(
            Format(f"HQQ{bits}", -1, 64, 4 + 8 * bits, bits=bits, group=32, has_minimum=True)
            for bits in (8, 4, 3, 2, 1)
        ),
    )
}


@cache
def lookup_table(name: str) -> NDArray[np.int8]:
    """Sixteen levels, or a grid in which each row has the values of four or eight neighbours."""
    import gguf

    quant = getattr(gguf.quants, name)
    quant.init_grid()
    return np.array(quant.kvalues if quant.grid is None else quant.grid[0, 0], np.int8)


class _Contents:
    """A field that is given bytes, or a function that makes them."""

    def __set__(self, tensor: "Tensor", source: Bytes | Callable[[], Bytes]) -> None:
        assert callable(source) or source.shape == (tensor.nbytes,)
        vars(tensor)["data"] = source

    def __get__(self, tensor: "Tensor | None", owner: type) -> Bytes:
        if tensor is None:
            raise AttributeError  # which tells `dataclass` that the field has no default
        source: Bytes | Callable[[], Bytes] = vars(tensor)["data"]
        return source() if callable(source) else source


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """Weights as a file stores them: row after row of whole blocks."""

    format: Format
    shape: tuple[int, ...]
    """Outermost first, as in NumPy: a matrix is (rows, columns)."""
    data: _Contents = _Contents()
    """Flat, and usually a read-only view of a memory-mapped file.

    A function given in its place is called at every read, so that a model's copies never pile up in memory.
    """

    def __post_init__(self) -> None:
        assert prod(self.shape[-1:]) % self.format.block_weights == 0

    @property
    def nbytes(self) -> int:
        return self.format.byte_count(prod(self.shape))
