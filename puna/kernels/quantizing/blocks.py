"""GGUF's block formats, to and from floats. CuPy arrays are computed on their GPU, NumPy's on the CPU."""

from math import isfinite

import numpy as np
from numpy.typing import DTypeLike

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Format
from puna.kernels.formats.schemes import SCHEMES
from puna.kernels.quantizing import recoding
from puna.kernels.quantizing.arrays import FLOAT_NAMES, Array, on_host


def quantize(
    values: Array, type_name: str, importance: Array | None = None, threads: int | None = None
) -> Array:
    """Bytes, with the last axis of `values` as whole blocks. `importance` has a number a column."""
    source, target = _float_format(values.dtype), _format(type_name, list(SCHEMES))
    *outer, columns = values.shape or (1,)
    if columns % target.block_weights or not values.size:
        raise PunaError(
            f"{target.name} needs rows of a multiple of {target.block_weights}, not {values.shape}"
        )
    if importance is not None:
        importance = np.asarray(on_host(importance))
        if importance.shape != (columns,) or not recoding.usable_importance(importance):
            raise PunaError(f"the importance should be {columns} finite numbers, none of them negative")
    data = values.ravel().view(np.uint8)
    if isinstance(data, np.ndarray):
        result = recoding.joined(recoding.pieces(data, columns, source, target, importance), threads)
    else:
        result = recoding.quantize_on_gpu(data, source, target, importance)
    if not isfinite(result.error):
        raise PunaError(f"a value is not finite, or is too large for {target.name}")
    return result.data.reshape(*outer, -1)


def dequantize(
    blocks: Array, type_name: str, dtype: DTypeLike = np.float32, threads: int | None = None
) -> Array:
    """The weights that rows of bytes stand for, as float32, float16 or ml_dtypes' bfloat16."""
    known = [name for name, format in FORMATS.items() if format.quantized and format.in_gguf]
    source, target = _format(type_name, known), _float_format(dtype)
    *outer, row_bytes = blocks.shape or (1,)
    if blocks.dtype != np.uint8 or row_bytes % source.block_bytes or not blocks.size:
        raise PunaError(
            f"{source.name} needs rows of a multiple of {source.block_bytes} uint8, "
            f"not {blocks.shape} {blocks.dtype}"
        )
    if isinstance(blocks, np.ndarray):
        jobs = recoding.pieces(blocks.ravel(), source.block_weights, source, target)
        data = recoding.joined(jobs, threads).data
    else:
        data = recoding.dequantize_on_gpu(blocks.ravel(), source, target)
    return data.view(dtype).reshape(*outer, -1)


def _format(name: str, known: list[str]) -> Format:
    if name.upper() not in known:
        raise PunaError(f"{name!r} is not one of {', '.join(known)}")
    return FORMATS[name.upper()]


def _float_format(dtype: DTypeLike) -> Format:
    if np.dtype(dtype).name not in FLOAT_NAMES or not np.dtype(dtype).isnative:
        raise PunaError(f"the floats should be {', '.join(FLOAT_NAMES)}, not {np.dtype(dtype)}")
    return FORMATS[FLOAT_NAMES[np.dtype(dtype).name]]
