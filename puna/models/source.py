"""A model's metadata and tensors under their GGUF names, whatever files they came from."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.kernels.formats import Tensor
from puna.models.strings import Strings

Value = bool | int | float | str | list[str] | Strings | np.generic | NDArray[Any]
"""Numbers read from a file are NumPy's, so that they can be written again with the same width."""

_F32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Fields:
    """A file's named values. Each getter checks its value; an absent one is an error if it has no default."""

    path: Path
    metadata: Mapping[str, Value] = field(repr=False)
    prefix: str = field(default="", kw_only=True)
    """Stands before each key that a getter is given."""

    def has(self, key: str) -> bool:
        return self.metadata.get(self.prefix + key) is not None

    def is_list(self, key: str) -> bool:
        return isinstance(self.metadata.get(self.prefix + key), np.ndarray)

    def error(self, problem: str) -> PunaError:
        return PunaError(f"{self.path}: {problem}")

    def integer(self, key: str, default: int | None = None, *, low: int = 0, high: int = 2**31 - 1) -> int:
        value = self._get(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self._misfit(key, f"a whole number from {low} to {high}", value)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_number(value):
            raise self._misfit(key, "a finite number that f32 can hold", value)
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if (value := self.number(key, default)) <= 0:
            raise self._misfit(key, "positive", value)
        return value

    def factor(self, key: str, default: float | None = None) -> float:
        """A scale or a cap, which kernels may multiply by others or invert. 0 says that there is none."""
        if (value := self.number(key, default)) and not 1e-9 <= value <= 1e9:
            raise self._misfit(key, "0, or from 1e-9 to 1e9", value)
        return value

    def section(self, key: str) -> "Fields":
        """A JSON object within this one, which is empty if it is absent."""
        value: object = self.metadata.get(key) or {}
        if not isinstance(value, dict):
            raise self._misfit(key, "a JSON object", value)
        return Fields(self.path, value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self._misfit(key, "true or false", value)
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self._misfit(key, "text", value)
        return value

    def texts(self, key: str) -> Sequence[str]:
        value = self._get(key, None)
        if not isinstance(value, list | Strings):
            raise self._misfit(key, "a list of strings", value)
        return value

    def numbers(self, key: str, count: int) -> NDArray[Any]:
        value = self._get(key, None)
        if isinstance(value, list) and all(map(_is_number, value)):  # from JSON
            value = np.array(value, np.float64)
        if not isinstance(value, np.ndarray) or value.shape != (count,):
            raise self.error(f"{self.prefix}{key} should be a list of {count} numbers")
        return value

    def integers(
        self, key: str, count: int, default: int | None = None, *, low: int = 0, high: int = 2**31 - 1
    ) -> list[int]:
        """From a list of `count` whole numbers or flags, or from one number that stands for all."""
        if not self.is_list(key):
            return [self.integer(key, default, low=low, high=high)] * count
        values = self.numbers(key, count)
        if values.dtype.kind not in "biu" or values.min() < low or values.max() > high:
            raise self._misfit(key, f"whole numbers from {low} to {high}", values)
        return [int(value) for value in values]

    def _get(self, key: str, default: Value | None) -> Any:
        if (value := self.metadata.get(self.prefix + key)) is None and (value := default) is None:
            raise self.error(f"{self.prefix}{key} is missing")
        return value.item() if isinstance(value, np.generic) else value

    def _misfit(self, key: str, expected: str, value: object) -> PunaError:
        shown = value.tolist() if isinstance(value, np.ndarray | Strings) else value
        return self.error(f"{self.prefix}{key} should be {expected}, not {reprlib.repr(shown)}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _F32_MAX


class LowRank(NamedTuple):
    """What LoRA adds to a matrix: up @ down."""

    down: NDArray[np.float16]
    up: NDArray[np.float16]


@dataclass(frozen=True, eq=False)
class ModelSource(Fields):
    tensors: Mapping[str, Tensor] = field(repr=False)
    adapters: Mapping[str, LowRank] = field(default_factory=dict, repr=False)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def tensor(self, name: str, *shape: int, known_as: str = "") -> Tensor:
        """The tensor of this name, which must have this shape."""
        if name not in self.tensors:
            raise self.error(f"tensor {known_as or name} is missing")
        if (tensor := self.tensors[name]).shape != shape:
            raise self.error(
                f"tensor {known_as or name} has shape {tensor.shape}, but the metadata calls for {shape}"
            )
        return tensor
