"""GGUF's quantizers and dequantizers on arrays. `gguf.dequantize` reads whatever they write."""

from itertools import cycle

import gguf
import ml_dtypes
import numpy as np
import pytest

from puna.errors import PunaError
from puna.kernels.cpu.compiler import Compiler, build_object, host_features
from puna.kernels.cpu.isa import ISAS, choose_isa
from puna.kernels.cpu.recoding import recode
from puna.kernels.cuda.device import KNOWN_DEVICES
from puna.kernels.cuda.recoding import dequantize_kernel, quantize_kernel
from puna.kernels.formats import FORMATS
from puna.kernels.formats.schemes import SCHEMES
from puna.kernels.quantizing import recoding
from puna.kernels.quantizing.blocks import dequantize, quantize
from tests.kernels.oracle import random_tensor, weights

VALUES = (np.random.default_rng(0).standard_t(6, (48, 768)) * 0.02).astype(np.float32)
IMPORTANCE = np.random.default_rng(1).lognormal(0, 2, 768).astype(np.float32)
LLAMA_QUANTIZE = {
    "Q4_0": (1.045e-02, 6.432e-03),
    "Q4_1": (7.657e-03, 2.880e-03),
    "Q5_0": (2.604e-03, 1.656e-03),
    "Q5_1": (1.776e-03, 6.815e-04),
    "Q8_0": (4.116e-05, 4.169e-05),
    "Q2_K": (1.048e-01, 3.413e-02),
    "Q3_K": (2.965e-02, 1.586e-02),
    "Q4_K": (6.458e-03, 3.138e-03),
    "Q5_K": (1.667e-03, 9.467e-04),
    "Q6_K": (4.247e-04, 2.467e-04),
    "IQ4_NL": (7.328e-03, 4.265e-03),
    "IQ4_XS": (7.464e-03, 4.448e-03),
    "MXFP4": (1.531e-02, 1.557e-02),
}
"""The `error` of ggml 0.25.3 on VALUES, without and with IMPORTANCE."""
READABLE = [name for name, format in FORMATS.items() if format.quantized and format.in_gguf]
DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


@pytest.fixture
def on(xp):
    """Calls a function with its first argument on the device, and brings the result back."""
    if xp is np:
        return lambda function, *arguments: function(*arguments)
    return lambda function, array, *rest: function(xp.asarray(array), *rest).get()


def read(blocks, name):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def error(blocks, name, values=VALUES, importance=1.0):
    return (importance * (read(blocks, name) - values) ** 2).sum() / (importance * values**2).sum()


@pytest.mark.parametrize("name", SCHEMES)
def test_error_is_no_higher_than_llama_quantizes(on, name):
    plain, weighted = LLAMA_QUANTIZE[name]
    assert error(on(quantize, VALUES, name), name) <= plain
    assert error(on(quantize, VALUES, name, IMPORTANCE), name, importance=IMPORTANCE) <= weighted


@pytest.mark.parametrize("name", SCHEMES)
def test_awkward_rows(on, name):
    values = VALUES[:7, :256].copy()
    values[0], values[1], values[2] = 0, 0.5, -0.25
    values[3], values[4] = np.abs(values[3]), values[4] * 1e-30
    values[5, 9] = 300
    for importance in None, np.zeros(256), np.arange(256) == 9:
        result = read(on(quantize, values, name, importance), name)
        assert not result[0].any() and np.abs(result[4]).max() < 1e-29
        np.testing.assert_allclose(result[1:3], values[1:3], rtol=0.02)
        assert result[5, 9] == pytest.approx(300, rel=0.15 if name == "MXFP4" else 0.02)
        assert np.square(result[3] - values[3]).sum() < 0.3 * np.square(values[3]).sum()


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q8_0", "MXFP4"])
def test_weights_that_were_trained_on_the_formats_levels_lose_nothing(on, name):
    exact = read(gguf.quantize(VALUES, gguf.GGMLQuantizationType[name]), name)
    assert np.array_equal(read(on(quantize, exact, name), name), exact)


