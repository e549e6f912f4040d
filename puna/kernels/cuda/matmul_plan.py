"""Choosing a matmul's kernel and tiles, and sharing its work among blocks."""

from collections.abc import Sequence
from functools import lru_cache
from math import isqrt
from operator import mul
from typing import Literal, NamedTuple

from puna.kernels.cuda.device import KIB, Device, Kernel, Plan, Program
from puna.kernels.cuda.units import table_defines, unit_bytes, unit_columns, unit_type
from puna.kernels.formats import Format
from puna.kernels.rounding import ceil_div, power_of_two, round_up

Ending = Literal["STORE", "ADD", "GATE_PAIRS", "GATE_STORED"]
"""What happens to the product; matmul.cuh has the meanings."""

FEW_TOKENS = 8
TILE_OVERHEAD = 32
"""Unpacking the weights for a tile takes about as long as multiplying them by this many more tokens."""
MOST_SLOTS = 10
"""In one of MMQ's rings."""


class Finish(NamedTuple):
    """As much of an `Epilogue` as is compiled in."""

    activation: str = "IDENTITY"
    bias_step: int = 0
    """From one row's bias to the next one's; 0 if there is none."""
    scaled: bool = False
    capped: bool = False


class Routed(NamedTuple):
    """How a product is spread over experts."""

    experts: int
    used: int
    tile: int
    """The staged rows in a tile of MMQ, or 1 if each token goes through few_tokens.cu by itself."""


