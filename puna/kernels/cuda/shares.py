"""Sharing a matmul's work among blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from puna.kernels.cuda.device import Plan
from puna.kernels.rounding import ceil_div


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
