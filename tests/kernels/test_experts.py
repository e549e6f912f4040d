from contextlib import closing
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from puna.kernels.cpu.backend import CpuBackend
from puna.kernels.operands import Experts, Norm
from tests.kernels.block_oracle import assert_close, matmul_bound, mixture, normalize
from tests.kernels.harness import Stage, fill, prompt, same_bits, vector
from tests.kernels.oracle import random_rows, random_tensor, weights


class Shape(NamedTuple):
    count: int
    used: int
    width: int
    ffn_width: int
    formats: tuple[str, str, str]
    activation: str = "silu"
    biased: bool = False
    scaled: bool = False


SHAPES = {
    "mixtral": Shape(8, 2, 512, 768, ("Q4_K", "Q4_K", "Q6_K")),
    "many": Shape(128, 8, 256, 32, ("Q4_K", "Q4_K", "Q8_0")),
    "gpt-oss": Shape(32, 4, 96, 160, ("MXFP4",) * 3, "clamped", biased=True),
    "mixed": Shape(8, 3, 256, 96, ("Q8_0", "Q4_K", "F16"), "gelu", scaled=True),
    "float": Shape(5, 1, 80, 48, ("F16",) * 3, biased=True, scaled=True),
}
RARE_SHAPES = {
    "wide": Shape(4, 4, 2880, 96, ("MXFP4",) * 3, "clamped", biased=True),
    "deep": Shape(3, 2, 96, 2880, ("Q8_0",) * 3),
    "most": Shape(1024, 16, 32, 16, ("F16",) * 3),
}


@cache
def stacks(shape):
    """The tensors of the gate, up and down, and their weights by expert."""
    sizes = [(shape.ffn_width, shape.width)] * 2 + [(shape.width, shape.ffn_width)]
    tensors = [
        random_tensor(name, shape.count * rows, columns, seed)
        for seed, (name, (rows, columns)) in enumerate(zip(shape.formats, sizes, strict=True))
    ]
    return tensors, [weights(tensor).reshape(shape.count, -1, tensor.shape[1]) for tensor in tensors]


class Mixture:
    """One recorded `consult`, whose scores are a view."""

    def __init__(self, backend, shape, tokens, logits=None, in_place=False):
        self.stage = stage = Stage(backend, tokens, logits)
        self.shape, self.rng = shape, np.random.default_rng(0)
        (gate, up, down), _ = stacks(shape)
        # Some gates and ups pass the clamps.
        sizes = (shape.ffn_width, 4), (shape.ffn_width, 4), (shape.width, 0.5)
        self.biases = [self.rng.normal(0, size, (shape.count, rows)) * shape.biased for rows, size in sizes]
        self.scales = self.rng.uniform(0.5, 2, shape.count) ** shape.scaled
        self.norm_weight = self.rng.uniform(0.5, 1.5, shape.width)
        experts = Experts(
            shape.count,
            shape.used,
            backend.load_matrix([gate, up], gated=True),
            backend.load_matrix([down]),
            shape.activation,
            vector(backend, np.stack(self.biases[:2], 2) if shape.biased else None),
            vector(backend, self.biases[2] if shape.biased else None),
            vector(backend, self.scales if shape.scaled else None),
        )
        self.x, self.scores = stage.empty(shape.width), stage.empty(shape.count + 8)
        self.out = self.x if in_place else stage.empty(shape.width)
        norm = Norm(vector(backend, self.norm_weight), 1e-9)
        stage.ops.consult(self.out, self.x, norm, self.scores.columns(4, shape.count), experts)
        stage.record = stage.ops.finish()
        self.bound = 2 * matmul_bound(gate, up, down)  # the errors of two matmuls add

    def random_scores(self):
        """Some experts are far more popular than others."""
        popularity = self.rng.standard_normal(self.shape.count)
        return np.float32(self.rng.standard_normal((self.stage.live, self.shape.count)) + popularity)

    def inputs(self):
        """So small that, as a residual, they hide no error."""
        return random_rows(self.stage.live, self.shape.width) / 256

    def run(self, x, scores):
        fill(self.stage.backend, self.out, -x)
        fill(self.stage.backend, self.x, x)
        fill(self.stage.backend, self.scores, np.pad(scores, ((0, 0), (4, 4)), constant_values=1e9))
        return self.stage.replay(self.out)

    def check(self, scores=None):
        shape, x, scores = (
            self.shape,
            self.inputs(),
            self.random_scores() if scores is None else np.float32(scores),
        )
        normed = normalize(x, self.norm_weight, 1e-9)
        mixed = mixture(
            normed, scores, shape.used, stacks(shape)[1], shape.activation, self.biases, self.scales
        )
        assert_close(self.run(x, scores), mixed + (x if self.out is self.x else -x), self.bound)


@pytest.mark.parametrize("tokens", [1, 2, 5, 8, 9, 41, 300])
@pytest.mark.parametrize("name", SHAPES)
def test_two_steps_with_different_routes(backend, name, tokens):
    layer = Mixture(backend, SHAPES[name], tokens, in_place=tokens in (1, 8, 41))
    layer.check()
    layer.check()


@pytest.mark.parametrize("tokens", [1, 5, 41])
@pytest.mark.parametrize("name", RARE_SHAPES)
def test_extreme_shapes(backend, name, tokens):
    Mixture(backend, RARE_SHAPES[name], tokens).check()


@pytest.mark.parametrize("tokens", [1, 5, 300])
@pytest.mark.parametrize("name", ["many", "gpt-oss"])
@pytest.mark.parametrize("route", ["last", "equal", "few-levels", "far-apart"])
def test_crowded_experts_and_ties(backend, route, name, tokens):
    layer = Mixture(backend, SHAPES[name], tokens)
    scores = layer.random_scores()
    routes = {
        "last": np.zeros_like(scores) + np.arange(layer.shape.count) / 4,
        "equal": np.copysign(0, scores),
        "few-levels": np.rint(scores) - 20,
        "far-apart": scores * 300,
    }
    layer.check(routes[route])


@pytest.mark.parametrize("logits", [1, 5, 41])
def test_after_a_select(backend, logits):
    Mixture(backend, SHAPES["gpt-oss"], 300, logits, in_place=True).check()


def test_a_record_serves_fewer_tokens_than_before(backend):
    layer = Mixture(backend, SHAPES["gpt-oss"], 300)
    for tokens in 300, 257, 3:
        layer.stage.live, layer.stage.step = tokens, prompt([0] * tokens)
        layer.check()


@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_replays_are_equal_bit_for_bit(backend, tokens):
    layer = Mixture(backend, SHAPES["many"], tokens)
    x, scores = layer.inputs(), layer.random_scores()
    first = layer.run(x, scores)
    layer.run(-x, layer.random_scores())
    assert np.isfinite(first).all()
    assert all(same_bits(layer.run(x, scores), first) for _ in range(3))


@pytest.mark.parametrize("tokens", [1, 5, 41])
def test_nan_fills_its_row_and_no_other(backend, tokens):
    layer = Mixture(backend, SHAPES["many"], tokens)
    x, scores, spoiled = layer.inputs(), layer.random_scores(), tokens // 2
    x[spoiled, 77] = scores[spoiled] = np.nan
    actual = layer.run(x, scores)
    assert np.isnan(actual[spoiled]).all()
    assert np.isfinite(np.delete(actual, spoiled, 0)).all()


def test_experts_left_in_their_file():
    with closing(CpuBackend(threads=2, poison=True, repack_bytes=0)) as backend:
        Mixture(backend, SHAPES["gpt-oss"], 41).check()
