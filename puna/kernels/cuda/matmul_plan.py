"""Choosing a matmul's kernel and tiles, and sharing its work among blocks."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from puna.kernels.cuda.device import KIB, Device, Kernel, Plan, Program, ceil_div, round_up
from puna.kernels.cuda.units import table_defines, unit_bytes, unit_columns, unit_type
from puna.kernels.formats import Format

Ending = Literal["STORE", "ADD", "GATE_PAIRS", "GATE_STORED"]
"""What happens to the product; matmul.cuh has the meanings."""

FEW_TOKENS = 8
MMA = 16, 1


class Product(NamedTuple):
    """One launch: parts that are all quantized or all float, times the same activations."""

    parts: tuple[tuple[Format, int], ...]
    """The format of each, and its tiles of 16 rows."""
    columns: int
    tokens: int
    normalize: bool
    ending: Ending

    @property
    def quantized(self) -> bool:
        return self.parts[0][0].quantized

    @property
    def unit_bytes(self) -> int:
        return max(unit_bytes(format) for format, _ in self.parts)

    @property
    def stage_blocks(self) -> int:
        """That share a token in slices.cuh. A norm needs the whole row in one."""
        return 1 if self.normalize else ceil_div(self.columns, 4096)

    def program(self, source: str, device: Device, tile_tokens: int, **defines: int) -> Program:
        return Program.of(
            source,
            ARCH=device.arch,
            UNITS=",".join(unit_type(format) for format, _ in self.parts),
            QUANTIZED_WEIGHTS=self.quantized,
            K=self.columns,
            NORMALIZE=self.normalize,
            ENDING=self.ending,
            TOKENS=tile_tokens,
            **table_defines(format for format, _ in self.parts),
            **defines,
        )

    def slices_bytes(self, tokens: int, columns: int) -> int:
        """Of activations staged as in slices.cuh."""
        return tokens * round_up(columns, 256) // 32 * (48 if self.quantized else 80)


class Share(NamedTuple):
    """The blocks of one part; stream_k.cuh explains the split."""

    blocks: int
    split_tiles: int = 0
    split_blocks: int = 0


class MatmulPlan(NamedTuple):
    plan: Plan
    shares: tuple[Share, ...]
    staged_bytes: int


def token_tile(device: Device, tokens: int) -> int:
    """The tile that wastes least on `tokens`, counting a tile's fixed cost as 32 tokens more."""
    if tokens <= FEW_TOKENS:
        return 1 << (tokens - 1).bit_length()
    tiles = (128, 96, 64, 32, 16) if device.has_wgmma else (64, 32, 16)
    return min(tiles, key=lambda tile: ceil_div(tokens, tile) * (tile + 32))


def padded_tokens(device: Device, tokens: int) -> int:
    return round_up(tokens, token_tile(device, tokens)) if tokens else 0


@lru_cache(maxsize=1024)
def plan_matmul(device: Device, product: Product) -> MatmulPlan:
    assert product.tokens == padded_tokens(device, product.tokens)
    if product.tokens <= FEW_TOKENS:
        return _plan_few_tokens(device, product)
    return _plan_wgmma(device, product) if device.has_wgmma else _plan_mma(device, product)


def apportion(blocks: int, costs: Sequence[int], limits: Sequence[int]) -> list[int]:
    """Blocks for each part, at least one and at most its limit, so that the busiest has least to do."""
    shares = [1] * len(costs)
    for _ in range(min(blocks, sum(limits)) - len(costs)):
        open_parts = (i for i, share in enumerate(shares) if share < limits[i])
        shares[max(open_parts, key=lambda i: costs[i] / shares[i])] += 1
    return shares


def split_stream(tiles: int, turns: int, blocks: int, transfer_cost: float) -> Share:
    """Whole rounds of tiles, and the fastest way to share those left over.

    `transfer_cost` is the time to park or to fetch one partial tile, in turns.
    """
    left = tiles % blocks
    if not left:
        return Share(blocks)

    def time(split_blocks: int) -> float:
        ragged = split_blocks % left > 0  # then runs cross from one tile into the next
        transfers = 0 if split_blocks == left else 1 + ceil_div(split_blocks, left) + 2 * ragged
        return ceil_div(left * turns, split_blocks) + transfers * transfer_cost

    best = min(range(left, min(blocks, left * turns) + 1), key=time)
    return Share(blocks if tiles > blocks else best, left, best)


