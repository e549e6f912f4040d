import numpy as np
import pytest

from puna.kernels.cpu import amx
from puna.kernels.cuda.product import FEW_TOKENS
from puna.kernels.formats import FORMATS
from puna.kernels.operands import Norm
from tests.kernels.harness import fill, prompt, record, room_for, same_bits, upload
from tests.kernels.oracle import nmse, random_rows, random_tensor, rms_norm, silu, weights

OPERATIONS = ["project", "gated", "accumulate"]
TOKEN_COUNTS = [1, 2, 3, 5, 8, 9, 17, 63, 129, 300]
EPSILON = 1e-5
BOUNDS = {"f16": 1e-5, "bf16": 5e-5, "int8": 2e-4}


class Product:
    """One recorded matmul, and what it should give."""

    def __init__(self, backend, operation, parts, tokens):
        self.backend, self.operation, self.parts = backend, operation, parts
        self.step = prompt([0] * tokens)
        room = room_for(backend, self.step)
        columns = parts[0].shape[1]
        rows = parts[0].shape[0] if operation == "gated" else sum(part.shape[0] for part in parts)
        self.x, self.out = backend.rows(room.tokens, columns), backend.rows(room.tokens, rows)
        self.norm_weight = np.random.default_rng(1).uniform(0.5, 1.5, (1, columns)).astype(np.float32)
        matrix = backend.load_matrix(parts, gated=operation == "gated")
        if operation == "accumulate":
            self.record = record(backend, room, "accumulate", self.out, self.x, matrix)
        else:
            norm = Norm(upload(backend, self.norm_weight), EPSILON)
            self.record = record(backend, room, "project", self.out, self.x, norm, matrix)

    def residual(self, x):
        return random_rows(len(x), self.out.width, seed=2) * np.abs(x[:, :1]) / 8

    def run(self, x):
        fill(self.backend, self.x, x)
        if self.operation == "accumulate":
            fill(self.backend, self.out, self.residual(x))
        self.record.replay(self.step)
        return self.backend.read(self.out.first(len(x)))

    def expected(self, x):
        if self.operation == "accumulate":
            return self.residual(x) + np.hstack([x @ weights(part).T for part in self.parts])
        products = [rms_norm(x, self.norm_weight, EPSILON) @ weights(part).T for part in self.parts]
        return silu(products[0]) * products[1] if self.operation == "gated" else np.hstack(products)

    @property
    def bound(self):
        """By the type of the activations."""
        if not any(part.format.quantized for part in self.parts):
            return BOUNDS["f16"]
        if self.backend.name == "CUDA":
            return BOUNDS[
                "f16" if self.backend.gpu.device.has_wgmma and self.x.count > FEW_TOKENS else "int8"
            ]
        return BOUNDS["bf16" if self.backend.isa.matrix_unit and self.x.count >= amx.TOKENS else "int8"]


def make(backend, operation, name, rows, columns, tokens):
    parts = [random_tensor(name, rows, columns, seed) for seed in range(2 if operation == "gated" else 1)]
    return Product(backend, operation, parts, tokens)


def check(product, x=None):
    if x is None:
        x = random_rows(len(product.step[0].tokens), product.x.width)
    actual, expected = product.run(x), product.expected(x)
    assert nmse(actual, expected) < product.bound
    # One wrong token could hide in the mean of hundreds.
    assert max(nmse(*pair) for pair in zip(actual, expected, strict=True)) < 10 * product.bound


def format_cases():
    """Each format at one token and at three other counts, so that every count meets several formats."""
    for index, name in enumerate(FORMATS):
        counts = [1, TOKEN_COUNTS[1 + index % 4], TOKEN_COUNTS[5 + index % 3], TOKEN_COUNTS[8 + index % 2]]
        for turn, tokens in enumerate(counts):
            yield name, tokens, OPERATIONS[(index + turn) % 3]


@pytest.mark.parametrize(("name", "tokens", "operation"), list(format_cases()))
def test_every_format(backend, name, tokens, operation):
    columns = 768 if FORMATS[name].block_weights > 64 else 576
    check(make(backend, operation, name, 331, columns, tokens))


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_token_count(backend, operation, tokens):
    check(make(backend, operation, "Q4_K", 400, 512, tokens))


