"""Launching sample.cu, and fetching its tokens."""

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from puna.kernels.cuda.device import Device, Kernel, Program
from puna.kernels.cuda.gpu import Array, Gpu, Launch
from puna.kernels.draws import CHANGE, MAX_ALTERNATIVES, Draw, Odds
from puna.kernels.operands import Rows
from puna.kernels.rounding import ceil_div, power_of_two

# The structs of the same names in sample.cu.
_DRAW = struct.Struct("Q6f6i")
_PICK = np.dtype([("token", np.int32), ("logit", np.float32)])
_SURVEY = np.dtype([("listed", np.int32), ("log_total", np.float32), ("top", _PICK, MAX_ALTERNATIVES)])

_INLINE_BYTES = 32 << 10
"""A larger upload from pageable memory may wait for the stream."""


@dataclass(frozen=True)
class DeviceSampled:
    gpu: Gpu
    on_device: Array
    rows: Sequence[int]
    """The draws whose tokens are on the device."""
    picks: NDArray[np.void]
    surveys: NDArray[np.void] | None
    settings: NDArray[np.uint8]
    """Kept until the device has read them."""
    drawn: Any
    """The event after the kernel."""
    vocabulary: int
    queued = True

    @property
    def count(self) -> int:
        return len(self.rows)

    def tokens(self) -> list[int | None]:
        self.drawn.synchronize()
        ids = self.picks["token"].tolist()
        return [ids[row] if ids[row] < self.vocabulary else None for row in self.rows]

    def odds(self, row: int) -> Odds:
        assert self.surveys is not None
        self.drawn.synchronize()
        listed, total, top = self.surveys[self.rows[row]].item()
        ranked = sorted(top[:listed].tolist(), key=lambda pick: (-pick[1], pick[0]))
        logit = float(self.picks["logit"][self.rows[row]])
        return Odds(logit - total, [(token, logit - total) for token, logit in ranked])

    def only(self, rows: Sequence[int]) -> "DeviceSampled":
        gathered = self.on_device
        if list(rows) != list(range(len(rows))):
            gathered = self.gpu.scratch("fed tokens", 4 * len(rows))
            for _, run in groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
                (to, source), *more = run
                self.gpu.copy(gathered[4 * to :], self.on_device[4 * source :], 4 + 4 * len(more))
        return replace(self, on_device=gathered, rows=[self.rows[row] for row in rows])


def sampling_kernel(device: Device, rows: int, name: str = "sample") -> Kernel:
    return Kernel(Program.of("sample.cu", device), name, (rows, 1, 1), 1024)


def _pack(draws: Sequence[Draw], vocabulary: int) -> bytes:
    """The draws, then the changes and the mask of each."""
    heads, tails = bytearray(), bytearray()
    start, mask_bytes = _DRAW.size * len(draws), 4 * ceil_div(vocabulary, 32)
    for draw in draws:
        changes = draw.packed_changes(vocabulary) if draw.biases or draw.penalties else b""
        heads += _DRAW.pack(
            *(draw.key, draw.temperature, draw.top_p, draw.min_p),
            *(draw.top_n_sigma, draw.typical_p, draw.xtc_threshold),
            draw.top_k if 0 < draw.top_k < vocabulary else 0,
            -1 if draw.alternatives is None else draw.alternatives,
            *(start + len(tails), len(changes) // CHANGE.size),
            *(start + len(tails) + len(changes), draw.mask is not None),
        )
        tails += changes
        if draw.mask is not None:
            tails += draw.mask[:mask_bytes].ljust(mask_bytes, b"\0")
    return bytes(heads + tails)


def sample(gpu: Gpu, logits: Rows, draws: Sequence[Draw]) -> DeviceSampled:
    count = len(draws)
    settings = np.frombuffer(_pack(draws, logits.width), np.uint8)
    if settings.nbytes > _INLINE_BYTES:
        pageable, settings = settings, gpu.pinned(settings.nbytes)
        settings[:] = pageable
    on_device = gpu.scratch("draws", power_of_two(settings.nbytes))
    tokens = gpu.scratch("tokens", 4 * count)
    gpu.upload(on_device, settings)

    picks, surveys = gpu.pinned(_PICK.itemsize * count).view(_PICK), None
    given = logits.memory, logits.stride, logits.width, on_device
    launches = [
        Launch(sampling_kernel(gpu.device, count), (tokens, ctypes.c_void_p(picks.ctypes.data), *given))
    ]
    if any(draw.alternatives is not None for draw in draws):
        surveys = gpu.pinned(_SURVEY.itemsize * count).view(_SURVEY)
        kernel = sampling_kernel(gpu.device, count, "survey")
        launches.insert(0, Launch(kernel, (ctypes.c_void_p(surveys.ctypes.data), *given)))
    gpu.run(launches)
    drawn = cupy.cuda.Event(disable_timing=True)
    drawn.record(gpu.stream)
    return DeviceSampled(gpu, tokens, range(count), picks, surveys, settings, drawn, logits.width)
