"""Turns the Python function that emits a kernel into machine code, through the disk cache.

Such a function takes a builder, the instruction set, and constants to specialize on. Its keyword-only
parameters are the kernel's arguments, passed as an array of 64-bit words: a number for a `Value`, an
address for a `Pointer`, an address and a stride for a `Table`. `item` and `thread` come from the pool.
"""

import ctypes
import hashlib
import inspect
import struct
import sys
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from puna.kernels.cpu.builder import F64, I64, Builder, Pointer, Table, Value
from puna.kernels.cpu.isa import Isa
from puna.storage import cached_build

Emitter = Callable[..., None]
Argument = float | NDArray[Any]

_FROM_POOL = ("item", "thread")
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_REQUEST_AMX = 158, 0x1023, 18  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA

_SOURCES = sorted(path for path in Path(__file__).parent.parent.rglob("*.py") if path.parent.name != "cuda")
_SOURCE_DIGEST = hashlib.sha256(b"".join(source.read_bytes() for source in _SOURCES)).hexdigest()
"""Taken on import, so that an upgrade under a running process does not label its old kernels as new."""


def host_features() -> set[str]:
    if llvm.get_process_triple().startswith(("arm64", "aarch64")):
        # LLVM does not report the dot product on these two. Every Apple processor has it; Linux sets a bit.
        reported = sys.platform == "linux" and ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP
        if reported or sys.platform == "darwin":
            return {"neon", "dotprod"}
    try:
        features = {name for name, has in llvm.get_host_cpu_features().items() if has}
    except RuntimeError:
        return set()
    # Linux lets a process use AMX only once it has asked.
    if "amx-tile" in features and (sys.platform != "linux" or ctypes.CDLL(None).syscall(*_REQUEST_AMX)):
        features.remove("amx-tile")
    return features


def _code_generator(triple: str, isa: Isa) -> Any:
    """It uses only the features of `isa`, so a cached kernel runs on any processor that chooses `isa`."""
    features = ",".join(f"+{feature}" for feature in isa.features)
    baseline = "x86-64" if triple.startswith("x86_64") else ""
    return llvm.Target.from_triple(triple).create_target_machine(baseline, features, opt=2, jit=True)


class Kernel:
    def __init__(self, address: int, emitter: Emitter) -> None:
        self.address, self.emitter = address, emitter
        self.function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(address)
        """Takes the arguments' words, the item and the thread."""

    def words(self, arguments: Mapping[str, Argument]) -> list[int]:
        words = []
        for name, kind, element in _parameters(self.emitter):
            if name in _FROM_POOL:
                continue
            argument = arguments[name]
            if isinstance(argument, np.ndarray):
                words.append(argument.ctypes.data)
                if kind is Table:
                    words.append(argument.strides[0])
            elif element is F64:
                words += struct.unpack("q", struct.pack("d", argument))
            else:
                words.append(int(argument))
        return words

    def run(self, **arguments: Argument) -> None:
        """One item, on the calling thread."""
        words = self.words(arguments)
        self.function((ctypes.c_int64 * len(words))(*words), 0, 0)


@cache
def _parameters(emitter: Emitter) -> list[tuple[Any, ...]]:
    """The name, class and element type of each of the kernel's arguments."""
    return [
        (name, *(get_args(parameter.annotation) or (Value, I64)))
        for name, parameter in inspect.signature(emitter).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]


def build_object(triple: str, isa: Isa, symbol: str, emitter: Emitter, *constants: Hashable) -> bytes:
    module = ir.Module()
    module.triple = triple
    signature = ir.FunctionType(ir.VoidType(), [ir.PointerType(), I64.llvm, I64.llvm])
    function = ir.Function(module, signature, symbol)
    function.attributes.add("nounwind")
    b = Builder(function)
    words = (Pointer(b, I64, function.args[0])[index] for index in range(64))
    arguments: dict[str, Value | Pointer | Table] = {}
    for name, kind, element in _parameters(emitter):
        if name in _FROM_POOL:
            arguments[name] = Value(b, I64, function.args[1 + _FROM_POOL.index(name)])
        elif kind is Value:
            arguments[name] = next(words).view(element)
        else:
            pointer = b.pointer(next(words), element)
            arguments[name] = Table(pointer, next(words)) if kind is Table else pointer
    emitter(b, isa, *constants, **arguments)
    b.ir.ret_void()

    machine = _code_generator(triple, isa)
    parsed = llvm.parse_assembly(str(module))
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    # The kernels are vectorized and unrolled already.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


class Compiler:
    """Kernels stay loaded for as long as this object lives."""

    def __init__(self, isa: Isa) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.triple, self.isa = llvm.get_process_triple(), isa
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _code_generator(self.triple, isa))
        self._kernels: dict[tuple[Hashable, ...], Kernel] = {}
        self._recipe = f"{_SOURCE_DIGEST} {llvmlite.__version__} {self.triple} {isa}"

    def kernel(self, emitter: Emitter, *constants: Hashable) -> Kernel:
        key = (emitter, *constants)
        if kernel := self._kernels.get(key):
            return kernel
        recipe = f"{self._recipe} {emitter.__module__}.{emitter.__name__} {constants}"
        symbol = f"{emitter.__name__}_{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
        build = partial(build_object, self.triple, self.isa, symbol, emitter, *constants)
        code = cached_build("cpu", recipe, build)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        kernel = self._kernels[key] = Kernel(self._engine.get_function_address(symbol), emitter)
        return kernel
