"""Flat bytes from one GGUF format to another, in pieces that several threads work on."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from threading import Lock
from typing import NamedTuple, TypeVar

import numpy as np

from puna.kernels.cpu import recoding as cpu
from puna.kernels.cpu.compiler import Compiler, host_features
from puna.kernels.cpu.isa import choose_isa
from puna.kernels.cuda import recoding as cuda
from puna.kernels.formats import FORMATS, Bytes, Format
from puna.kernels.operands import Floats
from puna.kernels.quantizing.arrays import Array, default_threads, row_bands
from puna.kernels.rounding import ceil_div

T = TypeVar("T")

_CPU_PIECE_WEIGHTS, _GPU_PIECE_WEIGHTS = 1 << 20, 1 << 23
_compiling = Lock()


class Recoded(NamedTuple):
    data: Array
    error: float
    """The sum of the squared errors. It is not finite if a weight is not, or is too large for the format."""
    energy: float
    """The sum of the squared weights."""


def pieces(
    data: Bytes,
    columns: int,
    source: Format,
    target: Format,
    importance: Floats | None = None,
    gpu: int | None = None,
) -> Iterator[Callable[[], Recoded]]:
    """Jobs for runs of whole rows. Floats are always made by the CPU, which is faster than the way back."""
    on_cpu = gpu is None or not target.quantized
    recode = recode_on_cpu if on_cpu else partial(_through_gpu, gpu)
    rows = data.reshape(-1, source.byte_count(columns))
    for band in row_bands(len(rows), columns, _CPU_PIECE_WEIGHTS if on_cpu else _GPU_PIECE_WEIGHTS):
        yield partial(recode, rows[band].reshape(-1), source, target, importance)


def in_order(jobs: Iterable[Callable[[], T]], threads: int | None) -> Generator[T, None, None]:
    """The jobs' results. Only a few are ever ahead of the reader, who works while they run."""
    threads = threads or default_threads()
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[T]] = deque()
    try:
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def joined(jobs: Iterable[Callable[[], Recoded]], threads: int | None) -> Recoded:
    data, errors, energies = zip(*in_order(jobs, threads), strict=True)
    return Recoded(np.concatenate(data), sum(errors), sum(energies))


def usable_importance(importance: Floats) -> bool:
    return bool(((importance >= 0) & np.isfinite(importance)).all())


def _scaled(importance: Floats) -> Floats:
    """Within a range where the kernels' sums neither overflow nor vanish."""
    return np.maximum(importance / (importance.max() or 1), 1e-12).astype(np.float32)


def _weight_count(data: Array, format: Format) -> int:
    return int(data.size) // format.block_bytes * format.block_weights


@cache
def _compiler() -> Compiler:
    return Compiler(choose_isa(host_features()))


def recode_on_cpu(data: Bytes, source: Format, target: Format, importance: Floats | None = None) -> Recoded:
    with _compiling:
        kernel = _compiler().kernel(cpu.recode, source, target, importance is not None and target.quantized)
    weights = np.ones(1, np.float32) if importance is None else _scaled(importance)
    count, tile_bytes = _weight_count(data, source), source.byte_count(cpu.TILE_WEIGHTS)
    whole, total = count // cpu.TILE_WEIGHTS, ceil_div(count, cpu.TILE_WEIGHTS)
    out = np.empty((total, target.byte_count(cpu.TILE_WEIGHTS)), np.uint8)
    squares = np.empty((total, 2), np.float32)
    padded = np.zeros((total - whole, tile_bytes), np.uint8)
    padded.reshape(-1)[: data.size % tile_bytes] = data[whole * tile_bytes :]
    for at, tiles in (0, data[: whole * tile_bytes].reshape(whole, tile_bytes)), (whole, padded):
        kernel.run(
            out=out[at:],
            data=tiles,
            tiles=len(tiles),
            squares=squares[at:],
            importance=weights,
            columns=weights.size,
            first=at * cpu.TILE_WEIGHTS,
        )
    return Recoded(out.reshape(-1)[: target.byte_count(count)], *squares.sum(0, np.float64).tolist())


def dequantize_on_gpu(data: Array, source: Format, target: Format) -> Array:
    import cupy

    from puna.kernels.cuda.launching import launch

    count = _weight_count(data, source)
    with data.device:
        out = cupy.empty(target.byte_count(count), np.uint8)
        aligned = data.copy() if data.data.ptr % 16 else data
        launch(
            partial(cuda.dequantize_kernel, source, target, count),
            out,
            aligned,
            count // source.block_weights,
        )
    return out


def quantize_on_gpu(data: Array, source: Format, target: Format, importance: Floats | None) -> Recoded:
    import cupy

    from puna.kernels.cuda.launching import launch

    if source.quantized:
        data, source = dequantize_on_gpu(data, source, FORMATS["F32"]), FORMATS["F32"]
    count, threads = _weight_count(data, source), cuda.QUANTIZE_THREADS
    with data.device:
        out = cupy.empty(target.byte_count(count), np.uint8)
        squares = cupy.empty((ceil_div(count, threads * target.group) * threads // 32, 2), np.float32)
        weighting = (None, 1) if importance is None else (cupy.asarray(_scaled(importance)), importance.size)
        kernel = partial(cuda.quantize_kernel, source, target, importance is not None, count)
        launch(kernel, out, squares, data, count // target.block_weights, *weighting)
        return Recoded(out, *squares.get().sum(0, np.float64).tolist())


def _through_gpu(
    gpu: int | None, data: Bytes, source: Format, target: Format, importance: Floats | None
) -> Recoded:
    import cupy

    with cupy.cuda.Device(gpu):
        result = quantize_on_gpu(cupy.asarray(data), source, target, importance)
        return result._replace(data=result.data.get())
