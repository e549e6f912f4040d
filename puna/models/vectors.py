"""Weights as floats on the host: a model's small tensors, such as norms, and those being converted."""

from collections.abc import Iterator

import numpy as np

from puna.kernels.formats import Bytes, Format, Tensor, scaled
from puna.kernels.operands import Floats
from puna.kernels.quantizing.arrays import STORAGE, Array, row_bands


def floats(tensor: Tensor) -> Floats:
    return decode(tensor.format, tensor.data)


def float_bands(tensor: Tensor, weights: int, multiple: int = 1) -> Iterator[Array]:
    """Its `row_bands` of so many weights. Floats keep their type, with bf16 as its bits."""
    format, columns = tensor.format, tensor.shape[-1]
    rows = tensor.data.reshape(-1, format.byte_count(columns))
    for band in row_bands(len(rows), columns, weights, multiple):
        data = rows[band]
        values = data.view(STORAGE[format.name]) if format.name in STORAGE else decode(format, data)
        yield values.reshape(-1, columns)


def decode(format: Format, blocks: Bytes) -> Floats:
    """The weights of whole blocks, flat."""
    if format.name == "F32":  # nearly always, and gguf is slow to import
        return blocks.reshape(-1).view(np.float32)
    if not format.in_gguf:
        return scaled.decode(format, blocks)
    if format.name in ("Q1_0", "Q2_0"):  # which gguf lacks
        blocks = blocks.reshape(-1, format.block_bytes)
        shifts = np.arange(0, 8, format.bits, dtype=np.uint8)
        codes = (blocks[:, 2:, None] >> shifts) & (2**format.bits - 1)
        levels = codes.reshape(len(blocks), -1).astype(np.float32) * (2 if format.bits == 1 else 1) - 1
        weights: Floats = blocks[:, :2].view(np.float16) * levels
        return weights.reshape(-1)
    import gguf

    return gguf.dequantize(blocks.reshape(-1), gguf.GGMLQuantizationType(format.ggml_type))
