"""The shared kernel tests run on the preferred instruction set. These force each of the others."""

from contextlib import closing
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

from puna.errors import PunaError
from puna.kernels.cpu import delta_net
from puna.kernels.cpu.activations import prepare
from puna.kernels.cpu.attention import Heads, append, attend
from puna.kernels.cpu.backend import CpuBackend
from puna.kernels.cpu.blend import Recipe, blend
from puna.kernels.cpu.builder import F32, I16, I32, FloatRows, Table
from puna.kernels.cpu.compiler import Compiler, build_object, host_features
from puna.kernels.cpu.elementary import exp2, log
from puna.kernels.cpu.experts import choose
from puna.kernels.cpu.isa import ISAS, MatrixUnit, choose_isa
from puna.kernels.cpu.matmul import multiply
from puna.kernels.cpu.pool import work
from puna.kernels.cpu.tiles import choose_tile
from puna.kernels.formats import FORMATS, Tensor
from puna.kernels.operands import Recurrence
from puna.kernels.quantizing import recoding
from puna.kernels.quantizing.blocks import quantize
from tests.kernels import test_blend, test_blocks, test_sampling
from tests.kernels.harness import Stage
from tests.kernels.oracle import random_tensor, weights
from tests.kernels.test_attention import Layer, geometry
from tests.kernels.test_delta_net import Net
from tests.kernels.test_experts import Mixture, Shape
from tests.kernels.test_matmul import Product, check, make


class ImitatedMatrixUnit(MatrixUnit):
    """AMX's instructions as loops, so that any processor can check the kernel around them."""

    def __init__(self, b):
        self.b, self.registers = b, [b.array(I32[16], 16) for _ in range(8)]

    def zero(self, register):
        with self.b.loop(0, 16) as row:
            self.registers[register][row] = self.b.constant(I32[16], 0)

    def load(self, register, start, stride_bytes):
        with self.b.loop(0, 16) as row:
            self.registers[register][row] = Table(start.view(I32), stride_bytes)[row].load(16)

    def store(self, register, start, stride_bytes):
        with self.b.loop(0, 16) as row:
            Table(start.view(I32), stride_bytes)[row].store(self.registers[register][row])

    def multiply_add(self, sums, left, right):
        with self.b.loop(0, 16) as m, self.b.loop(0, 16) as k:
            x, w = self.registers[left].view(I32)[m * 16 + k], self.registers[right][k]
            for shift in 0, 16:
                products = (w >> shift << 16).view(F32) * (x >> shift << 16).view(F32)
                self.registers[sums].view(F32[16])[m] += products

    def release(self):
        pass


IMITATION = replace(ISAS["generic"], name="imitation", lanes=16, registers=32, matrix_unit=ImitatedMatrixUnit)
"""The shapes of AVX-512 and AMX, in instructions that every processor has."""


@pytest.fixture(scope="module", params=[*ISAS, IMITATION.name])
def forced(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ISAS, IMITATION.name, IMITATION)
        try:
            backend = CpuBackend(threads=2, poison=True, isa=request.param)
        except PunaError as error:
            pytest.skip(str(error))
    yield backend
    backend.close()


@pytest.mark.parametrize(
    ("name", "tokens", "operation"),
    [
        ("Q8_0", 1, "gated"),
        ("Q8_0", 41, "project"),
        ("Q4_0", 2, "accumulate"),
        ("Q5_1", 11, "gated"),
        ("Q6_K", 9, "accumulate"),
        ("Q4_K", 70, "gated"),
        ("Q3_K", 33, "project"),
        ("IQ4_NL", 1, "project"),
        ("MXFP4", 33, "accumulate"),
        ("IQ2_XS", 35, "project"),
        ("F16", 1, "project"),
        ("BF16", 13, "gated"),
        ("BF16", 37, "project"),
        ("FP8", 20, "project"),
        ("HQQ3", 2, "project"),
    ],
)
def test_matmul(forced, name, tokens, operation):
    check(make(forced, operation, name, 211, 512, tokens))


@pytest.mark.parametrize("name", ["MXFP4", "NVFP4"])
def test_every_one_byte_scale(forced, name):
    format = FORMATS[name]
    blocks = random_tensor(name, 250, format.block_weights).data.reshape(250, -1).copy()
    blocks[:, 0] = np.arange(250)  # MXFP4's largest overflow an f32
    tensor = Tensor(format, (250, format.block_weights), blocks.ravel())
    np.testing.assert_array_equal(forced.dequantize(forced.load_matrix([tensor])), weights(tensor))


@pytest.mark.parametrize(("name", "tokens"), [("IQ1_M", 9), ("Q2_0", 1), ("MXFP4", 1), ("FP8", 20)])
def test_weights_left_in_their_file_are_reordered_at_each_use(name, tokens):
    with closing(CpuBackend(threads=2, poison=True, repack_bytes=0)) as backend:
        product = make(backend, "project", name, 43, 512, tokens)
        check(product)
        matrix = backend.load_matrix(product.parts)
        assert matrix.parts[0].mapped
        np.testing.assert_allclose(backend.dequantize(matrix), weights(product.parts[0]), rtol=1e-6)


