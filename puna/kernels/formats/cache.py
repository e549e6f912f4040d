"""The types in which the cache can hold keys and values.

The scaled types cut a head into groups, each with an f16 scale: the element of largest magnitude over
`peak`. A code is the element over that rounded scale (0 if the scale is), to the nearest value of the type,
ties to even, saturating. NaN or infinity in a group makes its scale NaN or infinite.
"""

from typing import NamedTuple

from puna.errors import PunaError
from puna.kernels.formats.ranges import RANGES


class CacheType(NamedTuple):
    name: str
    bits: int
    peak: int = 0
    """0 for the types with no scale. A negative peak keeps the element's sign; others take its magnitude."""

    def head_bytes(self, head_size: int) -> int:
        return head_size * self.bits // 8 + (2 * head_size // scale_group(head_size) if self.peak else 0)


def scale_group(head_size: int) -> int:
    return 16 if head_size % 32 else 32


CACHE_TYPES = {
    kind.name: kind
    for kind in (
        CacheType("f16", 16),
        CacheType("bf16", 16),
        CacheType("q8_0", 8, peak=RANGES["int8"].largest),
        CacheType("q4_0", 4, peak=-8),  # from -8 to 7; of two opposite extremes, the positive one counts
        CacheType("e4m3", 8, peak=RANGES["e4m3"].largest),
        CacheType("e5m2", 8, peak=RANGES["e4m3"].largest),  # its own range would make the scale underflow
    )
}
PEAK_DEFINES = {f"PEAK_{kind.name.upper()}": kind.peak for kind in CACHE_TYPES.values() if kind.peak}
"""For cuda/cache_types.cuh."""


def cache_type(name: str) -> CacheType:
    if name.lower() not in CACHE_TYPES:
        raise PunaError(f"cache type {name!r} is not supported; choose from {', '.join(CACHE_TYPES)}")
    return CACHE_TYPES[name.lower()]
