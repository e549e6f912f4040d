"""Long lists of strings, left as a GGUF file packs them.

Making and hashing an object for each of a vocabulary's tokens and merges would be a fifth of the start-up,
and a prompt needs a few hundred of them.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

LENGTH = struct.Struct("<Q")
"""Stands before each string's bytes."""

_BUCKETS = 65_521  # a prime, and NumPy sorts 16 bits in linear time


def words(content: bytes | bytearray) -> NDArray[np.uint64]:
    """The 64-bit number that starts at each byte."""
    return np.ndarray(max(0, len(content) - 7), "<u8", content, strides=(1,))


class Strings(Sequence[str]):
    def __init__(self, packed: bytes, bounds: NDArray[np.int64]) -> None:
        """`bounds` says where each string's length starts in `packed`, and where the last string ends."""
        self.packed, self.bounds = packed, bounds

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Strings":
        if isinstance(strings, Strings):
            return strings
        entries = [LENGTH.pack(len(data)) + data for data in map(_encoded, strings)]
        return cls(b"".join(entries), np.cumsum([0, *map(len, entries)]))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return self.tolist()[index]
        # Counted from the end, a string's start is one place further back, since there is a bound more.
        start, end = self.bounds.item(index - (index < 0)), self.bounds.item(index + (index >= 0))
        return self.packed[start + LENGTH.size : end].decode("utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return iter(self.tolist())

    def __eq__(self, other: object) -> bool:
        return self.tolist() == other

    def tolist(self) -> list[str]:
        parted = bytearray(self.packed)
        words(parted)[self.bounds[:-1]] = 0
        if np.count_nonzero(parted) < len(parted) - LENGTH.size * len(self):  # a string holds a zero too
            return [self[index] for index in range(len(self))]
        return parted.decode("utf-8", "surrogateescape").split("\0" * LENGTH.size)[1:]


class Places:
    """Where a string stands in a list. Searches need almost no setting up; many of them earn a dictionary."""

    def __init__(self, strings: Strings, *, first: bool = False) -> None:
        """A string that is listed twice has its last place, or else its `first`."""
        self._table: dict[str, int] | None = None
        self._strings, self._direction = strings, 1 if first else -1
        self._patience = len(strings) // 16
        # A string's bucket follows from its last 8 bytes. Before a short one stand the zeros of its length.
        buckets = (words(strings.packed)[strings.bounds[1:] - 8] % _BUCKETS).astype(np.uint16)
        self._order = np.argsort(buckets, kind="stable")
        self._starts = np.append(0, np.bincount(buckets, minlength=_BUCKETS).cumsum())

    def find(self, string: str) -> int | None:
        if self._table is not None:
            return self._table.get(string)
        bucket = int.from_bytes(_encoded(string)[-8:].rjust(8, b"\0"), "little") % _BUCKETS
        start, end = self._starts.item(bucket), self._starts.item(bucket + 1)
        places: list[int] = self._order[start:end].tolist()[:: self._direction]
        self._patience -= 1 + len(places)
        if self._patience >= 0:
            return next((place for place in places if self._strings[place] == string), None)
        strings, step = self._strings.tolist(), -self._direction
        self._table = dict(zip(strings[::step], range(len(strings))[::step], strict=True))
        return self._table.get(string)


def _encoded(string: str) -> bytes:
    return string.encode("utf-8", "surrogateescape")
