"""The backend protocol on an NVIDIA GPU."""

from collections.abc import Callable, Sequence
from functools import cached_property

import cupy
import numpy as np

from puna.kernels.cuda.device import Device
from puna.kernels.cuda.gpu import Array, Gpu
from puna.kernels.cuda.limits import measure_limits
from puna.kernels.cuda.matmul_plan import padded_tokens
from puna.kernels.cuda.matrix import DeviceMatrix, dequantize, load_matrix
from puna.kernels.cuda.recorder import CudaRecorder
from puna.kernels.cuda.sampler import DeviceSampled, sample
from puna.kernels.cuda.uploader import Uploader
from puna.kernels.draws import Draw
from puna.kernels.formats import Tensor
from puna.kernels.limits import Limits
from puna.kernels.operands import Floats, Rows
from puna.kernels.rounding import power_of_two, round_up
from puna.kernels.scoring import Distributions, Scored, score
from puna.kernels.step import StepShape


class CudaBackend:
    name = "CUDA"

    def __init__(
        self,
        index: int = 0,
        poison: bool = False,
        progress: Callable[[str], None] | None = None,
        device: Device | None = None,
    ) -> None:
        """`poison` starts every allocation as NaN. `device` stands in for the card's own description."""
        self.gpu = Gpu(index, device, poison, progress)
        self.stream = self.gpu.stream
        self.description = self.gpu.device.name

    @cached_property
    def _uploader(self) -> Uploader:
        return Uploader(self.gpu)

    def free_bytes(self) -> int:
        return self.gpu.free_bytes()

    def load_matrix(self, parts: Sequence[Tensor], gated: bool = False) -> DeviceMatrix:
        return load_matrix(self._uploader, parts, gated)

    def dequantize(self, matrix: DeviceMatrix) -> Floats:
        self._uploader.flush()
        out = self.rows(matrix.rows, matrix.columns)
        self.gpu.run([dequantize(self.gpu.device, out, matrix, None)])
        return self.read(out)

    def rows(self, count: int, width: int) -> Rows:
        stride = round_up(width, 16)  # matmuls write whole tiles
        return Rows(self.gpu.empty((count, stride), np.float32), count, width, stride)

    def write(self, rows: Rows, values: Floats) -> None:
        padding = ((0, 0), (0, rows.stride - rows.width))
        padded = np.pad(np.atleast_2d(values).astype(np.float32), padding, constant_values=np.nan)
        self.gpu.upload(rows.memory, np.ascontiguousarray(padded))

    def read(self, rows: Rows) -> Floats:
        values = np.empty((rows.count, rows.width), np.float32)
        self.gpu.download(values, rows.memory)
        return values

    def grow(self, cache: Array | None, byte_count: int) -> Array:
        larger = self.gpu.empty((byte_count,))
        if not self.gpu.poison:  # attention copies whole pages of scaled types, and drops what is unused
            self.gpu.fill(larger, 0)
        if cache is not None:
            self.gpu.copy(larger, cache, cache.nbytes)
        return larger

    def copy(self, cache: Array, to: int, source: int, byte_count: int) -> None:
        self.gpu.copy(cache[to:], cache[source:], byte_count)

    def bucket(self, shape: StepShape) -> StepShape:
        tokens, logits = (padded_tokens(self.gpu.device, count) for count in (shape.tokens, shape.logits))
        sequences = tokens if shape.generating else min(tokens, power_of_two(shape.sequences))
        return StepShape(tokens, sequences, logits, max(4096, power_of_two(shape.pages)), shape.generating)

    def recorder(self, room: StepShape) -> CudaRecorder:
        return CudaRecorder(self.gpu, room, self._uploader.flush)

    def sample(self, logits: Rows, draws: Sequence[Draw]) -> DeviceSampled:
        return sample(self.gpu, logits, draws)

    def score(self, logits: Rows, targets: Sequence[int], base: Distributions | None, keep: bool) -> Scored:
        self.gpu.enter()
        with self.stream:
            rows = logits.memory[: len(targets), : logits.width]
            return score(cupy, cupy.asnumpy, rows, targets, base, keep)

    def measure_limits(self) -> Limits:
        return measure_limits(self.gpu)

    def synchronize(self) -> None:
        self._uploader.flush()
        self.stream.synchronize()

    def close(self) -> None:
        self._uploader.flush()
        self.gpu.close()
        del self._uploader  # and with it, its threads
