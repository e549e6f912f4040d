"""Tells models apart by their contents, wherever their files are. Adapters do not count."""

import hashlib
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from puna.kernels.formats import Tensor
from puna.models.checkpoints.safetensors_file import read_stored
from puna.models.source import ModelSource

_RUNS, _RUN_BYTES = 16, 512
"""A tensor's sample: so many runs, evenly spread from its first byte to its last."""


def fingerprint(source: ModelSource) -> str:
    """Of the metadata and every byte of the weights. A CRC reads them several times faster than a hash."""
    return _digest(source, lambda tensor: zlib.crc32(tensor.data.data).to_bytes(4))


def sampled_fingerprint(source: ModelSource) -> str:
    """The one in batch records of puna 0.2.0. It reads only a sample of each tensor."""

    def sample(tensor: Tensor) -> bytes:
        starts = np.linspace(0, max(0, tensor.nbytes - _RUN_BYTES), _RUNS, dtype=np.int64)
        return b"".join(tensor.data[start : start + _RUN_BYTES].tobytes() for start in starts)

    return _digest(source, sample)


def _digest(source: ModelSource, summarize: Callable[[Tensor], bytes]) -> str:
    digest = hashlib.sha256()
    for key in sorted(source.metadata.keys() - {"general.name"}):  # a checkpoint is named by its folder
        value = source.metadata[key]
        digest.update(ascii((key, value.tolist() if hasattr(value, "tolist") else value)).encode())
    # Reading one of a checkpoint's own `tensors` would convert all of it.
    stored = read_stored(source.path) if source.path.is_dir() else source.tensors
    tensors = dict(sorted(stored.items()))
    with ThreadPoolExecutor() as readers:
        summaries = readers.map(summarize, tensors.values())
        for (name, tensor), summary in zip(tensors.items(), summaries, strict=True):
            digest.update(ascii((name, tensor.format.name, tensor.shape)).encode() + summary)
    return digest.hexdigest()
