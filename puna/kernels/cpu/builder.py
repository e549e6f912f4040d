"""A small typed layer over llvmlite, in which kernels read like the vector code that they emit.

Python runs while the kernel is being built: its `for` unrolls and its `if` specializes. `Builder.loop` and
`Builder.when` are their counterparts in the running kernel.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeAlias

from llvmlite import ir


@dataclass(frozen=True)
class Type:
    floating: bool
    bits: int
    lanes: int = 0
    """0 for a scalar."""

    def __getitem__(self, lanes: int) -> "Type":
        return Type(self.floating, self.bits, lanes)

    def __str__(self) -> str:
        """As LLVM spells it in the names of intrinsics."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f" if self.floating else "i") + str(self.bits)

    @property
    def llvm(self) -> Any:
        floats = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
        scalar = floats[self.bits]() if self.floating else ir.IntType(self.bits)
        return ir.VectorType(scalar, self.lanes) if self.lanes else scalar


BOOL, I8, I16, I32, I64 = (Type(False, bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = (Type(True, bits) for bits in (16, 32, 64))

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        left, right = self.b.unify(self, other)
        emit = getattr(self.b.ir, on_floats if left.type.floating else on_integers)
        return Value(self.b, left.type, emit(left.llvm, right.llvm))

    return operator


def _comparison(relation: str) -> Callable[["Value", Operand], "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        left, right = self.b.unify(self, other)
        emit = self.b.ir.fcmp_ordered if left.type.floating else self.b.ir.icmp_signed
        return Value(self.b, BOOL[left.type.lanes], emit(relation, left.llvm, right.llvm))

    return operator


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. Integers are signed, except that `>>`, `//` and `%` read them as unsigned."""

    b: "Builder"
    type: Type
    llvm: Any

    __add__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    equals = _comparison("==")

    def __neg__(self) -> "Value":
        return self * -1

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs: use Builder.when")

    def to(self, element: Type, signed: bool = True) -> "Value":
        """Convert each lane."""
        narrower = element.bits < self.type.bits
        if self.type.floating:
            emit = self.b.ir.fptrunc if narrower else self.b.ir.fpext
        elif element.floating:
            emit = self.b.ir.sitofp
        else:
            emit = self.b.ir.trunc if narrower else self.b.ir.sext if signed else self.b.ir.zext
        type = element[self.type.lanes]
        return Value(self.b, type, emit(self.llvm, type.llvm))

    def view(self, element: Type) -> "Value":
        """The same bits, as lanes of another type."""
        type = element[self.type.lanes * self.type.bits // element.bits]
        return Value(self.b, type, self.b.ir.bitcast(self.llvm, type.llvm))

    def moved(self, bit: int, to: int) -> "Value":
        """Shifted whichever way takes `bit` there."""
        return self >> bit - to if bit >= to else self << to - bit

    def shuffle(self, lanes: Iterable[int]) -> "Value":
        order = self.b.vector(I32, lanes)
        shuffled = self.b.ir.shuffle_vector(self.llvm, self.llvm, order.llvm)
        return Value(self.b, self.type[order.type.lanes], shuffled)

    def with_lane(self, index: int, value: "Value") -> "Value":
        return replace(self, llvm=self.b.ir.insert_element(self.llvm, value.llvm, I32.llvm(index)))

    def lane(self, index: int) -> "Value":
        return Value(self.b, self.type[0], self.b.ir.extract_element(self.llvm, I32.llvm(index)))

    def splat(self, lanes: int) -> "Value":
        single = self.b.ir.insert_element(self.type[1].llvm(None), self.llvm, I32.llvm(0))
        return Value(self.b, self.type[1], single).shuffle([0] * lanes)

    def select(self, if_true: "Value", if_false: Operand) -> "Value":
        if_true, if_false = self.b.unify(if_true, if_false)
        return Value(self.b, if_true.type, self.b.ir.select(self.llvm, if_true.llvm, if_false.llvm))

    def max(self, other: Operand) -> "Value":
        """`self` if either is NaN, as for `min`."""
        left, right = self.b.unify(self, other)
        return (right > left).select(right, left)

    def min(self, other: Operand) -> "Value":
        left, right = self.b.unify(self, other)
        return (right < left).select(right, left)

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        """self * factor + addend, in one instruction where the processor has it."""
        operands = self.b.unify(self, factor, addend)
        return self.b.call(f"llvm.fmuladd.{operands[0].type}", operands[0].type, *operands)

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Fold the lanes by halves."""
        half = self.type.lanes // 2
        if not half:
            return self.lane(0)
        return combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).reduce(combine)

    def pinned(self) -> "Value":
        """The same vector, computed at this very point. LLVM would otherwise reorder long sums and spill."""
        register = {"x86_6": "v", "aarch": "w", "arm64": "w"}.get(self.b.ir.module.triple[:5])
        if register is None:
            return self
        signature = ir.FunctionType(self.type.llvm, [self.type.llvm])
        return replace(self, llvm=self.b.ir.asm(signature, "", f"={register},0", [self.llvm], True))

    def all(self) -> "Value":
        return self.b.call(f"llvm.vector.reduce.and.{self.type}", BOOL, self)

    def sum(self) -> "Value":
        return self.reduce(Value.__add__)


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address. Offsets count elements, and nothing needs to be aligned."""

    b: "Builder"
    element: Type
    llvm: Any

    def __add__(self, offset: Index) -> "Pointer":
        index = self.b.index(offset).llvm
        return replace(self, llvm=self.b.ir.gep(self.llvm, [index], source_etype=self.element.llvm))

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Value) -> None:
        (self + offset).store(value)

    def view(self, element: Type) -> "Pointer":
        return replace(self, element=element)

    def choose(self, condition: Value, otherwise: "Pointer") -> "Pointer":
        return replace(self, llvm=self.b.ir.select(condition.llvm, self.llvm, otherwise.llvm))

    def load(self, lanes: int = 0) -> Value:
        type = self.element[lanes or self.element.lanes]
        return Value(self.b, type, self.b.ir.load(self.llvm, typ=type.llvm, align=1))

    def store(self, value: Value) -> None:
        assert value.type[0] == self.element[0]
        self.b.ir.store(value.llvm, self.llvm, align=1)

    def gather(self, offsets: Value) -> Value:
        """An element for each lane of `offsets`."""
        b, lanes = self.b, offsets.type.lanes
        addresses, type = self + offsets, self.element[lanes]
        addresses.llvm.type = ir.VectorType(ir.PointerType(), lanes)
        alignment, every = b.constant(I32, 1), b.constant(BOOL[lanes], 1)
        name = f"llvm.masked.gather.{type}.v{lanes}p0"
        return b.call(name, type, addresses, alignment, every, b.constant(type, 0))

    def disguised(self) -> "Pointer":
        """The same address. LLVM cannot tell, so what was stored there is really loaded again."""
        signature = ir.FunctionType(ir.PointerType(), [ir.PointerType()])
        return replace(self, llvm=self.b.ir.asm(signature, "", "=r,0", [self.llvm], False))

    def prefetch(self) -> None:
        """Start to fetch the cache line. The address need not be valid."""
        read, keep, data = (self.b.constant(I32, flag) for flag in (0, 3, 1))
        self.b.call("llvm.prefetch.p0", None, self, read, keep, data)


@dataclass(frozen=True, eq=False)
class Table:
    """Rows at a fixed distance from each other."""

    first: Pointer
    stride_bytes: Value

    def __getitem__(self, row: Index) -> Pointer:
        return (self.first.view(I8) + self.stride_bytes * row).view(self.first.element)


Real = Annotated[Value, F64]
Integers = Annotated[Pointer, I64]
Floats = Annotated[Pointer, F32]
ByteRows = Annotated[Table, I8]
IntegerRows = Annotated[Table, I64]
FloatRows = Annotated[Table, F32]


class Builder:
    """Emits the body of one function."""

    def __init__(self, function: Any) -> None:
        self._entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(self._entry).branch(body)
        self.ir = ir.IRBuilder(body)

    def constant(self, type: Type, number: float) -> Value:
        return Value(self, type, type.llvm([number] * type.lanes if type.lanes else number))

    def vector(self, element: Type, numbers: Iterable[float]) -> Value:
        lanes = list(numbers)
        return Value(self, element[len(lanes)], element[len(lanes)].llvm(lanes))

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant(I64, index)

    def unify(self, first: Value, *others: Operand) -> list[Value]:
        """Give Python numbers the type of `first`, and spread scalars to the width of any vector."""
        values = [first, *(x if isinstance(x, Value) else self.constant(first.type, x) for x in others)]
        lanes = max(value.type.lanes for value in values)
        return [value if value.type.lanes == lanes else value.splat(lanes) for value in values]

    def pointer(self, address: Value, element: Type) -> Pointer:
        return Pointer(self, element, self.ir.inttoptr(address.llvm, ir.PointerType()))

    def array(self, element: Type, count: int) -> Pointer:
        """Room on the stack, which becomes registers if every index is a constant."""
        with self.ir.goto_block(self._entry):
            slot = self.ir.alloca(ir.ArrayType(element.llvm, count))
        slot.type, slot.align = ir.PointerType(), 64
        return Pointer(self, element, slot)

    def table(self, name: str, words: Sequence[int]) -> Pointer:
        """Constants, of which a kernel has one copy for each name."""
        if name not in self.ir.module.globals:
            type = ir.ArrayType(I32.llvm, len(words))
            data = ir.GlobalVariable(self.ir.module, type, name)
            data.initializer, data.global_constant, data.linkage = type(list(words)), True, "private"
            data.type = ir.PointerType()
        return Pointer(self, I32, self.ir.module.globals[name])

    def variable(self, initial: Value) -> Pointer:
        slot = self.array(initial.type, 1)
        slot.store(initial)
        return slot

    def call(self, callee: str | Value, result: Type | None, *arguments: Value | Pointer) -> Value:
        """Call an intrinsic by its name, or a function by its address."""
        operands = [argument.llvm for argument in arguments]
        signature = ir.FunctionType(result.llvm if result else ir.VoidType(), [x.type for x in operands])
        if isinstance(callee, Value):
            function = self.ir.inttoptr(callee.llvm, signature.as_pointer())
        else:
            function = self.ir.module.globals.get(callee) or ir.Function(self.ir.module, signature, callee)
        return Value(self, result or BOOL, self.ir.call(function, operands))

    def keep_order(self) -> None:
        """Stop the compiler from moving or merging memory accesses across this point."""
        self.ir.fence("seq_cst", "singlethread")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.ir.if_then(condition.llvm):
            yield

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop."""
        test, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().llvm, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(after)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        counter = self.variable(self.index(start))
        with self.repeat(lambda: counter.load() < stop):
            yield counter.load()
            counter.store(counter.load() + step)
