"""One GPU as the driver sees it: memory, kernels, launches and graphs, all on one stream."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike, NDArray

from puna.errors import OutOfMemoryError, PunaError
from puna.kernels.cuda.compiler import compile_program
from puna.kernels.cuda.device import Device, Kernel, Program

Array = Any
"""A CuPy array."""
Argument = Array | int | ctypes.Structure | ctypes.c_void_p | None

OLDEST_ARCH = 75
HEADROOM = 192 << 20
"""Not counted as free: kernels, graphs and scratch need it after the weights and the cache are placed."""


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[Argument, ...]


def address(array: Array | None) -> int:
    return 0 if array is None else int(array.data.ptr)


def check(result: tuple[Any, ...]) -> None:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise PunaError(f"the GPU failed: {result[0].name}")


class Gpu:
    def __init__(
        self, index: int, device: Device | None, poison: bool, progress: Callable[[str], None] | None
    ) -> None:
        try:
            self._card = cupy.cuda.Device(index)
            self._card.use()
            properties = cupy.cuda.runtime.getDeviceProperties(index)
            self.stream = cupy.cuda.Stream(non_blocking=True)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            too_old = "InsufficientDriver" in str(error)
            remedy = "update the driver or install puna[cuda12]" if too_old else "check nvidia-smi"
            raise PunaError(f"CUDA device {index} cannot be used ({error}): {remedy}") from error
        name = properties["name"].decode()
        self._arch = 10 * properties["major"] + properties["minor"]
        if self._arch < OLDEST_ARCH:
            raise PunaError(f"the {name} is too old: puna needs compute capability 7.5 (Turing) or later")
        sizes = properties["multiProcessorCount"], properties["sharedMemPerMultiprocessor"]
        self.device = device or Device(name, self._arch, *sizes)
        self.poison = poison
        self._to_tell = [progress] if progress else []
        self._scratch: dict[str, Array] = {}
        self._modules: dict[Program, Any] = {}
        self._functions: dict[tuple[Program, str], Any] = {}

    def enter(self) -> None:
        """Make this the calling thread's GPU."""
        self._card.use()

    def free_bytes(self) -> int:
        return max(0, int(self._card.mem_info[0]) - HEADROOM)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> Array:
        """Outside CuPy's pool, so that freed memory goes back to the card and a sanitizer sees overruns."""
        self.enter()
        size = prod(shape) * np.dtype(dtype).itemsize
        try:
            memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if "MemoryAllocation" not in str(error):
                raise
            need, free = size >> 20, self.free_bytes() >> 20
            message = f"the {self.device.name} is out of memory: {need:,} MiB more needed, {free:,} MiB free"
            raise OutOfMemoryError(message) from error
        array = cupy.ndarray(shape, dtype, memory)
        if self.poison:
            self.fill(array, 0xFF)
        return array

    def scratch(self, name: str, byte_count: int, zeros: bool = False) -> Array:
        """A buffer that all operations share, as they run one at a time. A larger need replaces it."""
        if name not in self._scratch or self._scratch[name].nbytes < byte_count:
            self._scratch[name] = self.empty((max(byte_count, 4096),))
            if zeros:
                self.fill(self._scratch[name], 0)
        return self._scratch[name]

    def close(self) -> None:
        self.stream.synchronize()
        self._scratch.clear()

    def pinned(self, byte_count: int) -> NDArray[np.uint8]:
        """Host memory that kernels and copies reach directly."""
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(byte_count), np.uint8, byte_count)

    def fill(self, array: Array, byte: int) -> None:
        array.data.memset_async(byte, array.nbytes, self.stream)

    def upload(self, array: Array, values: NDArray[Any]) -> None:
        """To the start of `array`. The driver has its own copy of pageable `values` when this returns."""
        assert values.flags.c_contiguous and values.nbytes <= array.nbytes
        array.data.copy_from_host_async(values.ctypes.data, values.nbytes, self.stream)

    def download(self, values: NDArray[Any], array: Array) -> None:
        """The top left corner of a 2-D `array`, once all queued work is done."""
        runtime, width = cupy.cuda.runtime, values.strides[0]
        ends = (values.ctypes.data, width, address(array), array.strides[0])
        runtime.memcpy2DAsync(*ends, width, len(values), runtime.memcpyDeviceToHost, self.stream.ptr)
        self.stream.synchronize()

    def copy(self, to: Array, source: Array, byte_count: int) -> None:
        to.data.copy_from_device_async(source.data, byte_count, self.stream)

    def run(self, launches: Sequence[Launch]) -> None:
        """Once a matmul has spread over an empty GPU, each kernel may start while the one before runs."""
        self.load({launch.kernel for launch in launches})
        overlap = self.device.dependent_launch and self.device.arch >= 90
        spread = False
        for launch in launches:
            self._launch(launch, overlap and spread)
            spread |= launch.kernel.name == "matmul"

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that runs `launches`, as one graph."""
        if not (self.device.graphs and launches):
            return lambda: self.run(launches)
        self.load({launch.kernel for launch in launches})
        self.stream.begin_capture()
        try:
            self.run(launches)
        finally:
            graph = self.stream.end_capture()
        return lambda: graph.launch(self.stream)

    def _announce(self) -> None:
        with suppress(IndexError):  # of the compiling threads, only the first finds a listener
            self._to_tell.pop()("compiling GPU kernels (once on this machine)")

    def load(self, kernels: Set[Kernel]) -> None:
        """Make kernels ready to launch, compiling in parallel those that need it."""
        self.enter()
        if missing := list({kernel.program for kernel in kernels} - self._modules.keys()):
            with ThreadPoolExecutor(os.cpu_count()) as pool, tempfile.TemporaryDirectory() as folder:
                cubins = pool.map(
                    lambda program: compile_program(program, self._arch, self._announce), missing
                )
                for index, (program, cubin) in enumerate(zip(missing, cubins, strict=True)):
                    path = Path(folder, f"{index}.cubin")  # CuPy loads a cubin only by its path
                    path.write_bytes(cubin)
                    self._modules[program] = cupy.RawModule(path=str(path))
                    self._modules[program].compile()
        for kernel in kernels:
            if (key := (kernel.program, kernel.name)) not in self._functions:
                self._functions[key] = self._modules[kernel.program].get_function(kernel.name)
                # Kernels can share an SM only if they divide its L1 and shared memory alike.
                self._functions[key].preferred_shared_memory_carveout = 100 if self.device.arch == 90 else -1
            if kernel.shared_bytes > self._functions[key].max_dynamic_shared_size_bytes:
                self._functions[key].max_dynamic_shared_size_bytes = kernel.shared_bytes

    def _launch(self, launch: Launch, overlap: bool) -> None:
        """Through the driver, because CuPy has no dependent launch."""
        kernel = launch.kernel
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = kernel.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes, config.hStream = kernel.shared_bytes, driver.CUstream(self.stream.ptr)
        if overlap:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        values = [_to_c(argument) for argument in launch.arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        function = driver.CUfunction(self._functions[kernel.program, kernel.name].kernel.ptr)
        check(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))


def _to_c(argument: Argument) -> Any:
    if isinstance(argument, int):
        return ctypes.c_int(argument)
    if isinstance(argument, ctypes.Structure | ctypes.c_void_p):
        return argument
    return ctypes.c_void_p(address(argument))
