"""Choosing attention's tiles and splits."""

from puna.kernels.cuda.device import Device, Kernel, Plan, Program, ceil_div
from puna.kernels.step import PAGE_TOKENS, StepShape


def plan_attention(device: Device, room: StepShape, heads: int, kv_heads: int, head_size: int) -> Plan:
    group, row_bytes = heads // kv_heads, head_size * 2
    wgmma = device.has_wgmma and not room.generating
    if room.generating:
        warps = 8 if (16 + 3 * 128) * row_bytes <= device.shared_budget(2) else 4
        rows, tile = 16, warps * 16
        row_tiles = room.sequences * ceil_div(group, rows)
    else:
        warps = 8 if wgmma else 4
        rows, tile = warps * 16, 64
        row_tiles = room.tokens * group // rows + room.sequences

    def shared_bytes(slots: int) -> int:
        """When generating, the ring also takes the warps' partial results at the end."""
        return rows * row_bytes + max(slots * tile * row_bytes, room.generating * tile * (head_size + 4) * 4)

    resident = 2 if head_size <= 128 and shared_bytes(2) <= device.shared_budget(2) else 1
    slots = next((n for n in (4, 3) if shared_bytes(n) <= device.shared_budget(resident)), 2)
    program = Program.of(
        "attention.cu",
        ARCH=device.arch,
        HEAD=head_size,
        GROUP=group,
        PAGE=PAGE_TOKENS,
        GENERATING=room.generating,
        WGMMA_ATTENTION=wgmma,
        WARPS=warps,
        KEYS_A_WARP=16 if room.generating else tile,
        SLOTS=slots,
        RESIDENT=resident,
    )

    # Generating leaves half of each SM to the next matmul. A prompt's grid has a spare tile a sequence.
    if room.generating:
        splits = max(1, device.sm_count // (kv_heads * row_tiles))
    else:
        splits = max(1, resident * device.sm_count // (kv_heads * ceil_div(room.tokens * group, rows)))
    attend = Kernel(program, "attend", (kv_heads, splits, row_tiles), warps * 32, shared_bytes(slots))
    append = Kernel(program, "append", (room.tokens, 1, 1), 256)
    split_tiles = kv_heads * row_tiles if splits > 1 else 0
    parked_bytes = split_tiles * splits * rows * (head_size + 4) * 4
    return Plan((attend,) if room.generating else (append, attend), parked_bytes, split_tiles)
