"""A weight format as unit.cuh knows it."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from puna.kernels.cuda.device import Device, Program
from puna.kernels.formats import FORMATS, Format, lookup_table
from puna.kernels.rounding import ceil_div


def unit_columns(format: Format) -> int:
    return 256 if format.quantized else min(128, 2048 // format.bits)


def unit_bytes(format: Format) -> int:
    return format.byte_count(16 * unit_columns(format))


def units_shape(format: Format, rows: int, columns: int) -> tuple[int, int]:
    """Of a matrix on the device: its strips, and the bytes of each."""
    return ceil_div(rows, 16), ceil_div(columns, unit_columns(format)) * unit_bytes(format)


def unit_type(format: Format) -> str:
    """Its name in unit.cuh."""
    if format.block_weights == 1:
        return f"FloatUnit<{format.name},{format.bits}>"
    block, width = format.name, format.block_weights
    if not format.in_gguf:
        block = f"HQQ<{format.bits},{width}>" if format.has_minimum else f"{block}<{width}>"
    sizes = (width, format.block_bytes, format.bits, format.group or 32, format.zero)
    return f"QuantizedUnit<{block},{','.join(map(str, sizes))},{int(format.has_minimum)}>"


@cache
def weights_program(device: Device, format: Format) -> Program:
    block = {"FILE_WEIGHTS": format.block_weights, "FILE_BYTES": format.block_bytes}
    return Program.of("weights.cu", device, UNIT=unit_type(format), **block, **table_defines([format]))


def table_defines(formats: Iterable[Format]) -> dict[str, str]:
    """The macros of codebooks.cuh. Tables that `formats` do not use are left empty."""
    used = {format.table for format in formats}
    names = sorted({format.table for format in FORMATS.values() if format.table})
    return {f"{name}_TABLE": _table_words(name) if name in used else "0" for name in names}


@cache
def _table_words(name: str) -> str:
    words = lookup_table(name).reshape(-1, 4) @ 256 ** np.arange(4, dtype=np.int64) % 2**32
    return ",".join(map(hex, words.tolist()))
