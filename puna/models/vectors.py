"""Weights as f32 on the host: a model's small tensors, such as norms, and those being converted."""

import numpy as np
from numpy.typing import NDArray

from puna.kernels.formats import Format, Tensor, scaled
from puna.kernels.operands import Floats


def floats(tensor: Tensor) -> Floats:
    return decode(tensor.format, tensor.data)


def decode(format: Format, blocks: NDArray[np.uint8]) -> Floats:
    """The weights of whole blocks, flat."""
    if format.name == "F32":  # nearly always, and gguf is slow to import
        return blocks.reshape(-1).view(np.float32)
    if not format.in_gguf:
        return scaled.decode(format, blocks)
    if format.name in ("Q1_0", "Q2_0"):  # which gguf lacks
        blocks = blocks.reshape(-1, format.block_bytes)
        codes = blocks[:, 2:, None] >> np.arange(0, 8, format.bits, dtype=np.uint8) & 2**format.bits - 1
        levels = codes.reshape(len(blocks), -1).astype(np.float32) * (2 if format.bits == 1 else 1) - 1
        weights: Floats = blocks[:, :2].view(np.float16) * levels
        return weights.reshape(-1)
    import gguf

    return gguf.dequantize(blocks.reshape(-1), gguf.GGMLQuantizationType(format.ggml_type))
