"""The description of a GPU, and the terms in which kernels are chosen for one."""

from dataclasses import dataclass
from typing import NamedTuple

KIB = 1024


@dataclass(frozen=True)
class Device:
    """A real card can run under the description of a lesser one, or with features turned off."""

    name: str
    arch: int
    """The compute capability whose instructions kernels may use, such as 89."""
    sm_count: int
    shared_bytes: int
    """Of one SM."""
    graphs: bool = True
    dependent_launch: bool = True
    stream_k: bool = True

    @property
    def has_wgmma(self) -> bool:
        return self.arch == 90

    @property
    def lockstep_blocks(self) -> int:
        """The least grid for kernels that overlap, two to an SM, even if some of its blocks have no work.

        A new block goes wherever there is room. Only while every kernel has one on every SM is that room
        never beside a block of its own kernel, where the pair would finish late and hold up all the rest.
        """
        return self.sm_count if self.arch >= 90 else 0

    def shared_budget(self, resident: int) -> int:
        """Dynamic shared memory for each of `resident` blocks on an SM.

        The driver keeps 1 KiB a block, and kernels declare up to 2 KiB of their own.
        """
        return self.shared_bytes // resident - 3 * KIB


KNOWN_DEVICES = {
    device.name: device
    for device in (
        Device("RTX 2060", 75, 30, 64 * KIB),
        Device("A100", 80, 108, 164 * KIB),
        Device("RTX 3090", 86, 82, 100 * KIB),
        Device("RTX 4090", 89, 128, 100 * KIB),
        Device("H100", 90, 132, 228 * KIB),
        Device("RTX 5090", 120, 170, 100 * KIB),
    )
}
"""For tests, which plan, compile and run as if on these."""


class Program(NamedTuple):
    """A source file, and the macros that specialize it."""

    source: str
    defines: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, source: str, device: Device, **defines: int | str) -> "Program":
        generation = max(first for first in (75, 80, 90) if first <= device.arch)
        return cls(source, (("ARCH", generation), *defines.items()))


class Kernel(NamedTuple):
    """An entry point of a program, and the shape of its launch."""

    program: Program
    name: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0


class Plan(NamedTuple):
    """The kernels of one operation, in order, and the scratch that they need."""

    kernels: tuple[Kernel, ...]
    parked_bytes: int
    """For partial results, until the last block to arrive adds them."""
    arrivals: int
    """Counters that tell which block is the last."""
