"""Reads GGUF files: a header of metadata and tensor descriptions, then the tensors' bytes."""

import re
import struct
from array import array
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Format, Tensor
from puna.models.mapped import incomplete, map_file
from puna.models.source import ModelSource, Value
from puna.models.strings import LENGTH, Strings, words

# These bound the time and memory that a damaged count can cost. Real headers have up to 16 MB,
# 800,000 strings and a few thousand tensors.
MAX_HEADER_BYTES = 64 << 20
MAX_STRINGS = 2_000_000
MAX_STRING_BYTES = 32 << 20
MAX_ENTRIES = 65_536
MAX_NAME = 1024

_SINGLY, _BULK_BYTES = 1024, 1 << 18
"""A list is walked by turns: so many strings one by one, then at most so many bytes in bulk."""

STRING, ARRAY = 8, 9
NUMBER_TYPES = {
    code: np.dtype(name)
    for code, name in zip(
        (0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12),
        ("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?", "<u8", "<i8", "<f8"),
        strict=True,
    )
}
DEFAULT_ALIGNMENT = 32

_FORMATS_BY_TYPE = {format.ggml_type: format for format in FORMATS.values() if format.in_gguf}
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def read_gguf(path: Path) -> ModelSource:
    """The model in this file or, if the file is any shard of a split model, in all of them."""
    source = _read_file(path)
    count = source.integer("split.count", 1)
    if count <= 1:
        return source
    names = shard_names(path.name)
    if len(names) != count:
        raise source.error(f"one of {count} shards, whose names must end like -00001-of-{count:05}.gguf")
    shards = []
    for index, name in enumerate(names):
        if not path.with_name(name).exists():
            raise source.error(f"shard {index + 1} of {count}, {name}, is missing from its folder")
        shards.append(source if name == path.name else _read_file(path.with_name(name)))
        shards[-1].integer("split.no", low=index, high=index)
    first = shards[0]
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    if (
        not len(tensors)
        == sum(len(shard.tensors) for shard in shards)
        == first.integer("split.tensors.count")
    ):
        raise first.error("the shards do not belong together: tensors are missing or repeated")
    metadata = {key: value for key, value in first.metadata.items() if not key.startswith("split.")}
    return ModelSource(first.path, metadata, tensors)


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that this one belongs to, in order."""
    if not (match := _SHARD_NAME.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{index + 1:05}-of-{count}{suffix}" for index in range(int(count))]


def _read_file(path: Path) -> ModelSource:
    header = _Header(path)
    header.check_signature()
    tensor_count, key_count = header.count("tensors"), header.count("metadata keys")
    metadata: dict[str, Value] = {}
    for _ in range(key_count):
        if (key := header.name()) in metadata:
            raise header.damaged(f"{key} appears twice")
        metadata[key] = header.value(key)
    entries = [header.entry() for _ in range(tensor_count)]

    tensors: dict[str, Tensor] = {}
    source = ModelSource(path, metadata, tensors)
    alignment = source.integer("general.alignment", DEFAULT_ALIGNMENT, low=1)
    data = np.frombuffer(header.content, np.uint8)[header.position + -header.position % alignment :]
    end = 0
    for name, format, shape, offset in sorted(entries, key=lambda entry: entry.offset):
        if name in tensors or offset < end or offset % alignment:
            raise header.damaged(f"tensor {name} is repeated, misaligned or overlaps another")
        end = offset + format.byte_count(prod(shape))
        if end > len(data):
            raise incomplete(path, f"tensor {name}")
        tensors[name] = Tensor(format, shape, data[offset:end])
    return source


class _Entry(NamedTuple):
    name: str
    format: Format
    shape: tuple[int, ...]
    offset: int


class _Header:
    """A cursor that never passes the end of the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.content = map_file(path)
        self.position = 0
        self._end = min(len(self.content), MAX_HEADER_BYTES)
        self._strings_left = MAX_STRINGS

    def check_signature(self) -> None:
        start = self.content[:16]
        if not b"GGUF".startswith(start[:4]):
            raise PunaError(f"{self.path}: not a GGUF file{_guess_kind(start)}")
        self._take(4)
        version = self._integer(4)
        if version in (2 << 24, 3 << 24):
            raise PunaError(f"{self.path}: a big-endian GGUF file; get the little-endian one")
        if version not in (2, 3):
            raise PunaError(f"{self.path}: GGUF version {version} is not supported, only 2 and 3")

    def count(self, what: str) -> int:
        if (count := self._integer(8)) > MAX_ENTRIES:
            raise self.damaged(f"it claims {count} {what}, and the limit is {MAX_ENTRIES}")
        return count

    def name(self) -> str:
        name = self._string()
        if not (0 < len(name) <= MAX_NAME and name.isprintable()):
            raise self.damaged(f"the name that ends at byte {self.position} is not text")
        return name

    def value(self, key: str) -> Value:
        code = self._integer(4)
        if code == ARRAY:
            code, count = self._integer(4), self._integer(8)
            return self._strings(count) if code == STRING else self._numbers(key, code, count)
        value: Value = self._string() if code == STRING else self._numbers(key, code, 1)[0]
        return value

    def entry(self) -> _Entry:
        name = self.name()
        if not 1 <= (rank := self._integer(4)) <= 4:
            raise self.damaged(f"tensor {name} has {rank} dimensions")
        *sizes, ggml_type, offset = struct.unpack(f"<{rank}QIQ", self._take(8 * rank + 12))
        shape = tuple(reversed(sizes))
        if not (format := _FORMATS_BY_TYPE.get(ggml_type)):
            raise PunaError(
                f"{self.path}: tensor {name} has type {_type_name(ggml_type)}, which is not supported; "
                f"the supported types are {', '.join(known.name for known in _FORMATS_BY_TYPE.values())}"
            )
        if 0 in shape or shape[-1] % format.block_weights:
            raise self.damaged(f"tensor {name} has shape {shape}, which {format.name} cannot hold")
        return _Entry(name, format, shape, offset)

    def damaged(self, problem: str) -> PunaError:
        return PunaError(f"{self.path}: the header is damaged: {problem}")

    def _overrun(self) -> PunaError:
        if self._end < len(self.content):
            return self.damaged(f"it runs past the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return incomplete(self.path, "the header")

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > self._end:
            raise self._overrun()
        return self.content[start : self.position]

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _numbers(self, key: str, code: int, count: int) -> NDArray[Any]:
        if code not in NUMBER_TYPES:
            raise self.damaged(f"{key} has the unknown value type {code}")
        return np.frombuffer(self._take(count * NUMBER_TYPES[code].itemsize), NUMBER_TYPES[code])

    def _string(self) -> str:
        if (size := self._integer(8)) > MAX_STRING_BYTES:
            raise self.damaged(f"it claims a string of {size} bytes, and the limit is {MAX_STRING_BYTES}")
        return self._take(size).decode("utf-8", "surrogateescape")

    def _strings(self, count: int) -> Strings:
        self._strings_left -= count
        if self._strings_left < 0:
            raise self.damaged(f"it claims more than the limit of {MAX_STRINGS} strings")
        start, bounds, reach = self.position, array("q", [self.position]), 0
        while len(bounds) <= count:
            bounds.fromlist(self._skip_singly(min(count + 1 - len(bounds), _SINGLY)))
            if left := count + 1 - len(bounds):
                # The reach grows only with success, which bounds the work that is in vain.
                before = self.position
                bounds.frombytes(self._skip_in_bulk(left, min(4096 + 4 * reach, _BULK_BYTES)).tobytes())
                reach = self.position - before
        return Strings(self.content[start : self.position], np.subtract(bounds, start))

    def _skip_singly(self, count: int) -> list[int]:
        """Where each of the next strings ends."""
        content, position, length_at = self.content, self.position, LENGTH.unpack_from
        try:
            ends = [position := position + 8 + length_at(content, position)[0] for _ in range(count)]
            if position <= min(self._end, self.position + MAX_STRING_BYTES):
                self.position = position
                return ends
        except (struct.error, OverflowError):
            pass
        ends = []
        for _ in range(count):  # again, with the checks that name a fault
            self._string()
            ends.append(self.position)
        return ends

    def _skip_in_bulk(self, most: int, reach: int) -> NDArray[np.int64]:
        """The same, for as long as strings have 1 to 255 bytes and no zero, as nearly all tokens do.

        Then a length starts wherever a zero follows another byte.
        """
        window = self.content[self.position : min(self.position + reach, self._end)]
        zeros = np.frombuffer(window, np.uint8)[:-6] == 0
        starts = np.flatnonzero(zeros[1:] > zeros[:-1])[: most + 1]
        if not (len(starts) and starts[0] == 0):
            return starts[:0]
        chained = words(window)[starts[:-1]].view("<i8") + LENGTH.size == np.diff(starts)
        starts = self.position + starts[: 1 + np.append(chained, False).argmin()]
        self.position = int(starts[-1])
        return starts[1:]


def _type_name(ggml_type: int) -> str:
    from gguf import GGMLQuantizationType

    names = {known.value: known.name for known in GGMLQuantizationType}
    return names.get(ggml_type, f"number {ggml_type}")


def _guess_kind(start: bytes) -> str:
    if start[4:9] == b"\0\0\0\0{":
        return ", but safetensors: give the folder that holds it and its config.json"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return ", but the GGML format that came before: download a GGUF of the model"
    if start.lstrip()[:1] == b"<":
        return ", but a web page: download the model itself"
    return ""
