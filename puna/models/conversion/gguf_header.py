"""Writes the header of a GGUF file.

Over a vocabulary of 152,000 tokens and their merges, the gguf package's writer takes 0.35 s, which is as long
as two cores take to quantize 135M weights. This one takes under 0.1 s.
"""

import struct
from collections.abc import Mapping

import numpy as np

from puna.kernels.formats import Tensor
from puna.kernels.rounding import round_up
from puna.models.gguf_file import ARRAY, DEFAULT_ALIGNMENT, NUMBER_TYPES, STRING
from puna.models.source import Value
from puna.models.strings import Strings

_NUMBER_CODES = {dtype: code for code, dtype in NUMBER_TYPES.items()}


def header(metadata: Mapping[str, Value], tensors: Mapping[str, Tensor]) -> bytes:
    """The tensors' bytes are to follow in this order, each with its `padding`."""
    parts, offset = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata))], 0
    for key, value in metadata.items():
        parts += _string(key), _value(value)
    for name, tensor in tensors.items():
        rank, ggml_type = len(tensor.shape), tensor.format.ggml_type
        parts += _string(name), struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], ggml_type, offset)
        offset += round_up(tensor.nbytes, DEFAULT_ALIGNMENT)
    return b"".join(parts) + padding(sum(map(len, parts)))


def padding(byte_count: int) -> bytes:
    return bytes(-byte_count % DEFAULT_ALIGNMENT)


def _string(text: str) -> bytes:
    return Strings.of([text]).packed


def _value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list | Strings):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + Strings.of(value).packed
    numbers = np.asarray(value, {int: np.uint32, float: np.float32}.get(type(value)))
    code = _NUMBER_CODES[numbers.dtype]
    kind = struct.pack("<IIQ", ARRAY, code, numbers.size) if numbers.ndim else struct.pack("<I", code)
    return kind + numbers.tobytes()
