"""Turning the decoder's operations into launches, and those into a graph."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_void_p
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from math import tau

import numpy as np

from puna.kernels.cuda.attention_plan import plan_attention
from puna.kernels.cuda.device import Kernel, Plan, Program
from puna.kernels.cuda.gpu import Array, Gpu, Launch, address
from puna.kernels.cuda.matmul_plan import FEW_TOKENS, Product, plan_matmul
from puna.kernels.cuda.matrix import DeviceMatrix, dequantize
from puna.kernels.cuda.sampler import DeviceSampled, sampling_kernel
from puna.kernels.draws import Sampled
from puna.kernels.operands import Attention, Norm, Rows
from puna.kernels.step import Span, StepLayout, StepShape, pack


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


@cache
def _turns(frequencies: tuple[float, ...]) -> tuple[int, ...]:
    """Radians as 32-bit fractions of a circle."""
    return tuple(round(frequency / tau * 2**32) % 2**32 for frequency in frequencies)


class _Part(ctypes.Structure):
    """`Part` in matmul.cuh."""

    _fields_ = (
        *_fields(c_void_p, "units out"),
        *_fields(c_int, "strips first_block blocks split_tiles split_blocks"),
    )


class _Matmul(ctypes.Structure):
    """`Matmul` in matmul.cuh."""

    _fields_ = (
        ("parts", _Part * 3),
        *_fields(c_void_p, "x norm staged token_factors parked arrivals"),
        *_fields(c_int, "tokens x_stride out_stride"),
        ("epsilon", c_float),
    )


class _Attention(ctypes.Structure):
    """`Attention` in cache.cuh."""

    _fields_ = (
        *_fields(c_void_p, " ".join(StepLayout._fields[:-1])),
        *_fields(c_void_p, "qkv out cache turns slopes sinks parked arrivals"),
        *_fields(c_int, "tokens kv_heads qkv_stride out_stride row_tiles splits"),
        *_fields(c_float, "scale softcap"),
        ("upcoming", c_void_p),
        *_fields(c_int, "upcoming_strips upcoming_strip_bytes"),
    )


@dataclass(frozen=True)
class CudaRecord:
    gpu: Gpu
    room: StepShape
    step: Array
    launches: Sequence[Launch]
    run: Callable[[], None]
    kept: Sequence[object]
    """What the launches point to."""

    def replay(self, step: Sequence[Span], feed: Sampled | None = None) -> None:
        self.gpu.enter()
        self.gpu.upload(self.step, np.array(pack(step, self.room), np.int32))
        if feed is not None:
            assert isinstance(feed, DeviceSampled)
            self.gpu.copy(self.step, feed.on_device, 4 * len(step))
        self.run()


class CudaRecorder:
    def __init__(self, gpu: Gpu, room: StepShape) -> None:
        self._gpu, self._device, self._room = gpu, gpu.device, room
        self._layout = StepLayout.of(room)
        self._step = gpu.empty((self._layout.size,), np.int32)
        self._launches: list[Launch] = []
        self._attention: _Attention | None = None  # the latest, until it is told what to prefetch
        self._kept: list[object] = []
        self._constants: dict[tuple[tuple[float, ...], type], Array] = {}

    def embed(self, out: Rows, table: DeviceMatrix) -> None:
        self._launches.append(dequantize(self._device, out, table, self._step))

    def project(self, out: Rows, x: Rows, norm: Norm, matrix: DeviceMatrix) -> None:
        self._multiply(out, x, norm, matrix)
        if (before := self._attention) is not None and out.count <= FEW_TOKENS:
            units = matrix.parts[0].units
            before.upcoming, (before.upcoming_strips, before.upcoming_strip_bytes) = (
                address(units),
                units.shape,
            )
        self._attention = None

    def accumulate(self, out: Rows, x: Rows, matrix: DeviceMatrix) -> None:
        self._multiply(out, x, None, matrix)

    def attend(self, out: Rows, qkv: Rows, attention: Attention, cache: Array) -> None:
        plan, row_tiles, splits = plan_attention(self._device, self._room, attention)
        turns = self._constant(_turns(attention.frequencies), np.uint32)
        by_head = [self._constant(values, np.float32) for values in (attention.slopes, attention.sinks)]
        self._attention = arguments = _Attention(
            *(address(self._step) + 4 * start for start in self._layout[:-1]),
            *self._pointers(qkv.memory, out.memory, cache, turns, *by_head),
            *self._meeting_place(plan),
            *(out.count, attention.kv_heads, qkv.stride, out.stride, row_tiles, splits),
            *(attention.scale, attention.softcap),
        )
        self._launches += [Launch(kernel, (arguments,)) for kernel in plan.kernels]

    def select(self, out: Rows, x: Rows) -> None:
        assert out.stride == x.stride
        kernel = Kernel(Program.of("select.cu", self._device), "select_rows", (out.count, 1, 1), 512)
        self._launches.append(
            Launch(kernel, (out.memory, x.memory, x.stride, self._step[self._layout.logit_rows :]))
        )

    def finish(self) -> CudaRecord:
        # Sampling follows, and is compiled beside the rest rather than while an answer is being timed.
        self._gpu.load({sampling_kernel(self._device, 1), *(launch.kernel for launch in self._launches)})
        run = self._gpu.capture(self._launches)
        return CudaRecord(self._gpu, self._room, self._step, self._launches, run, self._kept)

    def _multiply(self, out: Rows, x: Rows, norm: Norm | None, matrix: DeviceMatrix) -> None:
        """One launch serves neighbouring parts that take their activations alike and end alike."""
        assert (out.width, x.width) == (matrix.rows, matrix.columns) and out.count <= x.count
        for (_, ending), group in groupby(matrix.parts, lambda part: (part.format.quantized, part.ending)):
            parts = list(group)
            shapes = tuple((part.format, len(part.units)) for part in parts)
            product = Product(shapes, x.width, out.count, norm is not None, ending if norm else "ADD")
            plan, shares, staged_bytes, _ = plan_matmul(self._device, product)
            c_parts, first_block = [], 0
            for part, share in zip(parts, shares, strict=True):
                units, to = self._pointers(part.units, out.memory)
                c_parts.append(_Part(units, to + 4 * part.first_row, len(part.units), first_block, *share))
                first_block += share.blocks
            staged = self._gpu.scratch("staged", staged_bytes), self._gpu.scratch("factors", 4 * out.count)
            arguments = _Matmul(
                tuple(c_parts),
                *self._pointers(x.memory, norm.weight.memory if norm else None, *staged),
                *self._meeting_place(plan),
                *(out.count, x.stride, out.stride, norm.epsilon if norm else 0),
            )
            self._launches += [Launch(kernel, (arguments,)) for kernel in plan.kernels]

    def _constant(self, values: tuple[float, ...], dtype: type) -> Array | None:
        if values and (key := (values, dtype)) not in self._constants:
            self._constants[key] = self._gpu.empty((len(values),), dtype)
            self._gpu.upload(self._constants[key], np.array(values, dtype))
        return self._constants.get((values, dtype))

    def _meeting_place(self, plan: Plan) -> list[int]:
        arrivals = self._gpu.scratch("arrivals", 4 * plan.arrivals, zeros=True)  # kernels leave them at zero
        return self._pointers(self._gpu.scratch("parked", plan.parked_bytes), arrivals)

    def _pointers(self, *arrays: Array | None) -> list[int]:
        self._kept += arrays
        return [address(array) for array in arrays]
