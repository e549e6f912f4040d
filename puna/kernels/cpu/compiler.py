"""Turns the Python function that emits a kernel into machine code, through the disk cache.

Such a function takes a builder, the instruction set, and constants to specialize on. Its keyword-only
parameters are the kernel's arguments, passed as an array of 64-bit words: an integer for a `Value`, an address
for a `Pointer`, an address and a stride for a `Table`. `item` and `thread` come from the pool instead.
"""

import hashlib
import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir
from numpy.typing import NDArray

from puna.kernels.cpu.builder import I64, Builder, Pointer, Table, Type, Value
from puna.kernels.cpu.isa import Isa
from puna.storage import cached_build

Emitter = Callable[..., None]
Argument = int | NDArray[Any]

_FROM_POOL = ("item", "thread")


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    """LLVM's name for the model, which guides instruction scheduling."""
    features: tuple[str, ...]

    @classmethod
    def host(cls) -> "Processor":
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.get_process_triple()
        try:
            features = tuple(sorted(name for name, has in llvm.get_host_cpu_features().items() if has))
        except RuntimeError:
            features = ()
        if triple.startswith(("arm64-apple", "aarch64-apple")):
            features += ("neon", "dotprod")  # every Apple processor has them, but macOS lists none
        return cls(triple, llvm.get_host_cpu_name(), features)

    def machine(self, isa: Isa) -> Any:
        """A code generator that uses the features of `isa` and no others, whatever the model could do."""
        x86 = self.triple.startswith("x86_64")
        features = ",".join(f"+{feature}" for feature in isa.features)
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine("x86-64" if x86 else "", features, opt=2, jit=True)


@dataclass(frozen=True)
class Kernel:
    address: int
    """Of a C function void(int64 *words, int64 item, int64 thread)."""
    emitter: Emitter

    def words(self, arguments: Mapping[str, Argument]) -> list[int]:
        words = []
        for name, kind, _ in _parameters(self.emitter):
            if name in _FROM_POOL:
                continue
            argument = arguments[name]
            if isinstance(argument, int):
                words.append(argument)
            else:
                words.append(argument.ctypes.data)
                if kind is Table:
                    words.append(argument.strides[0])
        return words


@cache
def _parameters(emitter: Emitter) -> list[tuple[str, type, Type]]:
    """The name, class and element type of each of the kernel's arguments."""
    return [
        (name, *(get_args(parameter.annotation) or (Value, I64)))
        for name, parameter in inspect.signature(emitter).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]


def build_object(
    processor: Processor, isa: Isa, symbol: str, emitter: Emitter, *constants: Hashable
) -> bytes:
    module = ir.Module()
    module.triple = processor.triple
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
            arguments[name] = next(words)
        else:
            pointer = b.pointer(next(words), element)
            arguments[name] = Table(pointer, next(words)) if kind is Table else pointer
    emitter(b, isa, *constants, **arguments)
    b.ir.ret_void()

    machine = processor.machine(isa)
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

    def __init__(self, processor: Processor, isa: Isa) -> None:
        self.processor, self.isa = processor, isa
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor.machine(isa))
        self._kernels: dict[tuple[Hashable, ...], Kernel] = {}
        package = Path(__file__).parent
        sources = [*sorted(package.glob("*.py")), package.parent / "step.py"]
        digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
        self._recipe = f"{digest} {llvmlite.__version__} {processor.triple} {isa}"

    def kernel(self, emitter: Emitter, *constants: Hashable) -> Kernel:
        key = (emitter, *constants)
        if kernel := self._kernels.get(key):
            return kernel
        recipe = f"{self._recipe} {emitter.__module__}.{emitter.__name__} {constants}"
        symbol = f"{emitter.__name__}_{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
        code = cached_build("cpu", recipe, lambda: build_object(self.processor, self.isa, symbol, *key))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        kernel = self._kernels[key] = Kernel(self._engine.get_function_address(symbol), emitter)
        return kernel
