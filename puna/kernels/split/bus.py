"""The link between the CPU and an NVIDIA GPU.

Streamed weights leave from where the CPU multiplies by them, so the host has one copy. A second stream keeps
a ring of pieces full, running ahead of the GPU's work. The main stream repacks each piece as it is needed.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import cupy
import numpy as np

from puna.kernels.cpu.memory import spaced
from puna.kernels.cpu.weights import Part
from puna.kernels.cuda.device import Kernel, Program
from puna.kernels.cuda.gpu import Array, Gpu, Launch
from puna.kernels.cuda.matrix import DeviceMatrix, arrange, piece_rows, repacking
from puna.kernels.cuda.units import units_shape
from puna.kernels.formats import Bytes, Format, Tensor
from puna.kernels.operands import Rows
from puna.kernels.rounding import ceil_div, round_up
from puna.kernels.split.link import RING_BYTES, Hosted
from puna.kernels.split.panels import origins

PIECE_BYTES = 16 << 20
"""A strip of the widest matrix fits."""
RING_PIECES = RING_BYTES // PIECE_BYTES - 2
"""Two more are being repacked."""
_SPARE_BYTES = 256 << 20
"""Streaming is given up unless it leaves this much for the cache and the activations."""


class _Piece(NamedTuple):
    panels: Bytes
    unpanel: Kernel
    rows: Array
    """Where `unpanel` puts it."""
    table: Array
    row_bytes: int
    then: list[Launch]


class _Slot(NamedTuple):
    memory: Array
    filled: Any
    emptied: Any


class Bus:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._ring: list[_Slot] = []
        self._rows: list[Array] = []
        self._landings: dict[bool, Array] = {}  # by whether the matrix is gated
        self._routes: dict[Hosted, tuple[DeviceMatrix, list[_Piece]] | None] = {}
        self._tables: dict[tuple[Format, int], Array] = {}
        self._pinned: dict[int, Bytes] = {}

    def mirror(self, count: int, width: int) -> tuple[Rows, Rows]:
        stride = spaced(4 * width) // 4
        on_host = self._gpu.pinned(4 * count * stride).view(np.float32).reshape(count, stride)
        memory = cupy.cuda.UnownedMemory(on_host.ctypes.data, on_host.nbytes, on_host, cupy.cuda.Device().id)
        on_gpu = cupy.ndarray(on_host.shape, np.float32, cupy.cuda.MemoryPointer(memory, 0))
        return Rows(on_gpu, count, width, stride), Rows(on_host, count, width, stride)

    def reserve(self, matrices: Sequence[Hosted]) -> bool:
        sizes = dict.fromkeys((False, True), 256)
        for matrix in matrices:
            size = sum(round_up(prod(units_shape(format, *shape)), 256) for format, shape in matrix.parts)
            sizes[matrix.gated] = max(sizes[matrix.gated], size)
        if sum(sizes.values()) + RING_BYTES + _SPARE_BYTES > self._gpu.free_bytes():
            return False
        empty, event = self._gpu.empty, partial(cupy.cuda.Event, disable_timing=True)
        self._landings = {gated: empty((size,)) for gated, size in sizes.items()}
        self._ring = [_Slot(empty((PIECE_BYTES,)), event(), event()) for _ in range(RING_PIECES)]
        self._rows = [empty((PIECE_BYTES,)) for _ in range(2)]
        self._routes = dict.fromkeys(matrices)
        self._gpu.stream.synchronize()
        return True

    def streamed(self, matrix: Hosted) -> DeviceMatrix | None:
        if matrix not in self._routes:
            return None
        route = self._routes[matrix] = self._routes[matrix] or self._route(matrix)
        return route[0]

    def send(self, groups: Sequence[Sequence[Hosted]]) -> Iterator[None]:
        loads = [
            [piece for matrix in group if (route := self._routes[matrix]) for piece in route[1]]
            for group in groups
        ]
        pieces, done, main = [piece for load in loads for piece in load], 0, self._gpu.stream

        def fetch(index: int) -> None:
            if index < len(pieces):
                slot, panels = self._ring[index % RING_PIECES], pieces[index].panels
                self._stream.wait_event(slot.emptied)
                slot.memory.data.copy_from_host_async(panels.ctypes.data, panels.nbytes, self._stream)
                slot.filled.record(self._stream)

        self._gpu.enter()
        for index in range(RING_PIECES):
            fetch(index)
        yield
        for load in loads:
            for piece in load:
                slot = self._ring[done % RING_PIECES]
                main.wait_event(slot.filled)
                unpanel = Launch(piece.unpanel, (piece.rows, slot.memory, piece.table, piece.row_bytes))
                self._gpu.run([unpanel, *piece.then])
                slot.emptied.record(main)
                fetch(done + RING_PIECES)
                done += 1
            yield

    def close(self) -> None:
        self._stream.synchronize()
        for start in self._pinned:
            with suppress(cupy.cuda.runtime.CUDARuntimeError):  # it had not been pinned
                cupy.cuda.runtime.hostUnregister(start)
        self._ring, self._rows, self._landings, self._routes = [], [], {}, {}
        self._tables, self._pinned = {}, {}

    def _route(self, matrix: Hosted) -> tuple[DeviceMatrix, list[_Piece]]:
        parts = {
            Tensor(format, shape, part.data.ravel): part
            for (format, shape), part in zip(matrix.parts, matrix.matrix.parts, strict=True)
        }
        pieces: list[_Piece] = []
        landing = self._landings[matrix.gated]

        def place(stack: Sequence[tuple[Tensor, ...]]) -> Array:
            nonlocal landing
            format, columns, done = stack[0][0].format, stack[0][0].shape[1], 0
            shape = units_shape(format, sum(tensor.shape[0] for entry in stack for tensor in entry), columns)
            units, landing = landing[: prod(shape)].reshape(shape), landing[round_up(prod(shape), 256) :]
            for entry in stack:
                total, step = entry[0].shape[0], piece_rows(format, columns, PIECE_BYTES)
                for first in range(0, total, step):
                    count, sources = min(step, total - first), self._rows[: len(entry)]
                    for tensor, rows in zip(entry, sources, strict=True):
                        pieces.append(self._piece(format, parts[tensor], first, count, rows))
                    count *= len(entry)
                    repack = repacking(self._gpu.device, format, units[done // 16 :], sources, count, columns)
                    pieces[-1].then.append(repack)
                    done += count
            return units

        streamed = arrange(list(parts), matrix.gated, place)
        kernels = {launch.kernel for piece in pieces for launch in piece.then}
        self._gpu.load(kernels | {piece.unpanel for piece in pieces})
        return streamed, pieces

    def _piece(self, format: Format, part: Part, first: int, count: int, rows: Array) -> _Piece:
        row_bytes = format.byte_count(part.columns)
        lanes = part.data.shape[1] // row_bytes
        if (key := (format, lanes)) not in self._tables:
            table = origins(format, lanes)
            self._tables[key] = self._gpu.empty(table.shape, np.int32)
            self._gpu.upload(self._tables[key], table)
        if not part.mapped:
            self._pin(part.data)
        panels, table = part.data[first // lanes : ceil_div(first + count, lanes)], self._tables[key]
        defines = {"LANES": lanes, "BLOCK_BYTES": format.block_bytes, "TERMS": table.shape[1]}
        program = Program.of("unpanel.cu", self._gpu.device, **defines)
        kernel = Kernel(program, "unpanel", (len(panels), ceil_div(row_bytes, 128), 1), 128)
        return _Piece(panels, kernel, rows, table, row_bytes, [])

    def _pin(self, data: Bytes) -> None:
        """The whole allocation. Where the system refuses, copies are only slower."""
        block: Any = data.base
        if block.ctypes.data not in self._pinned:
            self._pinned[block.ctypes.data] = block
            with suppress(cupy.cuda.runtime.CUDARuntimeError):
                cupy.cuda.runtime.hostRegister(block.ctypes.data, block.nbytes, 0)
