"""Launching sample.cu, and fetching its tokens."""

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from puna.kernels.cuda.device import Device, Kernel, Program
from puna.kernels.cuda.gpu import Array, Gpu, Launch
from puna.kernels.draws import Draw
from puna.kernels.operands import Rows

_DRAW = struct.Struct("Qfffiii")
_BIAS = struct.Struct("if")


@dataclass(frozen=True)
class DeviceSampled:
    on_device: Array
    on_host: NDArray[np.int32]
    drawn: Any
    """The event after the kernel."""
    vocabulary: int

    def ready(self) -> bool:
        return bool(self.drawn.done)

    def tokens(self) -> list[int | None]:
        self.drawn.synchronize()
        return [token if token < self.vocabulary else None for token in self.on_host.tolist()]


def sampling_kernel(device: Device, rows: int) -> Kernel:
    return Kernel(Program.of("sample.cu", device), "sample", (rows, 1, 1), 1024)


def sample(gpu: Gpu, logits: Rows, draws: Sequence[Draw]) -> DeviceSampled:
    packed: list[bytes] = []
    biases: list[bytes] = []
    for draw in draws:
        top_k = min(max(draw.top_k, 0), logits.width)
        cuts = (draw.temperature, draw.top_p, draw.min_p, top_k)
        packed.append(_DRAW.pack(draw.key, *cuts, len(biases), len(draw.biases)))
        biases += [_BIAS.pack(token, amount) for token, amount in draw.biases.items()]
    settings = np.frombuffer(b"".join(packed + biases), np.uint8)
    on_device, tokens = gpu.scratch("draws", settings.nbytes), gpu.scratch("tokens", 4 * len(draws))
    gpu.upload(on_device, settings)

    results = gpu.pinned(4 * len(draws)).view(np.int32)
    kernel = sampling_kernel(gpu.device, len(draws))
    to_host = ctypes.c_void_p(results.ctypes.data)
    gpu.run([Launch(kernel, (tokens, to_host, logits.memory, logits.stride, logits.width, on_device))])
    drawn = cupy.cuda.Event(disable_timing=True)
    drawn.record(gpu.stream)
    return DeviceSampled(tokens, results, drawn, logits.width)
