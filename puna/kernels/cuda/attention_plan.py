"""Choosing attention's tiles and splits."""

from typing import NamedTuple

from puna.kernels.cuda.device import Device, Kernel, Plan, Program, ceil_div
from puna.kernels.step import PAGE_TOKENS, StepShape


FEW_ROWS = 128
"""Up to this many rows a sequence, small tiles that each read all the keys beat a large one that is split."""


class AttentionPlan(NamedTuple):
    plan: Plan
    row_tiles: int
    splits: int


def plan_attention(device: Device, room: StepShape, heads: int, kv_heads: int, head_size: int) -> AttentionPlan:
    group, row_bytes = heads // kv_heads, head_size * 2
    few_rows = room.generating or room.tokens * group <= FEW_ROWS * room.sequences
    wgmma = device.has_wgmma and not few_rows
    if few_rows:
        warps = 8 if (16 + 3 * 128) * row_bytes <= device.shared_budget(2) else 4
        rows, tile = 16, warps * 16
    else:
        warps = 8 if wgmma else 4
        rows, tile = warps * 16, 64
    if room.generating:
        row_tiles = room.sequences * ceil_div(group, rows)
    else:  # each sequence may end in a tile that is not full
        row_tiles = ceil_div(room.tokens * group, rows) + room.sequences - 1

    def shared_bytes(slots: int) -> int:
        """With few rows, the ring also takes the warps' partial results at the end."""
        return rows * row_bytes + max(slots * tile * row_bytes, few_rows * tile * (head_size + 4) * 4)

    resident = 2 if head_size <= 128 and shared_bytes(2) <= device.shared_budget(2) else 1
    slots = next((n for n in (4, 3) if shared_bytes(n) <= device.shared_budget(resident)), 2)
    program = Program.of(
        "attention.cu",
        ARCH=device.arch,
        HEAD=head_size,
        GROUP=group,
        PAGE=PAGE_TOKENS,
        FEW_ROWS=few_rows,
        GENERATING=room.generating,
        WGMMA_ATTENTION=wgmma,
        WARPS=warps,
        KEYS_A_WARP=16 if few_rows else tile,
        SLOTS=slots,
        RESIDENT=resident,
    )

    # Few rows leave half of each SM to the next matmul.
    splits = max(1, (1 if few_rows else resident) * device.sm_count // (kv_heads * row_tiles))
    blocks = max(kv_heads * splits * row_tiles, device.lockstep_blocks * few_rows)
    attend = Kernel(program, "attend", (blocks, 1, 1), warps * 32, shared_bytes(slots))
    append = Kernel(program, "append", (room.tokens, 1, 1), 256)
    split_tiles = kv_heads * row_tiles if splits > 1 else 0
    parked_bytes = split_tiles * splits * rows * (head_size + 4) * 4
    plan = Plan((attend,) if room.generating else (append, attend), parked_bytes, split_tiles)
    return AttentionPlan(plan, row_tiles, splits)