@pytest.mark.parametrize("tokens", [1, 17, 129])
@pytest.mark.parametrize(
    ("operation", "name", "rows", "columns"),
    [
        # Less work than a card has SMs, or a processor threads.
        ("project", "Q8_0", 16, 32),
        ("accumulate", "Q4_K", 24, 256),
        ("accumulate", "F16", 7, 8),
        # Few tiles and long rows: stream-k shares each tile among many blocks.
        ("accumulate", "Q4_K", 136, 14336),
        ("gated", "Q8_0", 144, 4128),
        # A few more tiles than SMs: slices start and end inside tiles.
        ("project", "Q4_K", 17545, 768),
        # Ragged in rows and columns.
        ("gated", "Q8_0", 77, 96),
        ("accumulate", "Q8_0", 577, 1568),
        ("project", "F16", 129, 100),
        ("gated", "F16", 100, 333),
    ],
)
def test_awkward_shapes(backend, operation, name, rows, columns, tokens):
    check(make(backend, operation, name, rows, columns, tokens))


@pytest.mark.parametrize("tokens", [1, 5, 129])
@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        ("project", [("Q8_0", 576), ("Q8_0", 192), ("Q8_0", 192)]),
        ("project", [("Q4_K", 272), ("Q4_K", 48), ("Q6_K", 41)]),
        ("project", [("Q5_0", 16), ("F16", 80), ("Q2_K", 16)]),
        ("accumulate", [("Q4_K", 48), ("Q6_K", 100)]),
        ("gated", [("Q4_K", 200), ("Q6_K", 200)]),
        ("gated", [("BF16", 200), ("Q4_1", 200)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(name for name, _ in value),
)
def test_parts_in_mixed_formats(backend, operation, shapes, tokens):
    parts = [random_tensor(name, rows, 512, seed) for seed, (name, rows) in enumerate(shapes)]
    check(Product(backend, operation, parts, tokens))


@pytest.mark.parametrize("tokens", [1, 129])
@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "F16"])
@pytest.mark.parametrize("operation", ["project", "accumulate"])
@pytest.mark.parametrize("kind", ["huge", "outlier", "block", "tiny"])
def test_activations_outside_the_range_of_f16(backend, kind, operation, name, tokens):
    x = random_rows(tokens, 512)
    if kind == "outlier":
        x[::2, 77] = 1e5
    elif kind == "block":
        x[::2, 64:96] = 3000
    else:
        x[::2] *= 1e5 if kind == "huge" else 1e-6
    check(make(backend, operation, name, 400, 512, tokens), x)


@pytest.mark.parametrize("tokens", [1, 129])
@pytest.mark.parametrize("name", ["Q4_K", "F16"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_row_of_zeros_gives_zeros(backend, operation, name, tokens):
    x = random_rows(tokens, 512)
    x[-1] = 0
    assert not make(backend, operation, name, 400, 512, tokens).run(x)[-1].any()


@pytest.mark.parametrize("tokens", [1, 5, 129])
@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "F16"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_nan_fills_its_row_and_no_other(backend, operation, name, tokens):
    product = make(backend, operation, name, 400, 512, tokens)
    x = random_rows(tokens, 512)
    clean = product.run(x)
    x[tokens // 2, 301] = np.nan
    spoiled = product.run(x)
    assert np.isnan(spoiled[tokens // 2]).all()
    assert same_bits(np.delete(spoiled, tokens // 2, 0), np.delete(clean, tokens // 2, 0))


@pytest.mark.parametrize("tokens", [1, 17, 300])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_replays_are_equal_bit_for_bit(backend, operation, tokens):
    product = make(backend, operation, "Q4_K", 520, 4096, tokens)
    x = random_rows(tokens, 4096)
    first = product.run(x)
    product.run(random_rows(tokens, 4096, seed=5))
    assert np.isfinite(first).all()
    assert all(same_bits(product.run(x), first) for _ in range(4))


@pytest.mark.parametrize("tokens", [1, 5, 63])
def test_operations_in_one_record_see_each_others_results(backend, tokens):
    step = prompt([0] * tokens)
    room = room_for(backend, step)
    gate, up = (random_tensor("Q8_0", 1536, 576, seed) for seed in range(2))
    down = random_tensor("Q4_K", 576, 1536)
    widen, narrow = backend.load_matrix([gate, up], gated=True), backend.load_matrix([down])
    expected = random_rows(tokens, 576)
    x, hidden = upload(backend, expected, room.tokens), backend.rows(room.tokens, 1536)
    norm = Norm(upload(backend, np.full((1, 576), 0.5)), EPSILON)
    recorder = backend.recorder(room)
    for _ in range(3):
        recorder.project(hidden, x, norm, widen)
        recorder.accumulate(x, hidden, narrow)
        normed = rms_norm(expected, 0.5, EPSILON)
        expected = expected + (silu(normed @ weights(gate).T) * (normed @ weights(up).T)) @ weights(down).T
    recorder.finish().replay(step)
    assert nmse(backend.read(x.first(tokens)), expected) < 2e-4
