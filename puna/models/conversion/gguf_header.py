"""Writes the header of a GGUF file. The gguf package takes longer over a vocabulary than quantizing does."""

import struct
from collections.abc import Mapping

import numpy as np

from puna.kernels.formats import Tensor
from puna.kernels.rounding import round_up
from puna.models.gguf_file import ARRAY, DEFAULT_ALIGNMENT, NUMBER_TYPES, STRING
from puna.models.source import Value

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
    content = text.encode("utf-8", "surrogateescape")
    return len(content).to_bytes(8, "little") + content


def _value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    numbers = np.asarray(value, {int: np.uint32, float: np.float32}.get(type(value)))
    code = _NUMBER_CODES[numbers.dtype]
    kind = struct.pack("<IIQ", ARRAY, code, numbers.size) if numbers.ndim else struct.pack("<I", code)
    return kind + numbers.tobytes()
