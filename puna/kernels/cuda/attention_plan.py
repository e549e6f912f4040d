"""Choosing attention's tiles and splits."""

from functools import lru_cache
from typing import NamedTuple

from puna.errors import PunaError
from puna.kernels.cuda.device import Device, Kernel, Plan, Program
from puna.kernels.cuda.product import FEW_TOKENS, SliceForm
from puna.kernels.formats.cache import PEAK_DEFINES, scale_group
from puna.kernels.operands import Attention
from puna.kernels.rounding import ceil_div, power_of_two
from puna.kernels.step import PAGE_TOKENS, StepShape

FEW_ROWS = 256
"""Up to this many rows beyond a tile a sequence, small tiles that each read all the keys are the faster."""


class Tiling(NamedTuple):
    few_rows: bool
    """The warps take different keys, not different rows."""
    warps: int
    resident: int
    slots: int

    @property
    def rows(self) -> int:
        return 16 if self.few_rows else 16 * self.warps

    @property
    def keys(self) -> int:
        return 16 * self.warps if self.few_rows else 64

    def shared_bytes(self, attention: Attention) -> int:
        size, types = attention.head_size, (attention.key_type, attention.value_type)
        widens = not self.few_rows and any(kind.peak for kind in types)
        ring = self.slots * max(kind.head_bytes(size) for kind in types) + widens * 2 * size
        partials = self.few_rows * (out_elements(size) + 4) * 4  # they take the ring's place at the end
        return self.rows * 2 * size + self.keys * max(ring, partials)


class AttentionPlan(NamedTuple):
    plan: Plan
    row_tiles: int
    splits: int
    norms_heads: bool
    can_hand_over: bool


def out_elements(head_size: int) -> int:
    """Of a head's result, what one block can hold in registers."""
    return head_size if head_size <= 256 else head_size // 2


def choose_tiling(device: Device, attention: Attention, few_rows: bool) -> Tiling:
    """The first that fits, from the fastest down. Large heads need all of an SM's registers."""
    residents = (2, 1) if attention.head_size <= 128 else (1,)
    shapes = [] if few_rows else [(False, warps) for warps in ((8, 4) if device.has_wgmma else (4,))]
    shapes += [(True, warps) for warps in (8, 4, 2, 1)]
    tilings = (
        Tiling(*shape, resident, slots) for shape in shapes for resident in residents for slots in (4, 3, 2)
    )
    return next(t for t in tilings if t.shared_bytes(attention) <= device.shared_budget(t.resident))


@lru_cache(maxsize=256)
def plan_attention(
    device: Device,
    room: StepShape,
    attention: Attention,
    head_norms: bool = False,
    next_slices: SliceForm = SliceForm.NONE,
) -> AttentionPlan:
    size, group = attention.head_size, attention.heads // attention.kv_heads
    types = attention.key_type, attention.value_type
    if device.arch < 80 and any(kind.name == "bf16" for kind in types):
        raise PunaError(f"the {device.name} has no bf16 arithmetic; choose another cache type")
    few_rows = room.generating or room.tokens * group <= FEW_ROWS + 16 * room.sequences
    tiling = choose_tiling(device, attention, few_rows)
    fresh = 1 if room.generating else room.tokens
    fuses = attention.appends and few_rows
    fresh *= fuses and fresh <= FEW_TOKENS and fresh * size // 4 <= tiling.warps * 32
    norms_heads = head_norms and fresh > 0 and size == power_of_two(size)
    program = Program.of(
        "attention.cu",
        device,
        HEAD=size,
        OUT=out_elements(size),
        GROUP=group,
        PAGE=PAGE_TOKENS,
        KEY_TYPE=attention.key_type.name,
        VALUE_TYPE=attention.value_type.name,
        SCALE_GROUP=scale_group(size),
        WINDOW=attention.window,
        SOFTCAP=bool(attention.softcap),
        ALIBI=bool(attention.slopes),
        SINKS=bool(attention.sinks),
        FEW_ROWS=tiling.few_rows,
        FRESH=fresh,
        TOKENS=room.tokens if next_slices else 1,
        NEXT_SLICES=next_slices,
        HEAD_NORMS=norms_heads,
        AMPLIFIED=sum(map(bool, attention.frequencies)) if attention.amplitude != 1 else 0,
        SHARPENED=bool(attention.sharpening),
        **PEAK_DEFINES,
        WGMMA_ATTENTION=device.has_wgmma and not tiling.few_rows,
        WARPS=tiling.warps,
        KEYS_A_WARP=16 if tiling.few_rows else tiling.keys,
        SLOTS=tiling.slots,
        RESIDENT=tiling.resident,
    )

    if fresh == 1:
        row_tiles = room.sequences * ceil_div(group, tiling.rows)
    else:  # each sequence may end in a tile that is not full
        row_tiles = ceil_div(room.tokens * group, tiling.rows) + room.sequences - 1
    jobs = row_tiles * attention.kv_heads * size // out_elements(size)
    # A generating step leaves half of each SM to the next matmul.
    splits = max(1, (1 if room.generating or fresh else tiling.resident) * device.sm_count // jobs)
    blocks = max(jobs * splits, device.lockstep_blocks * tiling.few_rows)
    attend = Kernel(program, "attend", (blocks, 1, 1), tiling.warps * 32, tiling.shared_bytes(attention))
    append = Kernel(program, "append", (room.tokens, 1, 1), 256)
    split_jobs = jobs if splits > 1 else 0
    parked_bytes = split_jobs * splits * tiling.rows * (out_elements(size) + 4) * 4
    kernels = (append, attend) if attention.appends and not fresh else (attend,)
    whole_slices = tiling.few_rows and out_elements(size) % 32 == 0
    return AttentionPlan(
        Plan(kernels, parked_bytes, split_jobs), row_tiles, splits, norms_heads, whole_slices
    )
