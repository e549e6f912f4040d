"""The launches of scaled.cu and hqq.cu. `vector` is how many neighbours can be read at once."""

from puna.kernels.cuda.device import Device, Kernel, Program
from puna.kernels.formats.ranges import RANGES
from puna.kernels.rounding import ceil_div, power_of_two

Pair = tuple[int, int]

LARGEST_BLOCK = 32768
"""Elements that a team of threads can keep in registers."""

_THREADS, _LARGEST_TEAM, _LOADS = 256, 512, 4


def plan_quantize(
    device: Device, name: str, vector: int, blocks: int, block: Pair, kind: str, least_scale: float
) -> Kernel:
    vectors = block[0] * block[1] // vector
    team = min(_LARGEST_TEAM, power_of_two(ceil_div(vectors, _LOADS if vectors > 32 else 2)))
    defines = {"TEAM": team, "LOADS": ceil_div(vectors, team), "VECTOR": vector}
    least = f"float({least_scale!r})"
    program = Program.of("scaled.cu", device, FLOAT=name, LEAST_SCALE=least, **defines, **_codes(kind, block))
    threads = max(team, _THREADS)
    return Kernel(program, "quantize", (ceil_div(blocks * team, threads), 1, 1), threads)


def plan_dequantize(device: Device, name: str, vector: int, shape: Pair, block: Pair, kind: str) -> Kernel:
    program = Program.of("scaled.cu", device, FLOAT=name, VECTOR=vector, LOADS=_LOADS, **_codes(kind, block))
    threads = ceil_div(shape[0], _LOADS) * shape[1] // vector
    return Kernel(program, "dequantize", (ceil_div(threads, _THREADS), 1, 1), _THREADS)


def plan_hqq(
    device: Device, names: tuple[str, str], vector: int, cells: Pair, bits: int, slabs: int, axis: int
) -> Kernel:
    """`names` are the types of the matrix, and of its scales and zeros."""
    loads, across = ceil_div(_LOADS if axis else 4 * _LOADS, slabs), cells[1] // vector
    threads = ceil_div(cells[0] * across, loads) if axis else ceil_div(cells[0], loads) * across
    types = {"FLOAT": names[0], "LINE": names[1], "CELL": "u32" if bits == 3 else "u8"}
    sizes = {"VECTOR": vector, "LOADS": loads, "CODE_BITS": bits, "SLABS": slabs, "COLUMNS": cells[1]}
    program = Program.of("hqq.cu", device, AXIS=axis, **types, **sizes)
    return Kernel(program, "dequantize", (ceil_div(threads, _THREADS), 1, 1), _THREADS)


def _codes(kind: str, block: Pair) -> dict[str, int | str]:
    return {"CODES": kind, "LARGEST": RANGES[kind].largest, "BLOCK_ROWS": block[0], "BLOCK_COLUMNS": block[1]}
