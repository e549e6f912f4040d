"""The limits of each type of code that floats are scaled into. Every kernel takes them from here."""

from typing import NamedTuple


class Range(NamedTuple):
    largest: int
    """What the greatest magnitude is scaled to, and where codes saturate."""
    least_scale: float
    """Of dynamic scaling. It keeps a run of zeros from dividing by zero."""


RANGES = {
    "e4m3": Range(448, 1 / (448 * 512)),
    "e4m3fnuz": Range(224, 1 / (224 * 512)),  # half of E4M3's, though the type reaches 240
    "int8": Range(127, 2.0**-23),
}
