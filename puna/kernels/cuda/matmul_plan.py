"""Choosing a matmul's kernel and its tile of tokens."""

from functools import lru_cache

from puna.kernels.cuda.device import Device
from puna.kernels.cuda.few_tokens_plan import plan_few_tokens
from puna.kernels.cuda.mmq_plan import TILE_OVERHEAD, plan_mma, plan_wgmma
from puna.kernels.cuda.product import FEW_TOKENS, Product, Routed
from puna.kernels.cuda.shares import MatmulPlan
from puna.kernels.rounding import ceil_div, power_of_two, round_up

LARGEST_TILE = 128


def token_tile(device: Device, tokens: int) -> int:
    """The tile that wastes least on `tokens`, counting its fixed cost."""
    if tokens <= FEW_TOKENS:
        return power_of_two(tokens)
    tiles = (LARGEST_TILE, 96, 64, 32, 16) if device.has_wgmma else (64, 32, 16)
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
        return plan_few_tokens(device, product, tile)
    if not device.has_wgmma:
        return plan_mma(device, product, tile)
    if product.routed:
        return plan_wgmma(device, product, tile)
    # A matrix with few rows may do better in smaller tiles, which need less splitting.
    return min(
        (plan_wgmma(device, product, size) for size in {tile, 64 if tile == LARGEST_TILE else tile}),
        key=lambda plan: plan.cost,
    )
