"""Who holds which page, or slot, of one group of layers."""

from collections.abc import Iterable

from puna.kernels.rounding import ceil_div
from puna.kernels.step import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


class Pool:
    """Numbered units, each free or held by one or more sequences."""

    def __init__(self) -> None:
        self.free: list[int] = []
        self.holders: list[int] = []

    @property
    def size(self) -> int:
        return len(self.holders)

    def extend(self, size: int) -> None:
        self.free[:0] = reversed(range(self.size, size))
        self.holders += [0] * (size - self.size)

    def take(self, count: int) -> list[int]:
        units = [self.free.pop() for _ in range(count)]
        for unit in units:
            self.holders[unit] = 1
        return units

    def share(self, units: Iterable[int]) -> None:
        for unit in units:
            assert self.holders[unit]
            self.holders[unit] += 1

    def release(self, units: Iterable[int]) -> None:
        for unit in units:
            assert self.holders[unit]
            self.holders[unit] -= 1
            if not self.holders[unit]:
                self.free.append(unit)
