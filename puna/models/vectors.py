"""A model's small tensors, such as norm weights, as f32 on the host."""

import numpy as np

from puna.kernels.backend import Floats
from puna.kernels.formats import Tensor


def floats(tensor: Tensor) -> Floats:
    if tensor.format.name == "F32":  # nearly always, and gguf is slow to import
        return tensor.data.view(np.float32)
    import gguf

    return gguf.dequantize(tensor.data, gguf.GGMLQuantizationType(tensor.format.ggml_type))
