import numpy as np
import pytest

from puna.kernels.operands import Gate, Norm
from tests.kernels.block_oracle import activate, assert_close, normalize
from tests.kernels.harness import Stage, same_bits, vector
from tests.kernels.oracle import random_rows

BOUND = 1e-9
CASES = {
    "copy": {"width": 96},
    "scale": {"width": 2880, "scale": 45.25},
    "sum": {"width": 100, "add": True, "scale": 0.7},
    "rms": {"width": 2880, "group": 2880},
    "rms-added": {"width": 5376, "group": 5376, "add": True, "scale": 0.3},
    "rms-of-4": {"width": 36, "group": 4},
    "rms-by-head": {"width": 400, "group": 80},
    "layer": {"width": 772, "group": 772, "centred": True},
    "layer-by-head": {"width": 192, "group": 48, "centred": True},
    "gated-heads": {"width": 2048, "group": 128, "activation": "silu"},
    "sigmoid": {"width": 100, "activation": "sigmoid"},
    "gelu": {"width": 256, "activation": "gelu"},
    "one-gate": {"width": 2048, "activation": "sigmoid", "gates": 1, "add": True},
    "all": {"width": 72, "group": 24, "centred": True, "activation": "gelu", "add": True, "scale": -2.0},
}


def check(
    stage, width, group=0, centred=False, activation=None, gates=0, add=False, scale=1, in_place=False, size=1
):
    """Every operand is a view, and the columns around `out` must not change."""
    backend, rng, inside = stage.backend, np.random.default_rng(0), slice(4, 4 + width)
    x, before, values = (random_rows(stage.live, width + 12, seed) for seed in range(3))
    x = (x + np.float32(30 * centred)) * np.float32(size)
    source = stage.upload(x)
    target, before = (source, x) if in_place else (stage.upload(before), before)
    y, norm, gate = np.float64(x[:, inside]), None, None
    if group:
        weight, bias = rng.uniform(0.5, 1.5, group), rng.standard_normal(group) if centred else None
        y, norm = normalize(y, weight, 1e-5, bias), Norm(vector(backend, weight), 1e-5, vector(backend, bias))
    if activation:
        start, count = (7, 1) if gates else (8, width)
        y = y * activate(activation, values[:, start : start + count])
        gate = Gate(stage.upload(values).columns(start, count), activation)
    stage.ops.blend(target.columns(4, width), source.columns(4, width), norm, gate, add, scale)
    actual = stage.run(target)
    assert_close(actual[:, inside], (y + before[:, inside] * add) * scale, BOUND)
    assert same_bits(np.delete(actual, inside, 1), np.delete(before, inside, 1))


@pytest.mark.parametrize(
    ("tokens", "in_place"), [(1, False), (2, True), (9, False), (41, True), (200, False)]
)
@pytest.mark.parametrize("case", CASES)
def test_blends(backend, case, tokens, in_place):
    check(Stage(backend, tokens), **CASES[case], in_place=in_place)


@pytest.mark.parametrize("logits", [1, 5, 41])
def test_after_a_select(backend, logits):
    check(Stage(backend, 200, logits), **CASES["all"])


@pytest.mark.parametrize("size", [1e-3, 1e6])
@pytest.mark.parametrize("case", ["rms", "layer"])
def test_rows_near_epsilon_and_beyond_f16(backend, case, size):
    check(Stage(backend, 2), **CASES[case], size=size)


def test_nan_fills_its_group_and_no_other(backend):
    stage, x = Stage(backend, 2), random_rows(2, 96)
    x[1, 40] = np.nan
    rows = stage.upload(x)
    stage.ops.blend(rows, rows, Norm(vector(backend, np.ones(32)), 1e-5))
    assert np.argwhere(np.isnan(stage.run(rows))).tolist() == [[1, column] for column in range(32, 64)]
