"""Instruction sets: all that differs between one processor's kernels and another's."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from puna.errors import PunaError
from puna.kernels.cpu.builder import F16, F32, I8, I16, I32, I64, Builder, Pointer, Value


class Dot:
    """A running sum, in each 32-bit lane, of four codes times four signed bytes of activations.

    Codes of fewer than 8 bits are unsigned. This class is the form that any processor can run.
    """

    unsigned: Literal["neither", "codes", "activations"] = "neither"
    """Which operand has to be, when the codes have all 8 bits."""

    def __init__(self, zero: Value, bits: int) -> None:
        self.b, self.sum, self.bits = zero.b, zero, bits

    def add(self, codes: Value, x: Value) -> None:
        products = (codes.view(I8).to(I16) * x.view(I8).to(I16)).to(I32)
        for byte in range(4):
            self.sum += products.shuffle(range(byte, products.type.lanes, 4))

    def total(self) -> Value:
        return self.sum


class VnniDot(Dot):
    unsigned = "codes"

    def add(self, codes: Value, x: Value) -> None:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.sum.type.lanes}"
        self.sum = self.b.call(name, self.sum.type, self.sum, codes.view(I8), x.view(I8)).pinned()


class ArmDot(Dot):
    def add(self, codes: Value, x: Value) -> None:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        self.sum = self.b.call(name, self.sum.type, self.sum, codes.view(I8), x.view(I8)).pinned()


class Avx2Dot(Dot):
    """pmaddubsw sums pairs of products in 16 bits, where they stay for as long as they cannot overflow."""

    unsigned = "activations"

    def __init__(self, zero: Value, bits: int) -> None:
        super().__init__(zero, bits)
        self.pairs, self.count = zero.view(I16), 0

    def add(self, codes: Value, x: Value) -> None:
        unsigned, signed = (x, codes) if self.bits == 8 else (codes, x)
        pairs = self.b.call("llvm.x86.avx2.pmadd.ub.sw", self.pairs.type, unsigned.view(I8), signed.view(I8))
        self.pairs = (self.pairs + pairs if self.count else pairs).pinned()
        self.count += 1
        if self.count >= 128 >> self.bits:
            self.sum = self.total().pinned()
            self.count = 0

    def total(self) -> Value:
        if not self.count:
            return self.sum
        ones = self.b.constant(self.pairs.type, 1)
        return self.sum + self.b.call("llvm.x86.avx2.pmadd.wd", self.sum.type, self.pairs, ones)


class MatrixUnit:
    """Intel's AMX: eight registers, each set up here as 16 rows of 64 bytes."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        palette, row_bytes, rows = [1, *[0] * 15], [64, 0] * 8 + [0] * 16, [16] * 8 + [0] * 8
        configuration = b.array(I8, 64)
        configuration.store(b.vector(I8, palette + row_bytes + rows))
        b.call("llvm.x86.ldtilecfg", None, configuration)

    def zero(self, register: int) -> None:
        self.b.call("llvm.x86.tilezero", None, self.b.constant(I8, register))

    def load(self, register: int, start: Pointer, stride_bytes: Value) -> None:
        self.b.call("llvm.x86.tileloadd64", None, self.b.constant(I8, register), start, stride_bytes)

    def store(self, register: int, start: Pointer, stride_bytes: Value) -> None:
        self.b.call("llvm.x86.tilestored64", None, self.b.constant(I8, register), start, stride_bytes)

    def multiply_add(self, sums: int, left: int, right: int) -> None:
        """f32 sums[m][n] += left[m][k] . right[k][n], whose elements are pairs of bf16."""
        self.b.call("llvm.x86.tdpbf16ps", None, *(self.b.constant(I8, r) for r in (sums, left, right)))

    def release(self) -> None:
        self.b.call("llvm.x86.tilerelease", None)


