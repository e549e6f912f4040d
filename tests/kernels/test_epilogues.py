"""What a matmul does on its way out, matmuls without a norm, and embeddings by position."""

import numpy as np
import pytest

from puna.kernels.operands import Epilogue, Norm
from puna.kernels.step import Span
from tests.kernels.block_oracle import activate, assert_close, gated, matmul_bound, normalize
from tests.kernels.harness import Stage, record, room_for, same_bits, vector
from tests.kernels.oracle import random_rows, random_tensor, weights

COLUMNS = 512
TOKEN_COUNTS = [1, 2, 5, 8, 9, 41, 200]
STACK = [("Q4_K", 144), ("Q4_K", 48), ("Q8_0", 41)]
PAIR = [("Q4_K", 200), ("Q4_K", 200)]
CASES = {
    "no-norm": ("project", STACK, {"normed": False}),
    "bias": ("project", STACK, {"biased": True}),
    "bias-gelu": ("project", STACK, {"biased": True, "activation": "gelu", "normed": False}),
    "silu": ("project", PAIR[:1], {"activation": "silu"}),
    "sigmoid": ("project", PAIR[:1], {"activation": "sigmoid", "scale": 0.7}),
    "softcap": ("project", PAIR[:1], {"softcap": 3.0, "scale": 2.0, "biased": True}),
    "gated-gelu": ("gated", PAIR, {"activation": "gelu"}),
    "gated-bias": ("gated", PAIR, {"biased": True, "scale": 0.7, "normed": False}),
    "gated-clamped": (
        "gated",
        [("Q4_K", 200), ("Q8_0", 200)],
        {"biased": True, "activation": "clamped", "scale": 3.0},
    ),
    "accumulate-bias": ("accumulate", STACK, {"biased": True, "scale": 0.22}),
    "accumulate-scale": ("accumulate", PAIR[:1], {"scale": -1.5}),
    "float-bias-gelu": ("project", [("F16", 100)], {"biased": True, "activation": "gelu"}),
    "float-gated": ("gated", [("F16", 100)] * 2, {"biased": True, "activation": "gelu", "normed": False}),
    "float-router": ("project", [("F32", 8)], {"biased": True}),
}


def check(stage, operation, shapes, normed=True, biased=False, scale=1, activation=None, softcap=0):
    backend, rng = stage.backend, np.random.default_rng(0)
    parts = [random_tensor(name, rows, COLUMNS, seed) for seed, (name, rows) in enumerate(shapes)]
    matrix, rows = backend.load_matrix(parts, gated=operation == "gated"), sum(rows for _, rows in shapes)
    x, weight = random_rows(stage.live, COLUMNS), rng.uniform(0.5, 1.5, COLUMNS)
    bias = rng.standard_normal(rows) if biased else None
    epilogue, normed = (
        Epilogue(vector(backend, bias), scale, activation, softcap),
        normed and operation != "accumulate",
    )
    products = [(normalize(x, weight, 1e-5) if normed else x) @ weights(part).T for part in parts]
    y = np.stack(products, 2).reshape(len(x), -1) if operation == "gated" else np.hstack(products)
    y = (y + bias if biased else y) * scale
    if operation == "accumulate":
        residual = random_rows(len(x), rows, seed=2) * scale / 2
        out, y = stage.upload(residual), y + residual
        stage.ops.accumulate(out, stage.upload(x), matrix, epilogue)
    else:
        if operation == "gated":
            y = gated(activation, y[:, ::2], y[:, 1::2])
        elif activation or softcap:
            y = activate(activation, y) if activation else softcap * np.tanh(y / softcap)
        out, norm = stage.empty(y.shape[1]), Norm(vector(backend, weight), 1e-5) if normed else None
        stage.ops.project(out, stage.upload(x), norm, matrix, epilogue)
    assert_close(stage.run(out), y, matmul_bound(*parts))


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
@pytest.mark.parametrize("case", CASES)
def test_epilogues(backend, case, tokens):
    operation, shapes, options = CASES[case]
    check(Stage(backend, tokens), operation, shapes, **options)


@pytest.mark.parametrize("logits", [1, 5, 41])
@pytest.mark.parametrize("case", ["softcap", "gated-bias", "accumulate-bias"])
def test_after_a_select(backend, case, logits):
    operation, shapes, options = CASES[case]
    check(Stage(backend, 200, logits), operation, shapes, **options)


@pytest.mark.parametrize("tokens", [1, 5, 41])
@pytest.mark.parametrize("name", ["Q8_0", "F16"])
@pytest.mark.parametrize("operation", ["project", "accumulate"])
def test_views_leave_the_other_columns_alone(backend, operation, name, tokens):
    stage, part = Stage(backend, tokens), random_tensor(name, 48, 96)
    x, before = np.full((tokens, 256), np.nan, np.float32), random_rows(tokens, 128, seed=1) / 4
    x[:, 36:132] = inside = random_rows(tokens, 96)
    out, view, matrix = stage.upload(before), stage.upload(x).columns(36, 96), backend.load_matrix([part])
    if operation == "project":
        stage.ops.project(out.columns(16, 48), view, Norm(vector(backend, np.ones(96)), 1e-5), matrix)
        expected = normalize(inside, np.ones(96), 1e-5) @ weights(part).T
    else:
        stage.ops.accumulate(out.columns(16, 48), view, matrix)
        expected = before[:, 16:64] + inside @ weights(part).T
    actual = stage.run(out)
    assert_close(actual[:, 16:64], expected, matmul_bound(part))
    assert same_bits(actual[:, :16], before[:, :16])
    assert same_bits(actual[:, 64:], before[:, 64:])


@pytest.mark.parametrize("tokens", [1, 41])
@pytest.mark.parametrize(
    "options", [{"activation": "gelu"}, {"activation": "sigmoid"}, {"softcap": 30.0}], ids=str
)
def test_huge_products_saturate_and_nan_stays(backend, options, tokens):
    stage, bias = Stage(backend, tokens), np.tile([-1e15, -200, 200, 1e15, np.nan], 20)
    matrix, out = backend.load_matrix([random_tensor("F16", 100, COLUMNS)]), stage.empty(100)
    x = stage.upload(np.zeros((tokens, COLUMNS)))
    stage.ops.project(out, x, None, matrix, Epilogue(vector(backend, bias), **options))
    expected = 30 * np.tanh(bias / 30) if "softcap" in options else activate(options["activation"], bias)
    np.testing.assert_allclose(stage.run(out), np.tile(expected, (tokens, 1)), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["Q8_0", "F32"])
def test_embedding_by_position_stops_at_the_last_row(backend, name):
    table = random_tensor(name, 70, 96)
    step = [Span([3] * 5, 0, [0], 1), Span([4], 33, [1], 1), Span([5] * 9, 66, [2, 3], 1)]
    room = room_for(backend, step)
    out = backend.rows(room.tokens, 96)
    record(backend, room, "embed", out, backend.load_matrix([table]), True).replay(step)
    rows = [0, 1, 2, 3, 4, 33, 66, 67, 68, *[69] * 6]
    np.testing.assert_allclose(backend.read(out.first(15)), weights(table)[rows], rtol=1e-6)
