"""Checkpoints as other tools write them, made here with ml_dtypes."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from puna.errors import PunaError
from puna.kernels.formats import Tensor
from puna.models.checkpoints.safetensors_file import DTYPES
from puna.models.checkpoints.scaled import logical_tensors
from puna.models.source import Fields
from tests.kernels.oracle import nmse, weights
from tests.kernels.test_scaled import random_hqq, spread

NAMES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int8": "I8",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}
VALUES = np.random.default_rng(0).normal(0, 30, (136, 320)).clip(-127, 127)
FP8, INT8 = VALUES.astype(ml_dtypes.float8_e4m3fn), VALUES.astype(np.int8)
BLOCKWISE = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
GRID = np.ones((2, 3), np.float32)


def compressed(format, **scheme):
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"g": {"weights": scheme}},
    }


def read(settings, nested=False, **arrays):
    """The one matrix of a layer with these tensors."""
    config = {"quantization_config": settings}
    stored = {
        f"x.{key}": Tensor(DTYPES[NAMES[x.dtype.name]], x.shape, np.ravel(x).view(np.uint8))
        for key, x in arrays.items()
    }
    tensors = logical_tensors(
        Fields(Path("m/config.json"), {"text_config": config} if nested else config), stored
    )
    assert list(tensors) == ["x.weight"]
    return weights(tensors["x.weight"])


def hqq_layer(matrix, **changes):
    packing = f"{matrix.bits}bit_{32 if matrix.bits == 3 else 'u8'}"
    return {
        "W_q": matrix.packed,
        "scale": matrix.scale,
        "zero": matrix.zero,
        "shape": np.int64(matrix.shape),
        "axis": np.int32(matrix.axis),
        "packing": np.uint8(list(packing.encode())),
        "quant_zero": np.uint8(0),
    } | changes


@pytest.mark.parametrize(
    ("settings", "codes", "key", "dtype", "shape", "block"),
    [
        (BLOCKWISE, FP8, "weight_scale_inv", np.float32, (2, 3), (128, 128)),
        (BLOCKWISE, FP8, "weight_scale_inv", ml_dtypes.bfloat16, (2, 3), (128, 128)),
        (BLOCKWISE, FP8, "weight_scale_inv", ml_dtypes.float8_e8m0fnu, (2, 3), (128, 128)),
        (
            {"quant_method": "fp8", "weight_block_size": None},
            FP8,
            "weight_scale_inv",
            np.float32,
            (),
            (136, 320),
        ),
        ({"quant_method": "fp8"}, FP8, "weight_scale", np.float32, (1,), (136, 320)),
        ({"quant_method": "fbgemm_fp8"}, FP8, "weight_scale", np.float32, (136, 1), (1, 320)),
        (
            compressed("float-quantized", block_structure=[64, 96]),
            FP8,
            "weight_scale",
            "f2",
            (3, 4),
            (64, 96),
        ),
        (compressed("int-quantized"), INT8, "weight_scale", ml_dtypes.bfloat16, (136, 1), (1, 320)),
        (compressed("int-quantized", group_size=64), INT8, "weight_scale", np.float32, (136, 5), (1, 64)),
    ],
)
def test_published_layouts(settings, codes, key, dtype, shape, block):
    scales = np.asarray(np.random.default_rng(1).uniform(1e-4, 1e-3, shape)).astype(dtype)
    expected = codes.astype(float) * spread(np.atleast_2d(scales.astype(float)), block, codes.shape)
    actual = read(settings, nested=not shape, weight=codes, input_scale=np.float32(2), **{key: scales})
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("group", [16, 320])
def test_int8_packed_four_to_a_word(group):
    words = (INT8.astype(np.int64) + 128).reshape(136, -1, 4) @ 256 ** np.arange(4)
    layer = {"weight_shape": np.int64(INT8.shape), "weight_scale": np.full((136, 320 // group), 0.25, "f2")}
    settings = compressed("pack-quantized", num_bits=8, group_size=group)
    np.testing.assert_array_equal(read(settings, weight_packed=words.astype(np.int32), **layer), INT8 / 4)


def test_a_stack_of_experts_has_a_stack_of_scales():
    scales = np.float32([GRID, GRID / 2])
    stack = read(BLOCKWISE, weight=np.stack([FP8, FP8]), weight_scale_inv=scales)
    np.testing.assert_array_equal(stack, [FP8.astype(float), FP8.astype(float) / 2])


@pytest.mark.parametrize(("bits", "axis"), [(8, 1), (4, 1), (3, 1), (2, 0), (1, 1)])
def test_hqq_even_with_its_codes_labelled_as_floats(bits, axis):
    matrix, values = random_hqq((24, 128), bits, 64, axis, np.float32)
    for codes in matrix.packed, matrix.packed.view(np.float16):
        assert nmse(read({"quant_method": "hqq"}, **hqq_layer(matrix, W_q=codes)), values) < 1e-6


@pytest.mark.parametrize(
    ("settings", "arrays", "cause"),
    [
        ({"quant_method": "awq"}, {}, "quant_method 'awq' is not supported"),
        (BLOCKWISE | {"expert_dtype": "fp4"}, {}, "expert_dtype 'fp4'"),
        (compressed("marlin-24"), {}, "format 'marlin-24'"),
        (compressed("pack-quantized", num_bits=4), {}, "4-bit weights"),
        (compressed("pack-quantized"), {"weight_packed": INT8.view(np.int32)}, "not as four codes"),
        (compressed("int-quantized") | {"transform_config": {"a": 1}}, {}, "rotated weights"),
        ("fp8", {}, "should be a JSON object"),
        (None, {"weight": FP8}, "has no quantization_config"),
        (BLOCKWISE, {"weight": FP8}, "has no scales"),
        (BLOCKWISE, {"weight": FP8.view(ml_dtypes.float8_e5m2)}, "F8_E5M2, which is not supported"),
        (BLOCKWISE, {"weight": INT8, "weight_scale_inv": GRID}, "packed FP4"),
        (BLOCKWISE, {"weight": FP8, "weight_scale_inv": GRID.T}, "fit no block"),
        (BLOCKWISE, {"weight": FP8, "weight_scale_inv": GRID * np.inf}, "'x.weight' holds NaN or infinity"),
        (BLOCKWISE, {"weight": (VALUES * 9).astype(FP8.dtype), "weight_scale_inv": GRID}, "holds NaN"),
        (compressed("int-quantized"), {"weight": INT8, "weight_zero_point": np.int8(3)}, "zero points"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(settings, arrays, cause):
    with pytest.raises(PunaError, match=cause):
        read(settings, **arrays)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quant_zero": np.uint8(1)}, "quantized scales"),
        ({"packing": np.uint8([55])}, "packing '7'"),
        ({"shape": np.int64([24, 256])}, "W_q is not the size"),
        ({"shape": np.int64([24])}, "shape is missing or damaged"),
        ({"axis": np.int32(0)}, "should have one type, and shape"),
        ({"zero": np.full((48, 1), 1e6, np.float32)}, "too large for f16"),
    ],
)
def test_a_damaged_hqq_layer_is_named(change, cause):
    matrix, _ = random_hqq((24, 128), 4, 64, 1, np.float32)
    with pytest.raises(PunaError, match=f"HQQ layer 'x'.*{cause}"):
        read({"quant_method": "hqq"}, **hqq_layer(matrix, **change))
