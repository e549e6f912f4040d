"""The safetensors weights of a Hugging Face folder."""

import json
import os
from collections.abc import Iterable, Mapping
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Format, Tensor
from puna.models.checkpoints.json_file import parse_object, read_json
from puna.models.gguf_file import MAX_HEADER_BYTES
from puna.models.mapped import incomplete, map_file

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

MAX_RANK = 8

_SIZES = {
    1: ("BOOL", "U8", "I8", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E8M0"),
    2: ("F16", "BF16", "U16", "I16"),
    4: ("F32", "U32", "I32"),
    8: ("F64", "U64", "I64"),
}
DTYPES = {
    name: FORMATS.get(name) or Format(name, -1, 1, size, bits=8 * size)
    for size, names in _SIZES.items()
    for name in names
}
"""Only the three that are weight formats can go to a backend."""


class Entry(NamedTuple):
    """A tensor in a header."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return DTYPES[self.dtype].byte_count(prod(self.shape))


def weight_names(folder: Path) -> list[str]:
    """The files that hold the folder's tensors."""
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    if not (folder / INDEX).exists():
        pickled = any(folder.glob("*.bin")) or any(folder.glob("*.pt*"))
        remedy = "; pickled PyTorch weights can run code, and are not read" if pickled else ""
        raise PunaError(f"{folder}: holds neither {WEIGHTS} nor {INDEX}{remedy}")
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(n, str) and n == Path(n).name for n in files.values()
    ):
        raise PunaError(f"{folder / INDEX}: weight_map should give each tensor a file in the same folder")
    return sorted(set(files.values()))


def read_stored(folder: Path) -> dict[str, Tensor]:
    """The tensors of all the folder's files."""
    stored: dict[str, Tensor] = {}
    for name in weight_names(folder):
        tensors = read_safetensors(folder / name)
        if repeated := stored.keys() & tensors:
            raise PunaError(f"{folder / name}: tensor {min(repeated)!r} is in another file too")
        stored |= tensors
    return stored


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The file is the length of a JSON header, the header, and then the tensors' bytes."""
    content = map_file(path)
    start = 8 + int.from_bytes(content[:8], "little")
    if start > MAX_HEADER_BYTES:
        raise PunaError(f"{path}: not a safetensors file")
    if start > len(content):
        raise incomplete(path, "the header")
    header = parse_object(path, content[8:start])
    header.pop("__metadata__", None)
    data = np.frombuffer(content, np.uint8)[start:]
    tensors = {}
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype)} if dtype not in DTYPES:
                raise PunaError(f"{path}: tensor {name!r} has type {dtype!r}, which is not supported")
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if (
                len(shape) <= MAX_RANK
                and all(type(number) is int and 0 <= number < 2**48 for number in (*shape, begin, end))
                and end - begin == DTYPES[dtype].byte_count(prod(shape))
            ):
                if end > len(data):
                    raise incomplete(path, f"tensor {name!r}")
                tensors[name] = Tensor(DTYPES[dtype], tuple(shape), data[begin:end])
            case _:
                raise PunaError(f"{path}: the header is damaged: tensor {name!r} has a bad shape or offsets")
    spans = sorted((*entry["data_offsets"], name) for name, entry in header.items())
    for (_, end, name), (begin, _, _) in pairwise(spans):
        if begin < end:
            raise PunaError(f"{path}: the header is damaged: tensor {name!r} overlaps another")
    return tensors


def write_safetensors(
    path: Path, entries: Mapping[str, Entry], pieces: Iterable[tuple[str, NDArray[Any]]]
) -> None:
    """`pieces` are the tensors' contents. Those of one tensor are in order, but tensors may take turns."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    places, end = {}, 0
    for name in sorted(entries, key=lambda name: -DTYPES[entries[name].dtype].bits):  # which aligns them all
        places[name], end = end, end + entries[name].nbytes
        header[name] = entries[name]._asdict() | {"data_offsets": [places[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for name, piece in pieces:
            file.seek(start + places[name])
            places[name] += file.write(np.ascontiguousarray(piece).data)
        assert all(place == header[name]["data_offsets"][1] for name, place in places.items())
        file.flush()
        os.fsync(file.fileno())
