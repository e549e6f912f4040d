"""FP8, dynamic scaling and HQQ on arrays, and the tensors that are assembled from them."""

from contextlib import closing
from dataclasses import replace
from itertools import product

import ml_dtypes
import numpy as np
import pytest

from puna.errors import PunaError
from puna.kernels.cpu.backend import CpuBackend
from puna.kernels.cuda import scaled_plan
from puna.kernels.cuda.device import KNOWN_DEVICES
from puna.kernels.formats import FORMATS, scaled
from puna.kernels.quantizing import arrays
from puna.kernels.quantizing.arrays import on_host
from puna.kernels.quantizing.assembly import hqq_tensor, scaled_tensor
from puna.kernels.quantizing.hqq import Hqq, dequantize_hqq, quantize_hqq
from puna.kernels.quantizing.scaling import Scaled, dequantize_scaled, quantize_dynamic, quantize_fp8
from tests.kernels.oracle import nmse, random_scaled, weights
from tests.kernels.test_matmul import Product, check

FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
CODES = {"e4m3": ml_dtypes.float8_e4m3fn, "e4m3fnuz": ml_dtypes.float8_e4m3fnuz, "int8": np.int8}
LIMITS = {"e4m3": (448, 1 / 448 / 512), "e4m3fnuz": (224, 1 / 224 / 512), "int8": (127, np.finfo("f4").eps)}
VALUES = (np.random.default_rng(0).standard_t(6, (200, 576)) * 0.02).astype(np.float32)
HQQ_PACKAGE = {8: 3.5651e-05, 4: 1.0469e-02, 3: 4.7221e-02, 2: 2.4888e-01, 1: 9.7132e-01}
"""The NMSE of hqq 0.2.8 on VALUES, in groups of 64 along axis 1, from scripts/compare-hqq."""


@pytest.fixture
def put(xp):
    """Copies an array to the device. bf16 goes to a GPU as its bits."""
    return lambda x: xp.array(x.view(np.uint16) if xp is not np and x.dtype == ml_dtypes.bfloat16 else x)


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(arrays, "_HOST_BAND", 5000)


