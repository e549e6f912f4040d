"""The kernels that turn floats into a file's blocks and back. Choosing them needs no GPU."""

from functools import cache

from puna.kernels.cuda.device import Device, Kernel, Program
from puna.kernels.cuda.units import table_defines, unit_type
from puna.kernels.formats import Format
from puna.kernels.formats.schemes import DAMPING, SCHEMES, Part, bias
from puna.kernels.rounding import ceil_div

QUANTIZE_THREADS = 128
_TILE_WEIGHTS, _DEQUANTIZE_THREADS = 16384, 256


def quantize_kernel(source: Format, target: Format, weighted: bool, weights: int, device: Device) -> Kernel:
    grid = (ceil_div(weights, QUANTIZE_THREADS * target.group), 1, 1)
    return Kernel(_quantize_program(source, target, weighted, device), "quantize", grid, QUANTIZE_THREADS)


def dequantize_kernel(source: Format, target: Format, weights: int, device: Device) -> Kernel:
    program = Program.of(
        "dequantize.cu",
        device,
        BLOCK=source.name,
        UNIT=unit_type(source),
        FILE_WEIGHTS=source.block_weights,
        FILE_BYTES=source.block_bytes,
        CODE_ZERO=source.zero,
        TARGET=target.name,
        TILE=_TILE_WEIGHTS,
        THREADS=_DEQUANTIZE_THREADS,
        **table_defines([source]),
    )
    return Kernel(program, "dequantize", (ceil_div(weights, _TILE_WEIGHTS), 1, 1), _DEQUANTIZE_THREADS)


@cache
def _quantize_program(source: Format, target: Format, weighted: bool, device: Device) -> Program:
    scheme = SCHEMES[target.name]
    starts, refits = scheme.effort(weighted)
    offsets = {part: target.block_weights + (part - 1) * scheme.groups for part in Part} | {Part.CODE: 0}
    return Program.of(
        "quantize.cu",
        device,
        SOURCE=source.name,
        SOURCE_BITS=source.bits,
        WEIGHTED=weighted,
        THREADS=QUANTIZE_THREADS,
        BLOCK_WEIGHTS=target.block_weights,
        BLOCK_BYTES=target.block_bytes,
        GROUP=target.group,
        HAS_MINIMUM=target.has_minimum,
        POWER_OF_TWO=scheme.power_of_two,
        LAYOUT=",".join(str(16 * (offsets[part] + index) + bit) for part, index, bit in scheme.layout),
        LEVEL_TABLE=",".join(f"{{{level},{code}}}" for level, code in scheme.table) or "{}",
        LOWEST_LEVEL=scheme.levels[0],
        HIGHEST_LEVEL=scheme.levels[1],
        LEVEL_BIAS=bias(scheme.levels),
        LOWEST_FACTOR=scheme.factors[0],
        HIGHEST_FACTOR=scheme.factors[1],
        FACTOR_BIAS=bias(scheme.factors),
        STARTS=",".join(f"{end:f}f" for start in starts for end in start),
        REFITS=refits,
        REACH=scheme.reach,
        ROUNDS=scheme.rounds,
        FLAT_EMPHASIS=str(scheme.flat_emphasis(weighted)),
        DAMPING=str(DAMPING),
    )
