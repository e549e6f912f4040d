"""Tells models apart without reading all of their weights, wherever their files are."""

import hashlib

import numpy as np

from puna.models.checkpoints.safetensors_file import read_stored
from puna.models.source import ModelSource

_RUNS, _RUN_BYTES = 16, 512
"""A tensor's sample: so many runs, evenly spread from its first byte to its last."""


def fingerprint(source: ModelSource) -> str:
    """Of the metadata, and of each tensor's type, shape and a sample of its bytes. Adapters do not count."""
    digest = hashlib.sha256()
    for key in sorted(source.metadata.keys() - {"general.name"}):  # a checkpoint is named by its folder
        value = source.metadata[key]
        digest.update(ascii((key, value.tolist() if hasattr(value, "tolist") else value)).encode())
    # Reading one of a checkpoint's own `tensors` would convert all of it.
    tensors = read_stored(source.path) if source.path.is_dir() else source.tensors
    for name, tensor in sorted(tensors.items()):
        digest.update(ascii((name, tensor.format.name, tensor.shape)).encode())
        for start in np.linspace(0, max(0, tensor.nbytes - _RUN_BYTES), _RUNS, dtype=np.int64):
            digest.update(tensor.data[start : start + _RUN_BYTES].tobytes())
    return digest.hexdigest()