_BYTE_SHUFFLES = (
    ("avx512bw", "llvm.x86.avx512.pshuf.b.512"),
    ("avx2", "llvm.x86.avx2.pshuf.b"),
    ("neon", "llvm.aarch64.neon.tbl1.v16i8"),
)


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]
    """What it needs of the processor, by LLVM's names."""
    lanes: int
    """32-bit lanes in a vector."""
    registers: int
    dot: type[Dot]
    has_halves: bool = True
    """The processor converts between f16 and f32."""
    matrix_unit: type[MatrixUnit] | None = None

    def tripled(self, bytes: Value) -> Value:
        """By two additions. Left to itself LLVM merges triplings, and x86 cannot multiply bytes."""
        doubled, whole = bytes + bytes, self.features and bytes.type.lanes == 4 * self.lanes
        return (doubled.pinned() if whole else doubled) + bytes

    def look_up_bytes(self, levels: Sequence[int], words: Value) -> Value:
        """Replace each byte, which is below 16, by the level that it names."""
        b, lanes = words.b, words.type.lanes
        if lanes < self.lanes:
            return self.look_up_bytes(levels, words.shuffle([0] * self.lanes)).shuffle([0])
        indices = words.view(I8)
        if name := next((name for feature, name in _BYTE_SHUFFLES if feature in self.features), None):
            return b.call(name, indices.type, b.vector(I8, [*levels] * (lanes // 4)), indices).view(I32)
        choices = [b.constant(indices.type, level) for level in levels]
        for bit in 1, 2, 4, 8:
            clear = (indices & bit).equals(0)
            choices = [clear.select(*choices[at : at + 2]) for at in range(0, len(choices), 2)]
        return choices[0].view(I32)

    def gather_pairs(self, table: Pointer, pairs: Sequence[Value]) -> Iterator[Value]:
        """For each vector, the words that its lanes' low halves name, and then those that the high do."""
        b, type = table.b, pairs[0].type
        if "avx512f" in self.features or not self.features or type.lanes == 1:
            yield from (table.gather(half) for pair in pairs for half in (pair & 0xFFFF, pair >> 16))
            return
        # On Zen 3, AVX2's gather takes twice as long as a load for each lane. The indices are stored first,
        # since a load of part of a recent store has to wait.
        slots = b.array(type, len(pairs))
        for at, pair in enumerate(pairs):
            slots[at] = pair
        stored = slots.view(I32).disguised()
        for first in range(0, len(pairs) * type.lanes, type.lanes):
            both = [stored[first + lane].to(I64, signed=False) for lane in range(type.lanes)]
            for shift in 0, 16:
                words = b.constant(type, 0)
                for lane, indices in enumerate(both):
                    words = words.with_lane(lane, table[indices >> shift & 0xFFFF])
                yield words

    def from_half(self, bits: Value) -> Value:
        if self.has_halves:
            return bits.view(F16).to(F32)
        wide = bits.to(I32) << 13
        size = wide & 0x0FFFE000
        finite = (size.view(F32) * 2.0**112).view(I32)
        return ((size < 0x0F800000).select(finite, size | 0x7F800000) | (wide & -(2**31))).view(F32)

    def to_half(self, x: Value) -> Value:
        if self.has_halves:
            return x.to(F16).view(I16)
        size = x.view(I32) & 0x7FFFFFFF
        # Adding 0.5 leaves a subnormal half, rounded, in the lowest bits.
        subnormal = (size.view(F32) + 0.5).view(I32) & 0x7FF
        normal = ((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13).min(0x7C00)
        half = (size < 113 << 23).select(subnormal, (size < 0x7F800001).select(normal, 0x7E00))
        return (half | ((x.view(I32) >> 16) & 0x8000)).to(I16)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

ISAS = {
    isa.name: isa
    for isa in (
        Isa("amx", (*_AVX512, "amx-tile", "amx-bf16"), 16, 32, VnniDot, matrix_unit=MatrixUnit),
        Isa("avx512-vnni", _AVX512, 16, 32, VnniDot),
        Isa("avx-vnni", (*_AVX2, "avxvnni"), 8, 16, VnniDot),
        Isa("avx2", _AVX2, 8, 16, Avx2Dot),
        Isa("arm-dotprod", ("neon", "dotprod"), 4, 32, ArmDot),
        Isa("generic", (), 4, 16, Dot, has_halves=False),
    )
}
"""In order of preference. Every processor runs the generic form."""


def choose_isa(features: Collection[str], name: str | None = None) -> Isa:
    """The named instruction set, or else the first that a processor with these features can run."""
    usable = [isa for isa in ISAS.values() if all(feature in features for feature in isa.features)]
    for isa in usable:
        if name in (None, isa.name):
            return isa
    raise PunaError(f"this processor cannot run {name}; it can run {', '.join(isa.name for isa in usable)}")