class Product(NamedTuple):
    """One launch: parts that are all quantized or all float, times the same activations."""

    parts: tuple[tuple[Format, int], ...]
    """The format of each, and its strips of 16 rows."""
    columns: int
    tokens: int
    normalize: bool
    ending: Ending
    finish: Finish = Finish()
    routed: Routed | None = None
    """Then there is one part, whose strips are one expert's."""
    handed: bool = False
    """The kernel before has written the slices."""
    next_slices: int = 0
    """If this one writes the next one's, that one's `slices_form`."""

    @property
    def quantized(self) -> bool:
        return self.parts[0][0].quantized

    @property
    def slices_form(self) -> int:
        return 1 if self.quantized else 2

    @property
    def granule(self) -> int:
        """The strips that one block must have together: those of a slice, if it hands its result over."""
        return 1 if not self.next_slices else 4 if self.ending == "GATE_PAIRS" else 2

    @property
    def stage_blocks(self) -> int:
        """That share a token in slices.cuh. A norm needs the whole row in one."""
        return 1 if self.normalize else ceil_div(self.columns, 4096)

    @property
    def stacked(self) -> int:
        """How many experts' gate and up matrices few_tokens.cu takes as one."""
        return self.routed.used if self.routed and self.routed.tile == 1 and self.normalize else 1

    @property
    def side_by_side(self) -> int:
        """The same for down."""
        return self.routed.used if self.routed and self.routed.tile == 1 and not self.normalize else 1

    @property
    def segment(self) -> int:
        """The columns of x for each of those."""
        return (
            round_up(self.columns, unit_columns(self.parts[0][0])) if self.side_by_side > 1 else self.columns
        )

    @property
    def staged_rows(self) -> int:
        """Each expert may leave a tile all but empty."""
        if self.routed is None:
            return self.tokens
        count, used, tile = self.routed
        return (self.tokens * used + min(count, self.tokens * used) * (tile - 1)) // tile * tile

    def program(self, source: str, device: Device, tile: int, **defines: int | str) -> Program:
        return Program.of(
            source,
            device,
            UNITS=",".join(unit_type(format) for format, _ in self.parts),
            QUANTIZED_WEIGHTS=self.quantized,
            K=self.side_by_side * self.segment,
            SEGMENT=self.segment,
            FILLED=self.columns,
            NORMALIZE=self.normalize,
            ENDING=self.ending,
            TOKENS=tile,
            NEXT_SLICES=self.next_slices,
            EXPERTS=self.routed.experts if self.routed else 0,
            USED=self.routed.used if self.routed else 1,
            EXPERT_STRIPS=self.parts[0][1] if self.routed else 1,
            **{name.upper(): value for name, value in self.finish._asdict().items()},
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
    cost: float = 0
    """Comparable among MMQ plans for one product."""


def token_tile(device: Device, tokens: int) -> int:
    """The tile that wastes least on `tokens`, counting its fixed cost."""
    if tokens <= FEW_TOKENS:
        return power_of_two(tokens)
    tiles = (128, 96, 64, 32, 16) if device.has_wgmma else (64, 32, 16)
    return min(tiles, key=lambda tile: ceil_div(tokens, tile) * (tile + TILE_OVERHEAD))


def padded_tokens(device: Device, tokens: int) -> int:
    return round_up(tokens, token_tile(device, tokens)) if tokens else 0


def choose_routing(device: Device, tokens: int, count: int, used: int, width: int, hidden: int) -> Routed:
    """Tokens go singly while few would share an expert. Otherwise a tile holds most experts' tokens."""
    fits = max(width, used * round_up(hidden, 256)) // 32 * 80 <= device.shared_budget(2) * 0.65
    if tokens <= FEW_TOKENS and tokens * used <= max(count, used) and fits:
        return Routed(count, used, 1)
    usual = tokens * used / count
    return Routed(count, used, token_tile(device, max(FEW_TOKENS + 1, round(usual + usual**0.5))))


@lru_cache(maxsize=1024)
def plan_matmul(device: Device, product: Product) -> MatmulPlan:
    assert product.tokens == padded_tokens(device, product.tokens)
    tile = product.routed.tile if product.routed else token_tile(device, product.tokens)
    if tile <= FEW_TOKENS:
        return _plan_few_tokens(device, product, tile)
    if not device.has_wgmma:
        return _plan_mma(device, product, tile)
    if product.routed:
        return _plan_wgmma(device, product, tile)
    # A matrix with few rows may do better in smaller tiles, which need less splitting.
    return min(
        (_plan_wgmma(device, product, size) for size in {tile, 64 if tile == 128 else tile}),
        key=lambda plan: plan.cost,
    )


def wants_handing(product: Product) -> bool:
    """One token is staged as quickly within the matmul. Slices that are handed over have no padding."""
    return 1 < product.tokens <= FEW_TOKENS and not product.routed and product.columns % 256 == 0


def can_hand_over(device: Device, product: Product) -> bool:
    """It must end plainly, and whole slices must share its rows out about as evenly as strips do."""
    [(_, strips), *others], granule = product.parts, product._replace(next_slices=1).granule
    plain = product.ending in ("ADD", "GATE_PAIRS") and product.finish[1:] == Finish()[1:]
    most = ceil_div(strips // granule, device.sm_count)  # a block has lanes for eight slices
    even = most * granule <= 1.25 * ceil_div(strips, device.sm_count)
    return plain and even and most <= 8 and not (others or product.routed)


def apportion(blocks: int, costs: Sequence[int], limits: Sequence[int], whole: bool = False) -> list[int]:
    """Blocks for each part, at least one and at most its limit, so that the busiest has least to do.

    If `whole`, a part's work comes in as many pieces as its limit, which cannot be cut.
    """
    shares = [1] * len(costs)

    def load(i: int) -> float:
        return costs[i] * (ceil_div(limits[i], shares[i]) / limits[i] if whole else 1 / shares[i])

    for _ in range(min(blocks, sum(limits)) - len(costs)):
        open_parts = (i for i, share in enumerate(shares) if share < limits[i])
        shares[max(open_parts, key=load)] += 1
    return shares


def turns_taken(share: Share, tiles: int, turns: int, transfer_cost: float) -> float:
    """By the slowest block. `transfer_cost` is the time to park or to fetch one partial tile, in turns."""
    blocks, split_tiles, split_blocks = share
    whole = ceil_div(tiles - split_tiles, blocks) * turns
    if not split_tiles:
        return whole
    ragged = split_blocks % split_tiles > 0  # then runs cross from one tile into the next
    transfers = 0 if split_blocks == split_tiles else 1 + ceil_div(split_blocks, split_tiles) + 2 * ragged
    return whole + ceil_div(split_tiles * turns, split_blocks) + transfers * transfer_cost


def split_stream(tiles: int, turns: int, blocks: int, transfer_cost: float) -> Share:
    """Whole rounds of tiles, and the fastest way to share those left over."""
    left = tiles % blocks
    counts = range(left, min(blocks, left * turns) + 1)
    shares = (Share(blocks if tiles >= blocks else count, left, count) for count in counts)
    return min(shares, key=lambda share: turns_taken(share, tiles, turns, transfer_cost))


def _plan_few_tokens(device: Device, product: Product, tokens: int) -> MatmulPlan:
    copies = product.tokens // tokens  # of the whole matmul: with experts, one for each token
    budget = device.shared_budget(2)
    rings = device.arch >= 90 and budget >= 64 * KIB  # then the other half of an SM is the next kernel's
    formats = [format for format, _ in product.parts]
    granules = [count * product.stacked // product.granule for _, count in product.parts]
    costs = [count * format.byte_count(256) for format, count in product.parts]

    grids = any(format.table and format.byte_count(256) < 128 for format in formats)
    warps = 16 if grids and tokens <= 2 else 8  # more of them hide the latency of looking up a grid
    if tokens > 2:  # applying the scales then counts, and some formats have twice as many
        costs = [cost * (4 if format.group == 16 else 3) for cost, format in zip(costs, formats, strict=True)]
    shares = apportion(device.sm_count * (1 if rings else 2) // copies, costs, granules, whole=True)
    # So that the sums leave room for the rest, a tall matrix takes several rounds of blocks.
    strip_bytes = tokens * 16 * 4
    most = (budget // 3 // strip_bytes - warps) // product.granule
    shares = [round_up(ceil_div(count, most), share) for share, count in zip(shares, granules, strict=True)]
    shared = (max(map(ceil_div, granules, shares)) * product.granule + warps) * strip_bytes
    shares = [share * copies for share in shares]
    shares[-1] += max(0, device.lockstep_blocks - sum(shares))

    # Every block staging the activations for itself saves a launch, until that takes longer than one.
    staged_bytes = product.slices_bytes(tokens, product.side_by_side * product.segment)
    room = min(budget - shared, budget * (0.8 if not rings else 0.4 if tokens <= 4 else 0.25))
    stager = (
        "PREDECESSOR"
        if product.handed
        else "SELF"
        if staged_bytes <= room or product.routed
        else "STAGE_KERNEL"
    )
    shared += staged_bytes * (stager == "SELF")
    # Two strips at once need a ring that keeps fetching meanwhile.
    unit = max(map(unit_bytes, formats))
    pairs = rings and product.granule > 1 and shared + warps * (strip_bytes + 4 * unit + 128) <= budget
    shared += pairs * warps * strip_bytes
    ring_bytes = (budget - shared) // warps // 128 * 128
    ring_bytes *= rings and ring_bytes >= unit
    shared += warps * ring_bytes

    defines = {"WARPS": warps, "RING_BYTES": ring_bytes, "GRANULE": product.granule, "TOGETHER": 1 + pairs}
    program = product.program(
        "few_tokens.cu", device, tokens, STAGER=stager, STAGE_BLOCKS=product.stage_blocks, **defines
    )
    matmul = Kernel(program, "matmul", (sum(shares), 1, 1), warps * 32, shared)
    # To keep in step, staging takes as much room on every SM as a matmul does.
    stagers = max(tokens * product.stage_blocks, device.lockstep_blocks)
    stage = Kernel(program, "stage", (stagers, 1, 1), 256, shared * rings)
    plan = Plan((stage, matmul) if stager == "STAGE_KERNEL" else (matmul,), 0, 0)
    return MatmulPlan(plan, tuple(map(Share, shares)), staged_bytes)


def _plan_mma(device: Device, product: Product, tile: int) -> MatmulPlan:
    strips = 24
    turn_columns = max(unit_columns(format) for format, _ in product.parts)
    shared = 2 * product.slices_bytes(tile, 256) * turn_columns // 256
    program = product.program("mmq_mma.cu", device, tile, STRIPS=strips, STAGE_BLOCKS=product.stage_blocks)
    stage = Kernel(program, "stage", (product.staged_rows * product.stage_blocks, 1, 1), 256)
    matmul = Kernel(program, "matmul", (device.sm_count, 1, 1), strips // 2 * 32, shared)
    staged_bytes = product.slices_bytes(product.staged_rows, product.columns)
    return _share_tiles(device, product, stage, matmul, strips, tile, staged_bytes)


def _plan_wgmma(device: Device, product: Product, tile: int) -> MatmulPlan:
    # Small tiles wait mostly for memory, and a second block on the SM fills those waits.
    strips, resident = (8, 2) if tile <= 32 else (16, 1)
    budget = device.shared_budget(resident)
    # Both rings hold about as many columns, and the weights' at least two turns.
    turn_bytes = strips * max(unit_bytes(format) for format, _ in product.parts)
    x_bytes, x_a_turn = tile * 128, max(unit_columns(format) for format, _ in product.parts) // 64
    weight_ring = max(2, budget // (turn_bytes + x_a_turn * x_bytes)) * turn_bytes
    x_slots = min(MOST_SLOTS, (budget - weight_ring) // x_bytes)

    columns = round_up(product.columns, 256)
    threads = (strips + (4 if tile == 128 else 2)) * 32
    stage_threads = 256 if columns <= 8192 else 512 if columns <= 32768 else 1024
    program = product.program(
        "mmq_wgmma.cu",
        device,
        tile,
        STRIPS=strips,
        THREADS=threads,
        STAGE_THREADS=stage_threads,
        RESIDENT=resident,
        WEIGHT_RING_BYTES=weight_ring,
        X_SLOTS=x_slots,
        MOST_SLOTS=MOST_SLOTS,
    )
    stage = Kernel(program, "stage", (product.staged_rows, 1, 1), stage_threads)
    shared = weight_ring + x_slots * x_bytes
    matmul = Kernel(program, "matmul", (device.sm_count * resident, 1, 1), threads, shared)
    return _share_tiles(device, product, stage, matmul, strips, tile, product.staged_rows * columns * 2)


def _share_tiles(
    device: Device, product: Product, stage: Kernel, matmul: Kernel, strips: int, tile: int, staged_bytes: int
) -> MatmulPlan:
    """Fit MMQ's grid, which comes in as the most blocks that run at once, to the work."""
    formats = [format for format, _ in product.parts]
    tiles = [ceil_div(count, strips) * (product.staged_rows // tile) for _, count in product.parts]
    turns = [ceil_div(product.columns, unit_columns(format)) for format in formats]
    # With mma.sync the work is in applying the scales, of which some formats have twice as many.
    effort = [3 if format.group == 16 and not device.has_wgmma else 2 for format in formats]
    most_blocks = apportion(matmul.grid[0], list(map(mul, tiles, effort)), list(map(mul, tiles, turns)))
    shares, cost = [], 0.0
    for count, length, blocks, format in zip(tiles, turns, most_blocks, formats, strict=True):
        width = unit_columns(format)
        if not device.stream_k:
            share = Share(min(blocks, count), split_blocks=bool(product.routed))
        elif product.routed:  # more runs would cost more to add up than they save
            share = Share(blocks, split_blocks=max(1, min(length, isqrt(length * width // tile))))
        else:
            share = split_stream(count, length, blocks, tile / width)
        shares.append(share)
        cost = max(cost, turns_taken(share, count, length, tile / width) * width * (tile + TILE_OVERHEAD))
    blocks = sum(share.blocks for share in shares)
    parked_bytes = 2 * blocks * strips * 16 * tile * 4
    plan = Plan((stage, matmul._replace(grid=(blocks, 1, 1))), parked_bytes, blocks * strips)
    return MatmulPlan(plan, tuple(shares), staged_bytes, cost)
