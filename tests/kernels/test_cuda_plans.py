"""The choice of tiles and splits, which needs no GPU."""

from collections import Counter
from itertools import product

import pytest

from puna.errors import PunaError
from puna.kernels.cuda.attention_plan import plan_attention
from puna.kernels.cuda.device import KNOWN_DEVICES
from puna.kernels.cuda.matmul_plan import choose_routing, padded_tokens, plan_matmul
from puna.kernels.cuda.product import Product
from puna.kernels.cuda.shares import apportion, split_stream
from puna.kernels.formats import FORMATS
from puna.kernels.formats.cache import CACHE_TYPES
from puna.kernels.operands import Attention
from puna.kernels.step import StepShape

DEVICES = pytest.mark.parametrize("device", KNOWN_DEVICES.values(), ids=KNOWN_DEVICES)
SHAPES = [(16, 32), (576, 576), (4096, 14336), (57344, 8192), (262144, 1152), (16384, 53248)]


def assert_launchable(device, plan):
    for kernel in plan.kernels:
        assert kernel.shared_bytes <= device.shared_bytes - 1024
        assert kernel.threads % 32 == 0 and 0 < kernel.threads <= 1024
        assert min(kernel.grid) > 0


@DEVICES
def test_padding_wastes_little_and_is_stable(device):
    for tokens in range(1, 3000):
        padded = padded_tokens(device, tokens)
        assert tokens <= padded < tokens + min(tokens, 128)
        assert padded_tokens(device, padded) == padded


@DEVICES
def test_every_matmul_fits_the_device(device):
    for format, (rows, columns), tokens in product(
        FORMATS.values(), SHAPES, [1, 2, 8, 16, 32, 64, 192, 2048]
    ):
        shape = Product(((format, rows // 16),), columns, tokens, True, "STORE")
        plan, shares, *_ = plan_matmul(device, shape)
        assert_launchable(device, plan)
        assert plan.kernels[-1].grid[0] == sum(share.blocks for share in shares)


@DEVICES
def test_every_expert_matmul_fits_the_device(device):
    families = [
        (128, 8, 2048, 768),
        (8, 2, 6144, 16384),
        (32, 4, 2880, 2880),
        (512, 10, 4096, 1024),
        (4, 1, 64, 32),
    ]
    for name, (count, used, width, hidden), tokens in product(
        ["Q4_K", "Q8_0", "F16"], families, [1, 4, 8, 64, 2048]
    ):
        routed, format = choose_routing(device, tokens, count, used, width, hidden), FORMATS[name]
        for rows, columns, normalize in (2 * hidden, width, True), (width, hidden, False):
            shape = Product(((format, rows // 16),), columns, tokens, normalize, "STORE", routed=routed)
            assert_launchable(device, plan_matmul(device, shape).plan)
            assert shape.staged_rows >= tokens * used and shape.staged_rows % routed.tile == 0


@DEVICES
def test_every_attention_fits_the_device(device):
    rooms = [StepShape(1, 1, 1, 1, True), StepShape(16, 1, 1, 1, False), StepShape(512, 4, 4, 1, False)]
    for size, kind, room in product([16, 80, 128, 256, 512], CACHE_TYPES.values(), rooms):
        attention = Attention(32, 8, size, 1.0, (), key_type=kind, value_type=kind)
        if kind.name == "bf16" and device.arch < 80:
            with pytest.raises(PunaError, match="no bf16"):
                plan_attention(device, room, attention)
        else:
            assert_launchable(device, plan_attention(device, room, attention).plan)


@pytest.mark.parametrize("blocks", [1, 7, 30, 132])
def test_a_split_covers_every_turn_once_and_leaves_no_block_empty(blocks):
    for tiles, turns in product([1, 2, 16, 64, 131, 132, 133, 448], [1, 3, 16, 56]):
        share = split_stream(tiles, turns, blocks, transfer_cost=0.1)
        split = share.split_tiles * turns
        runs = [
            range(split * b // share.split_blocks, split * (b + 1) // share.split_blocks)
            for b in range(share.split_blocks)
        ]
        whole = [
            tile for b in range(share.blocks) for tile in range(share.split_tiles + b, tiles, share.blocks)
        ]
        done = Counter(turn for run in runs for turn in run) + Counter(
            t * turns + i for t in whole for i in range(turns)
        )
        assert done == Counter(range(tiles * turns))
        assert all(runs) and share.split_blocks <= share.blocks <= blocks


def test_tiles_stay_whole_where_splitting_cannot_pay():
    assert split_stream(128, 16, 132, transfer_cost=0.5).split_blocks == 128
    assert split_stream(64, 56, 132, transfer_cost=0.5).split_blocks == 128


def test_blocks_follow_the_work():
    assert apportion(132, [300, 100], [1000, 1000]) == [99, 33]
    assert apportion(132, [300, 100], [5, 1000]) == [5, 127]
    assert apportion(132, [1, 1], [2, 3]) == [2, 3]
    assert apportion(132, [320, 93], [320, 64], whole=True) == [100, 32]