@pytest.mark.parametrize("byte", [0x7F, 0x80, 0xFF])
@pytest.mark.parametrize(("name", "codes_from"), [("Q8_0", 2), ("Q5_1", 4)])
def test_extreme_codes_do_not_saturate(forced, name, codes_from, byte):
    blocks = random_tensor(name, 32, 64).data.reshape(64, -1).copy()
    blocks[:, codes_from:] = byte
    extreme = Product(forced, "accumulate", [Tensor(FORMATS[name], (32, 64), blocks.ravel())], 7)
    check(extreme, np.float32([[1], [-1], [2], [-2], [3], [-3], [4]]).repeat(64, axis=1))


def test_attention(forced):
    layer = Layer(forced, geometry(8, 2, 80))
    for count in 600, 1, 3:
        layer.check(a=count)


def test_blend_experts_and_delta_net(forced):
    test_blend.check(Stage(forced, 9), **test_blend.CASES["all"])
    experts = Mixture(forced, Shape(8, 2, 64, 32, ("Q4_0",) * 3, "clamped", biased=True), 80)
    runs = np.repeat(range(1, 8), [1, 2, 5, 11, 20, 33, 8])  # for several lists; all use expert 0 too
    experts.check(np.eye(8)[runs] + np.eye(8)[0])
    net = Net(forced)
    net.check((9, None, 0), (1, None, 1))
    net.check((2, 0, 1))


def test_quantizing(forced, monkeypatch):
    compiler = Compiler(forced.isa)
    monkeypatch.setattr(recoding, "_compiler", lambda: compiler)
    blocks = quantize(test_blocks.VALUES, "IQ4_XS", test_blocks.IMPORTANCE)
    _, bound = test_blocks.LLAMA_QUANTIZE["IQ4_XS"]
    assert test_blocks.error(blocks, "IQ4_XS", importance=test_blocks.IMPORTANCE) <= bound


def test_drawing_a_token(forced):
    test_sampling.test_draws_match_the_oracle(forced, "default", 1000)


def test_every_half_converts_to_float(forced):
    halves = np.arange(1 << 16, dtype=np.uint16)
    tensor = Tensor(FORMATS["F16"], (256, 256), halves.view(np.uint8))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(forced.dequantize(forced.load_matrix([tensor])), weights(tensor))


def apply(b, isa, name, *, out: FloatRows, x: FloatRows):
    function = {"exp2": exp2, "log": log, "half": lambda v: isa.to_half(v).view(I16).to(F32)}[name]
    with b.loop(0, x.stride_bytes // 4, 4) as at:
        out[0][at] = function((x[0] + at).load(4))


def applied(name, x):
    x = np.float32(x).reshape(1, -1).copy()
    out, compiler = np.empty_like(x), Compiler(ISAS["generic"])
    compiler.kernel(apply, name).run(out=out, x=x)
    return out[0]


def test_rounding_to_half_without_the_instruction():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.float32([*halves[1:], 65536])) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e9, np.inf]])
    x = np.float32([*x, *-x, *[np.nan] * 4])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(applied("half", x).astype(np.int16).view(np.float16), np.float16(x))


def test_elementary_functions():
    x = np.linspace(-120, 127, 100_000, dtype=np.float32)
    np.testing.assert_allclose(applied("exp2", x), np.exp2(np.float64(x)), rtol=5e-7)
    np.testing.assert_array_equal(applied("exp2", [-np.inf, -127, 0, np.nan]), [0, 0, 1, np.nan])
    x = np.float32([*np.geomspace(1e-9, 100, 100_000), *(1 - np.arange(400) * 2.0**-24)])
    np.testing.assert_allclose(applied("log", x), np.log(np.float64(x)), rtol=5e-7)


@pytest.mark.parametrize(
    ("triple", "name"),
    [
        ("x86_64-unknown-linux-gnu", "amx"),
        ("x86_64-unknown-linux-gnu", "avx512-vnni"),
        ("x86_64-pc-windows-msvc", "avx-vnni"),
        ("x86_64-apple-darwin", "avx2"),
        ("arm64-apple-darwin", "arm-dotprod"),
        ("aarch64-unknown-linux-gnu", "arm-dotprod"),
    ],
)
def test_kernels_compile_for_other_machines(triple, name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    isa, format, heads = ISAS[name], FORMATS["Q8_0"], Heads(2, 4, 64)
    tile, grid = choose_tile(isa, format, 512), FORMATS["IQ2_XXS"]
    for kernel in [
        (work,),
        (prepare, tile.form(isa, format), 1e-5),
        (multiply, format, tile, False),
        (multiply, grid, choose_tile(isa, grid, 1), False),
        (append, heads),
        (blend, Recipe(1e-5, True, "gelu", False, True)),
        (choose, 4),
        (delta_net.recur, Recurrence(2, 4, 32, 32)),
        (attend, heads, 0.125, 6),
    ]:
        assert b"the_kernel" in build_object(triple, isa, "the_kernel", *kernel)


def test_the_fastest_instruction_set_is_chosen():
    avx2 = {"avx2", "fma", "f16c"}
    assert choose_isa(ISAS["amx"].features).name == "amx"
    assert choose_isa(set(ISAS["avx512-vnni"].features) | {"avxvnni"}).name == "avx512-vnni"
    assert choose_isa(avx2 | {"avx512f", "avx512bw"}).name == "avx2"
    assert choose_isa(avx2 | {"avxvnni"}).name == "avx-vnni"
    assert choose_isa({"avx2"}).name == choose_isa({"neon"}).name == "generic"
    with pytest.raises(PunaError, match="cannot run sparc; it can run"):
        choose_isa(host_features(), "sparc")