def spread(scales, block, shape):
    return scales[np.arange(shape[0]) // block[0]][:, np.arange(shape[1]) // block[1]]


def assert_scaled(result, x, block, kind, least):
    """Bit for bit what ml_dtypes makes of it."""
    x, largest = x.astype(np.float32), LIMITS[kind][0]
    peaks = np.abs(x)
    for axis in 0, 1:
        peaks = np.maximum.reduceat(peaks, range(0, x.shape[axis], block[axis]), axis)
    scales = np.maximum(peaks / np.float32(largest), np.float32(least))
    steps = np.clip(x / spread(scales, block, x.shape), -largest, largest)
    codes = (np.rint(steps) if kind == "int8" else steps).astype(CODES[kind])
    np.testing.assert_array_equal(on_host(result.scales), scales)
    np.testing.assert_array_equal(on_host(result.codes).view(np.uint8), codes.view(np.uint8))


def packed_by_the_book(codes, bits):
    slabs = 10 if bits == 3 else 8 // bits
    padded = np.pad(codes.astype(np.int64), ((0, -len(codes) % slabs), (0, 0)))
    cells = sum(slab << bits * (slabs - 1 - j) for j, slab in enumerate(np.split(padded, slabs)))
    return cells.astype(np.int32 if bits == 3 else np.uint8)


def random_hqq(shape, bits, group, axis, dtype=np.float16):
    """And its weights."""
    rng, count = np.random.default_rng(bits), shape[0] * shape[1] // group
    codes = rng.integers(2**bits, size=(count, group) if axis else (group, count))
    lines = rng.uniform(0.3, 0.7, (2, count, 1) if axis else (2, 1, count))
    scale, zero = (lines[0] * 0.2 / 2**bits).astype(dtype), (lines[1] * 2**bits).astype(dtype)
    values = (codes.astype(np.float32) - zero.astype(np.float32)) * scale.astype(np.float32)
    return Hqq(packed_by_the_book(codes, bits), scale, zero, shape, bits, group, axis), values.reshape(shape)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("block", [(128, 128), (1, 32), (64, 1), (7, 13), (40, 20), (150, 300), (1000, 1000)])
def test_fp8_in_blocks_with_partial_edges_and_a_row_stride(put, block, dtype):
    wide = VALUES.astype(FLOATS[dtype])
    wide[:128, :136] = 0
    result = quantize_fp8(put(wide)[:, 8:-8], block)
    assert_scaled(result, wide[:, 8:-8], block, "e4m3", 1e-12)
    codes, scales = on_host(result.codes), on_host(result.scales)
    expected = codes.view(CODES["e4m3"]).astype(np.float32) * spread(scales, block, codes.shape)
    restored = on_host(dequantize_scaled(result, dtype)).view(FLOATS[dtype])
    np.testing.assert_array_equal(restored, expected.astype(FLOATS[dtype]))


def test_blocks_wider_than_a_gpus_threads_can_hold(put):
    x = VALUES.reshape(1, -1)
    for width in 40960, x.size:
        assert_scaled(quantize_fp8(put(x), (1, width)), x, (1, width), "e4m3", 1e-12)


def test_any_strides_and_alignment(put):
    for view in lambda x: x[::2, 1:130], lambda x: x.T, lambda x: x[::-1, ::3]:
        result = quantize_fp8(view(put(VALUES)), (16, 16))
        assert_scaled(result, view(VALUES), (16, 16), "e4m3", 1e-12)
    whole = quantize_dynamic(put(VALUES), "int8")
    part = dequantize_scaled(whole._replace(codes=whole.codes[:, 3:99]))
    np.testing.assert_array_equal(on_host(part), on_host(dequantize_scaled(whole))[:, 3:99])


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.parametrize(("per", "block"), [("tensor", (200, 576)), ("token", (1, 576)), (128, (1, 128))])
def test_dynamic_scaling(put, per, block, kind):
    x = VALUES * np.float32(2.0) ** np.linspace(-30, 20, 200, dtype=np.float32)[:, None]
    x[5] = 0
    assert_scaled(quantize_dynamic(put(x), kind, per), x, block, kind, LIMITS[kind][1])


@pytest.mark.parametrize("kind", CODES)
def test_every_half_rounds_to_the_nearest_code(put, kind):
    """With ties, subnormals and both zeros, under a scale of 1."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(64, -1)
    x = np.where(np.abs(halves) <= LIMITS[kind][0], halves, 0)
    x[:, 1] = LIMITS[kind][0]
    assert_scaled(quantize_dynamic(put(x), kind), x, (1, 1024), kind, 0)


@pytest.mark.parametrize("kind", CODES)
def test_every_code_has_its_value(put, kind):
    codes = np.arange(256, dtype=np.uint8).reshape(16, 16)
    values = dequantize_scaled(Scaled(put(codes), put(np.float32([[0.5]])), (16, 16), kind))
    np.testing.assert_array_equal(on_host(values), codes.view(CODES[kind]).astype(np.float32) / 2)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_spoils_its_block_and_no_other(put, bad):
    x = VALUES.copy()
    x[130, 300] = bad
    finite = np.isfinite(on_host(dequantize_scaled(quantize_fp8(put(x)))))
    assert not finite[128:, 256:384].any() and (~finite).sum() == 72 * 128


@pytest.mark.parametrize(("bits", "axis"), list(product(HQQ_PACKAGE, (0, 1))))
def test_hqq_dequantizes(put, bits, axis):
    names = list(FLOATS)
    dtype, line = names[(bits + axis) % 3], FLOATS[names[bits % 3]]
    for shape, group in ((88, 96), 64), ((24, 35), 7 if axis else 24):
        matrix, values = random_hqq(shape, bits, group, axis, line)
        restored = dequantize_hqq(Hqq(*map(put, matrix[:3]), *matrix[3:]), dtype)
        np.testing.assert_array_equal(on_host(restored).view(FLOATS[dtype]), values.astype(FLOATS[dtype]))


@pytest.mark.parametrize(("bits", "axis"), list(product(HQQ_PACKAGE, (0, 1))))
def test_hqq_packs_the_nearest_codes(put, bits, axis):
    matrix = quantize_hqq(put(VALUES[:88]), bits, 64, axis)
    packed, scale, zero = map(on_host, matrix[:3])
    groups = VALUES[:88].reshape((-1, 64) if axis else (64, -1))
    codes = np.clip(np.rint(groups / scale + zero), 0, 2**bits - 1)
    np.testing.assert_array_equal(packed, packed_by_the_book(codes, bits), strict=True)


@pytest.mark.parametrize("bits", HQQ_PACKAGE)
def test_hqq_is_as_good_as_its_package(put, bits):
    optimized, plain = (quantize_hqq(put(VALUES), bits, optimize=optimize) for optimize in (True, False))
    error, plain_error = (nmse(on_host(dequantize_hqq(m)), VALUES) for m in (optimized, plain))
    assert error < min(1.02 * HQQ_PACKAGE[bits], plain_error)


@pytest.mark.parametrize(("bits", "size"), [(4, 1), (2, 10)], ids=["nothing shrinks", "some groups shrink"])
def test_hqq_finds_what_all_twenty_rounds_would(put, bits, size):
    matrix = quantize_hqq(put(VALUES * size), bits, dtype="f32")
    groups, scale = (VALUES * size).reshape(-1, 64).astype(np.float64), on_host(matrix.scale)
    zero, least = -groups.min(axis=1, keepdims=True) / scale, np.inf
    for beta in 10 * 1.01 ** np.arange(20):
        codes = np.clip(np.rint(groups / scale + zero), 0, 2**bits - 1)
        errors = groups - (codes - zero) * scale
        least = np.minimum(least, np.abs(errors).sum(axis=1))
        shrunk = np.sign(errors) * np.maximum(np.abs(errors) - (np.abs(errors) + 1e-30) ** -0.3 / beta, 0)
        zero = (codes - (groups - shrunk) / scale).mean(axis=1, keepdims=True)
    found = np.abs(on_host(dequantize_hqq(matrix)) - VALUES * size).sum()
    assert found == pytest.approx(least.sum(), rel=1e-4)


def test_a_dtype_gives_that_dtype():
    assert dequantize_scaled(quantize_fp8(VALUES[:2]), ml_dtypes.bfloat16).dtype == ml_dtypes.bfloat16


def test_hqq_keeps_constant_groups(put):
    x = np.float32([0, 1e-3, -0.5, 7, 300])[:, None].repeat(64, axis=1)
    np.testing.assert_allclose(on_host(dequantize_hqq(quantize_hqq(put(x)))), x, rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: quantize_fp8(VALUES[0]), "expected a matrix"),
        (lambda: quantize_fp8(VALUES.astype(np.float64)), "not float64"),
        (lambda: quantize_fp8(VALUES.astype(">f4")), "not >f4"),
        (lambda: quantize_fp8(VALUES, (0, 128)), "positive whole numbers"),
        (lambda: quantize_dynamic(VALUES, "int4"), "the choices are"),
        (lambda: quantize_dynamic(VALUES, per="row"), "positive whole numbers"),
        (lambda: dequantize_scaled(quantize_fp8(VALUES)._replace(block=(64, 64))), "a scale for each block"),
        (lambda: quantize_hqq(VALUES, 5), "not 5 bits"),
        (lambda: quantize_hqq(VALUES, group=7), "do not divide"),
        (lambda: dequantize_hqq(quantize_hqq(VALUES[:8])._replace(bits=2)), "packed codes should be"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(PunaError, match=cause):
        call()


@pytest.mark.parametrize(
    ("name", "block", "columns", "held"),
    [
        ("FP8", (128, 128), 512, 128),
        ("FP8", (128, 128), 576, 64),
        ("FP8", (1, 32), 576, 32),
        ("FP8", (200, 96), 96, 32),
        ("INT8", (1, 576), 576, 64),
        ("FP8", (16, 16), 576, 1),
        ("INT8", (1, 100), 100, 1),
    ],
)
def test_blocks_of_any_size_become_a_tensor(name, block, columns, held):
    stack = VALUES[:, :columns], VALUES[::-1, :columns]
    parts = [quantize_fp8(x, block) if name == "FP8" else quantize_dynamic(x, "int8") for x in stack]
    codes, scales = (np.stack([part[field] for part in parts]) for field in (0, 1))
    tensor = scaled_tensor(name, codes, scales, block, "w")
    assert (tensor.shape, tensor.format.block_weights) == ((2, 200, columns), held)
    expected = np.vstack([dequantize_scaled(part) for part in parts])
    assert nmse(weights(replace(tensor, shape=expected.shape)), expected) < (1e-7 if held == 1 else 1e-14)


@pytest.mark.parametrize("bits", HQQ_PACKAGE)
@pytest.mark.parametrize(("group", "axis", "held"), [(128, 1, 64), (96, 1, 32), (16, 1, 1), (64, 0, 1)])
def test_any_hqq_matrix_becomes_a_tensor(bits, group, axis, held):
    matrix, values = random_hqq((264, 192), bits, group, axis, ml_dtypes.bfloat16)
    tensor = hqq_tensor(matrix, "w")
    assert tensor.format.block_weights == held
    assert nmse(weights(tensor), values) < (1e-7 if held == 1 else 1e-14)


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if not format.in_gguf])
def test_blocks_decode_on_the_host(name):
    tensor = random_scaled(FORMATS[name], 5, 256, np.random.default_rng(0))
    np.testing.assert_allclose(scaled.decode(tensor.format, tensor.data), weights(tensor).ravel(), rtol=1e-6)


@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.parametrize(("name", "width"), [("FP8", 32), ("INT8", 64), ("HQQ3", 32)])
def test_narrow_blocks_with_tiny_scales_multiply(backend, name, width, tokens):
    """As f16, the scales of FP8 and INT8 here would be subnormal."""
    tensor = random_scaled(
        scaled.fitted(FORMATS[name], width, width), 40, 576, np.random.default_rng(0), 1e-4
    )
    check(Product(backend, "project", [tensor], tokens))


@pytest.mark.parametrize("name", ["FP8", "HQQ8"])
def test_the_generic_processor_multiplies_what_was_never_repacked(name):
    with closing(CpuBackend(threads=1, poison=True, isa="generic", repack_bytes=0)) as backend:
        tensor = random_scaled(FORMATS[name], 21, 128, np.random.default_rng(0))
        check(Product(backend, "accumulate", [tensor], 1))
        assert nmse(backend.dequantize(backend.load_matrix([tensor])), weights(tensor)) < 1e-14


@pytest.mark.parametrize("device", ["RTX 2060", "H100"])
def test_the_kernels_compile(device):
    compiler, device = pytest.importorskip("puna.kernels.cuda.compiler"), KNOWN_DEVICES[device]
    kernels = (
        scaled_plan.plan_quantize(device, "BF16", 8, 1, (128, 128), "e4m3", 1e-12),
        scaled_plan.plan_dequantize(device, "BF16", 8, (8, 8), (1, 128), "int8"),
        scaled_plan.plan_hqq(device, ("F32", "F16"), 4, (8, 64), 3, 10, 0),
    )
    assert all(compiler.compile_program(k.program, device.arch).startswith(b"\x7fELF") for k in kernels)
