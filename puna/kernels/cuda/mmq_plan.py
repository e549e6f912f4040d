"""The launches of mmq_mma.cu and mmq_wgmma.cu."""

from math import isqrt
from operator import mul

from puna.kernels.cuda.device import Device, Kernel, Plan
from puna.kernels.cuda.product import Product
from puna.kernels.cuda.shares import MatmulPlan, Share, apportion, split_stream, turns_taken
from puna.kernels.cuda.units import unit_bytes, unit_columns
from puna.kernels.rounding import ceil_div, round_up

TILE_OVERHEAD = 32
"""Unpacking the weights for a tile takes about as long as multiplying them by this many more tokens."""
MOST_SLOTS = 10
"""In one of MMQ's rings."""


def plan_mma(device: Device, product: Product, tile: int) -> MatmulPlan:
    strips = 24
    turn_columns = max(unit_columns(format) for format, _ in product.parts)
    shared = 2 * product.slices_bytes(tile, 256) * turn_columns // 256
    program = product.program("mmq_mma.cu", device, tile, STRIPS=strips, STAGE_BLOCKS=product.stage_blocks)
    stage = Kernel(program, "stage", (product.staged_rows * product.stage_blocks, 1, 1), 256)
    matmul = Kernel(program, "matmul", (device.sm_count, 1, 1), strips // 2 * 32, shared)
    staged_bytes = product.slices_bytes(product.staged_rows, product.columns)
    return _share_tiles(device, product, stage, matmul, strips, tile, staged_bytes)


def plan_wgmma(device: Device, product: Product, tile: int) -> MatmulPlan:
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