def test_q8_0_leaves_out_the_code_that_other_engines_cannot_negate(on):
    codes = on(quantize, VALUES, "Q8_0", IMPORTANCE).reshape(-1, 34)[:, 2:].view(np.int8)
    assert codes.min() == -127


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_and_any_rank(on, dtype):
    values = VALUES[:6, :96].astype(dtype).reshape(2, 3, 96)
    expected = on(quantize, values.astype(np.float32).reshape(6, 96), "Q4_0")
    assert np.array_equal(on(quantize, values, "q4_0"), expected.reshape(2, 3, 54))


def test_pieces_threads_and_strides_change_nothing(monkeypatch):
    whole = quantize(VALUES, "Q4_K", IMPORTANCE)
    monkeypatch.setattr(recoding, "_CPU_PIECE_WEIGHTS", 7 * 768)
    assert np.array_equal(quantize(np.asfortranarray(VALUES), "Q4_K", IMPORTANCE, threads=3), whole)
    assert np.array_equal(dequantize(whole[::2], "Q4_K", threads=3), read(whole[::2], "Q4_K"))


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K", "MXFP4"])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
def test_values_that_cannot_be_held_are_refused(on, name, value):
    values = VALUES[:3].copy()
    values[2, 700] = value
    with pytest.raises(PunaError, match=f"not finite, or is too large for {name}"):
        on(quantize, values, name)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (quantize, (VALUES[:, :96], "Q4_K"), "rows of a multiple of 256"),
        (quantize, (VALUES[:0], "Q4_K"), "rows of a multiple of 256"),
        (quantize, (VALUES, "IQ2_S"), "'IQ2_S' is not one of Q4_0"),
        (quantize, (VALUES.astype(np.float64), "Q4_0"), "not float64"),
        (quantize, (VALUES, "Q4_0", -IMPORTANCE), "768 finite numbers"),
        (quantize, (VALUES, "Q4_0", IMPORTANCE[1:]), "768 finite numbers"),
        (dequantize, (np.zeros(19, np.uint8), "Q4_0"), "multiple of 18 uint8"),
        (dequantize, (np.zeros(18, np.float32), "Q4_0"), "multiple of 18 uint8"),
    ],
)
def test_bad_arguments(function, arguments, cause):
    with pytest.raises(PunaError, match=cause):
        function(*arguments)


@pytest.mark.parametrize(("name", "dtype"), list(zip(READABLE, cycle(DTYPES.values()))))
def test_dequantize(on, name, dtype):
    tensor = random_tensor(name, 203, 3 * FORMATS[name].block_weights)
    result, expected = on(dequantize, tensor.data.reshape(203, -1), name, dtype), weights(tensor)
    assert result.dtype == dtype
    assert np.array_equal(result, expected.astype(np.float32).astype(dtype))


@pytest.mark.parametrize("name", ["Q5_1", "IQ4_NL"])
def test_the_generic_form_is_as_good(monkeypatch, name):
    expected = error(quantize(VALUES, name), name)
    generic = Compiler(choose_isa(host_features(), "generic"))
    monkeypatch.setattr(recoding, "_compiler", lambda: generic)
    assert error(quantize(VALUES, name), name) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("isa", "triple"), [("avx512-vnni", "x86_64-linux"), ("arm-dotprod", "aarch64-linux")]
)
def test_other_processors_compile(isa, triple):
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    assert b"it" in build_object(triple, ISAS[isa], "it", recode, FORMATS["BF16"], FORMATS["Q4_1"], True)


@pytest.mark.parametrize(("index", "name"), list(enumerate(["Q5_1", "Q3_K", "IQ4_XS", "MXFP4", "IQ2_S"])))
def test_nvrtc_compiles_each_kind_of_format(index, name):
    compiler = pytest.importorskip("puna.kernels.cuda.compiler", reason="needs NVRTC")
    device = KNOWN_DEVICES[["RTX 2060", "H100"][index % 2]]
    floats, format = FORMATS[list(DTYPES)[index % 3]], FORMATS[name]
    kernels = [dequantize_kernel(format, floats, 1, device)]
    if name in SCHEMES:
        kernels.append(quantize_kernel(floats, format, index % 4 < 2, 1, device))
    for kernel in kernels:
        assert compiler.compile_program(kernel.program, device.arch).startswith(b"\x7fELF")
