"""NVRTC compiles a sample that covers each kernel, format and generation. This needs no GPU."""

from itertools import cycle

import pytest

from puna.errors import PunaError
from puna.kernels.cuda.attention_plan import plan_attention
from puna.kernels.cuda.device import KNOWN_DEVICES, Program
from puna.kernels.cuda.matmul_plan import plan_matmul
from puna.kernels.cuda.product import Finish, Product, Routed
from puna.kernels.cuda.row_plans import plan_blend, plan_delta_net, plan_grouping
from puna.kernels.cuda.units import weights_program
from puna.kernels.formats import FORMATS
from puna.kernels.formats.cache import CACHE_TYPES
from puna.kernels.operands import Attention, Gate, Norm, Recurrence, Rows
from puna.kernels.step import StepShape

compiler = pytest.importorskip("puna.kernels.cuda.compiler", reason="needs NVRTC, which the extra `lint` has")

DEVICES = [device for device in KNOWN_DEVICES.values() if device.arch != 86]
ENDINGS = ["STORE", "ADD", "GATE_PAIRS", "GATE_STORED"]
FEATURES = {"window": 100, "softcap": 30.0, "slopes": (1.0,) * 8, "sinks": (0.0,) * 8}


def assert_compiles(device, program):
    if device.arch >= 100 and compiler._nvrtc_version()[0] < 13:
        pytest.skip("Blackwell needs CUDA 13")
    assert compiler.compile_program(program, device.arch).startswith(b"\x7fELF")


@pytest.mark.parametrize(("index", "name"), list(enumerate(FORMATS)))
def test_each_format(index, name):
    format, device, ending = FORMATS[name], DEVICES[index % len(DEVICES)], ENDINGS[index % len(ENDINGS)]
    assert_compiles(device, weights_program(device, format))
    for tokens in 1 << index % 4, 16:
        product = Product(((format, 256),), 4096, tokens, ending != "ADD", ending)
        assert_compiles(device, plan_matmul(device, product).plan.kernels[-1].program)


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: f"sm_{device.arch}")
def test_each_generation(device):
    assert_compiles(device, Program.of("select.cu", device))
    assert_compiles(device, Program.of("sample.cu", device))
    assert_compiles(device, Program.of("unpanel.cu", device, LANES=16, BLOCK_BYTES=66, TERMS=3))
    product = Product(((FORMATS["Q4_K"], 256),), 14336, 512, False, "ADD")
    assert_compiles(device, plan_matmul(device, product).plan.kernels[-1].program)
    for room in StepShape(1, 1, 1, 1, True), StepShape(512, 1, 1, 1, False):
        assert_compiles(
            device, plan_attention(device, room, Attention(8, 2, 128, 1.0, ())).plan.kernels[-1].program
        )


@pytest.mark.parametrize("device", DEVICES[::2] + DEVICES[3:4], ids=lambda device: f"sm_{device.arch}")
def test_experts_and_row_kernels(device):
    for tile, normalize in (1, True), (1, False), (16, True):
        finish, routed = Finish("CLAMPED" if normalize else "IDENTITY", bias_step=1), Routed(32, 4, tile)
        ending = "GATE_PAIRS" if normalize else "ADD"
        product = Product(((FORMATS["Q4_0"], 180),), 2880, 4, normalize, ending, finish, routed)
        assert_compiles(device, plan_matmul(device, product).plan.kernels[-1].program)
    row = Rows(None, 1, 768, 768)
    assert_compiles(device, plan_grouping(device, 512, 2880, routed)[0].program)
    assert_compiles(device, plan_blend(device, 1, 768, Norm(row, 1e-5, row), Gate(row, "gelu"), True).program)
    net = Recurrence(16, 32, 128, 128)
    assert_compiles(device, plan_delta_net(device, StepShape(1, 1, 1, 1, True), net)[0].program)
    drafts = StepShape(4, 1, 4, 1, False)
    attention = Attention(8, 2, 256, 1.0, (1.0,), amplitude=1.2, sharpening=0.1)
    assert_compiles(device, plan_attention(device, drafts, attention, True).plan.kernels[-1].program)


@pytest.mark.parametrize(("name", "device"), list(zip(CACHE_TYPES, cycle(DEVICES))), ids=CACHE_TYPES)
def test_each_cache_type(name, device):
    attention = Attention(
        8, 2, 80, 1.0, (), key_type=CACHE_TYPES[name], value_type=CACHE_TYPES[name], **FEATURES
    )
    assert_compiles(
        device, plan_attention(device, StepShape(512, 1, 1, 1, False), attention).plan.kernels[-1].program
    )


def test_blackwell_is_refused_by_cuda_12(monkeypatch):
    monkeypatch.setattr(compiler, "_nvrtc_version", lambda: [12, 9])
    with pytest.raises(PunaError, match="Blackwell GPU needs CUDA 13"):
        compiler.compile_program(Program.of("select.cu", KNOWN_DEVICES["RTX 5090"]), 120)
