"""Compiling `.cu` sources to cubins with NVRTC. This needs no GPU."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from puna.errors import PunaError
from puna.kernels.cuda.device import Program
from puna.storage import cached_build

SOURCES = Path(__file__).parent


def compile_program(program: Program, arch: int, announce: Callable[[], None] = lambda: None) -> bytes:
    """The cubin for compute capability `arch`. `announce` is called if it is not in the cache."""
    version = _nvrtc_version()
    if arch >= 100 and version[0] < 13:  # which crashes on these kernels
        raise PunaError("a Blackwell GPU needs CUDA 13: update the driver and install puna[cuda]")
    options = [
        f"-arch=sm_{arch}{'a' if arch == 90 else ''}",
        "-std=c++17",
        "-default-device",
        "-lineinfo",
        *(f"-D{name}={value if isinstance(value, str) else int(value)}" for name, value in program.defines),
    ]

    def build() -> bytes:
        announce()
        return _run_nvrtc(program.source, options)

    return cached_build("cuda", repr((program.source, options, version, _digest(program.source))), build)


@cache
def _nvrtc_version() -> list[int]:
    try:
        _, *version = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise PunaError("NVRTC is missing: install puna with the extra [cuda] or [cuda12]") from error
    return list(version)


@cache
def _digest(name: str) -> str:
    """Of a source and all that it includes."""
    text = (SOURCES / name).read_text("utf-8")
    included = "".join(map(_digest, re.findall(r'#include "(.+)"', text)))
    return hashlib.sha256((text + included).encode()).hexdigest()


def _run_nvrtc(source: str, options: list[str]) -> bytes:
    _, handle = nvrtc.nvrtcCreateProgram((SOURCES / source).read_bytes(), source.encode(), 0, [], [])
    try:
        arguments = [option.encode() for option in (*options, f"-I{SOURCES}")]
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(arguments), arguments)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(handle, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
            errors = [line for line in log.splitlines() if "error" in line] or [status.name]
            raise PunaError(f"NVRTC cannot compile {source}: {errors[0]}") from RuntimeError(log)
        return _fetch(handle, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _fetch(handle: object, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(get_size(handle)[1])
    get_bytes(handle, buffer)
    return bytes(buffer)
