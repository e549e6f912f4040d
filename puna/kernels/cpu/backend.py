"""The CPU as a `Backend`. Every call has finished its work when it returns."""

from collections.abc import Sequence

import numpy as np

from puna.errors import PunaError
from puna.kernels.cpu import host, weights
from puna.kernels.cpu.compiler import Argument, Compiler, host_features
from puna.kernels.cpu.isa import choose_isa
from puna.kernels.cpu.limits import measure_limits
from puna.kernels.cpu.memory import Allocator, release_file_pages, spaced
from puna.kernels.cpu.pool import Call, Pool, Program
from puna.kernels.cpu.readers import as_held
from puna.kernels.cpu.recorder import CpuRecorder
from puna.kernels.cpu.sampling import Drawn, draw_token
from puna.kernels.cpu.weights import Matrix, Part
from puna.kernels.draws import Draw
from puna.kernels.formats import Bytes, Tensor
from puna.kernels.limits import Limits
from puna.kernels.operands import Floats, Rows
from puna.kernels.rounding import ceil_div, power_of_two
from puna.kernels.scoring import Distributions, Scored, score
from puna.kernels.step import StepShape

_REPACK_BYTES_AT_ONCE = 32 << 20
"""How much of a file is in memory twice."""


def _bucket(count: int) -> int:
    return count if count <= 4 else 6 if count <= 6 else power_of_two(count)


class CpuBackend:
    name = "CPU"

    def __init__(
        self,
        threads: int | None = None,
        poison: bool = False,
        isa: str | None = None,
        repack_bytes: int | None = None,
        patient: bool = False,
    ) -> None:
        """`poison` fills every allocation with NaN, and `isa` forces an instruction set by name.

        Weights beyond `repack_bytes`, by default three quarters of the free memory, stay in their file.
        `patient` threads stay awake while another device takes its turn.
        """
        if threads is not None and threads < 1:
            raise PunaError(f"the number of threads must be at least 1, not {threads}")
        self.threads = threads or host.usable_cores()
        self.isa = choose_isa(host_features(), isa)
        plural = "s" if self.threads > 1 else ""
        self.description = f"{host.processor_name()}, {self.isa.name}, {self.threads} thread{plural}"
        self._repack_bytes = self.free_bytes() * 3 // 4 if repack_bytes is None else repack_bytes
        self._allocator = Allocator(poison)
        self._compiler = Compiler(self.isa)
        self._pool = Pool(self._compiler, self.threads, patient)

    def free_bytes(self) -> int:
        return host.available_bytes()

    def load_matrix(self, parts: Sequence[Tensor], gated: bool = False) -> Matrix:
        return Matrix(tuple(map(self._load_part, parts)), gated)

    def _load_part(self, tensor: Tensor) -> Part:
        (rows, columns), lanes, format = tensor.shape, self.isa.lanes, as_held(tensor.format)
        source = tensor.data.reshape(rows, -1)
        if source.size > self._repack_bytes:
            return Part(format, rows, columns, source, mapped=True)
        self._repack_bytes -= source.size
        count, panel_bytes = ceil_div(rows, lanes), lanes * source.shape[1]
        part = Part(format, rows, columns, self._allocator.packed(count, panel_bytes), mapped=False)
        kernel = self._compiler.kernel(weights.repack, format)
        whole: dict[str, Argument] = {"out": part.data, "source": source, "rows": rows, "blocks": part.blocks}
        at_once = max(1, _REPACK_BYTES_AT_ONCE // panel_bytes)
        for first in range(0, count, at_once):
            end = min(first + at_once, count)
            per_item = ceil_div(end - first, 2 * self.threads)
            arguments = whole | {"first": first, "end": end, "per_item": per_item}
            self._pool.run(Program([[Call(kernel, 2 * self.threads, arguments)]]))
            release_file_pages(source[first * lanes : end * lanes])
        return part

    def dequantize(self, matrix: Matrix) -> Floats:
        [part] = matrix.parts
        out = self._allocator.allocate(part.rows, 4 * part.columns).view(np.float32)
        kernel = self._compiler.kernel(weights.look_up, part.format, part.mapped)
        ids = np.arange(part.rows)
        arguments: dict[str, Argument] = {"out": out, "weights": part.data, "ids": ids, "blocks": part.blocks}
        self._pool.run(Program([[Call(kernel, part.rows, arguments)]]))
        return out

    def rows(self, count: int, width: int) -> Rows:
        memory = self._allocator.allocate(count, spaced(4 * width)).view(np.float32)
        return Rows(memory, count, width, memory.shape[1])

    def write(self, rows: Rows, values: Floats) -> None:
        rows.memory[: rows.count, : rows.width] = values

    def read(self, rows: Rows) -> Floats:
        return np.array(rows.memory[: rows.count, : rows.width])

    def grow(self, cache: Bytes | None, byte_count: int) -> Bytes:
        grown = self._allocator.allocate(byte_count)
        if cache is not None:
            grown[: cache.size] = cache
        return grown

    def copy(self, cache: Bytes, to: int, source: int, byte_count: int) -> None:
        cache[to : to + byte_count] = cache[source : source + byte_count]

    def bucket(self, shape: StepShape) -> StepShape:
        """Padding costs memory but no time, since kernels read the true counts from the step."""
        tokens, sequences, logits = map(_bucket, shape[:3])
        return StepShape(tokens, sequences, logits, _bucket(max(shape.pages, 4096)), shape.generating)

    def recorder(self, room: StepShape) -> CpuRecorder:
        return CpuRecorder(self._compiler, self._pool, self._allocator, room)

    def sample(self, logits: Rows, draws: Sequence[Draw]) -> Drawn:
        rows = logits.memory[:, : logits.width]
        return Drawn([draw_token(self._compiler, rows[index], draw) for index, draw in enumerate(draws)])

    def score(self, logits: Rows, targets: Sequence[int], base: Distributions | None, keep: bool) -> Scored:
        with np.errstate(invalid="ignore"):  # the caller finds NaN in the scores
            return score(np, np.asarray, logits.memory[: len(targets), : logits.width], targets, base, keep)

    def measure_limits(self) -> Limits:
        return measure_limits(self._compiler, self._pool, self.threads)

    def synchronize(self) -> None:
        """Nothing is ever in flight."""

    def close(self) -> None:
        self._pool.close()
        self._allocator.clear()