def _plan_few_tokens(device: Device, product: Product) -> MatmulPlan:
    grids = any(format.table and format.byte_count(256) < 128 for format, _ in product.parts)
    tokens, warps = product.tokens, 16 if grids and product.tokens <= 2 else 8  # more hide the look-ups' latency
    budget = device.shared_budget(2)  # with bulk copies, the other half of an SM is the next kernel's
    bulk_copies = device.arch >= 90 and budget >= 64 * KIB
    tiles = [count for _, count in product.parts]
    costs = [count * format.byte_count(16 * 256) for format, count in product.parts]
    shares = apportion(device.sm_count * (1 if bulk_copies else 2), costs, tiles)
    shares[-1] += max(0, device.lockstep_blocks - sum(shares))

    tile_bytes = tokens * 16 * 4
    most_tiles = budget // 6 // tile_bytes - warps  # so that the sums leave room for the rest
    shares = [max(share, ceil_div(count, most_tiles)) for share, count in zip(shares, tiles, strict=True)]
    shared = (max(map(ceil_div, tiles, shares)) + warps) * tile_bytes

    # Every block staging the activations for itself saves a launch, until that crowds out the weights.
    staged_bytes = product.slices_bytes(tokens, product.columns)
    self_staged = staged_bytes <= budget * (0.8 if not bulk_copies else 0.4 if tokens <= 4 else 0.25)
    shared += staged_bytes * self_staged
    ring_bytes = (budget - shared) // warps // 128 * 128 * bulk_copies
    shared += warps * ring_bytes
    stagers = max(tokens * product.stage_blocks, device.lockstep_blocks)  # and as large as the matmul's blocks

    defines = {"WARPS": warps, "RING_BYTES": ring_bytes, "SELF_STAGED": self_staged}
    program = product.program("few_tokens.cu", device, tokens, STAGE_BLOCKS=product.stage_blocks, **defines)
    stage = Kernel(program, "stage", (stagers, 1, 1), 256, shared * bulk_copies)
    matmul = Kernel(program, "matmul", (sum(shares), 1, 1), warps * 32, shared)
    plan = Plan((matmul,) if self_staged else (stage, matmul), 0, 0)
    return MatmulPlan(plan, tuple(map(Share, shares)), 0 if self_staged else staged_bytes)


def _plan_mma(device: Device, product: Product) -> MatmulPlan:
    tile, strips = token_tile(device, product.tokens), MMA[0]
    shared = 2 * product.slices_bytes(tile, 256) // (1 if product.quantized else 2)
    resident = MMA[1]
    program = product.program("mmq_mma.cu", device, tile, STRIPS=strips, RESIDENT=resident, STAGE_BLOCKS=product.stage_blocks)
    stage = Kernel(program, "stage", (product.tokens * product.stage_blocks, 1, 1), 256)
    matmul = Kernel(program, "matmul", (resident * device.sm_count, 1, 1), strips * 16, shared)
    staged_bytes = product.slices_bytes(product.tokens, product.columns)
    return _share_tiles(device, product, stage, matmul, strips, staged_bytes)


def wgmma_shape(tile: int, unit: int) -> tuple[int, int]:
    """The warps that multiply, and the blocks that an SM holds."""
    return (8, 2) if tile <= 32 else (16, 1)


def _plan_wgmma(device: Device, product: Product) -> MatmulPlan:
    tile = token_tile(device, product.tokens)
    warps, resident = wgmma_shape(tile, product.unit_bytes)
    budget = device.shared_budget(resident)
    # Both rings hold about as many columns, and the weights' at least two turns.
    turn_bytes, x_bytes = warps * product.unit_bytes, tile * 128
    x_a_turn = max(unit_columns(format) for format, _ in product.parts) // 64
    weight_ring = max(2, budget // (turn_bytes + x_a_turn * x_bytes)) * turn_bytes
    x_slots = min(10, (budget - weight_ring) // x_bytes)

    columns = round_up(product.columns, 256)
    threads = (warps + (4 if tile == 128 else 2)) * 32
    stage_threads = 256 if columns <= 8192 else 512 if columns <= 32768 else 1024
    defines = {"STRIPS": warps, "THREADS": threads, "STAGE_THREADS": stage_threads, "RESIDENT": resident}
    program = product.program("mmq_wgmma.cu", device, tile, WEIGHT_RING_BYTES=weight_ring, X_SLOTS=x_slots, **defines)
    stage = Kernel(program, "stage", (product.tokens, 1, 1), stage_threads)
    matmul = Kernel(program, "matmul", (device.sm_count * resident, 1, 1), threads, weight_ring + x_slots * x_bytes)
    return _share_tiles(device, product, stage, matmul, warps, product.tokens * columns * 2)


def _share_tiles(
    device: Device, product: Product, stage: Kernel, matmul: Kernel, warps: int, staged_bytes: int
) -> MatmulPlan:
    """Fit MMQ's grid, which comes in as the most blocks that run at once, to the work."""
    tile = token_tile(device, product.tokens)
    tiles = [ceil_div(count, warps) * (product.tokens // tile) for _, count in product.parts]
    columns = [unit_columns(format) for format, _ in product.parts]
    turns = [ceil_div(product.columns, width) for width in columns]
    most_blocks = apportion(matmul.grid[0], tiles, [a * b for a, b in zip(tiles, turns, strict=True)])
    shares = tuple(
        split_stream(count, length, blocks, tile / width) if device.stream_k else Share(min(blocks, count))
        for count, length, blocks, width in zip(tiles, turns, most_blocks, columns, strict=True)
    )
    blocks = sum(share.blocks for share in shares)
    plan = Plan((stage, matmul._replace(grid=(blocks, 1, 1))), 2 * blocks * warps * 16 * tile * 4, blocks * warps)
    return MatmulPlan(plan, shares, staged_bytes)
