"""Picks the devices, and says why when a model is not wholly on the GPU that the machine has."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from puna.engine.placement import Fitter, Placement
from puna.engine.runner import Runner
from puna.errors import PunaError
from puna.kernels.backend import Backend
from puna.kernels.cuda import driver_present, wake
from puna.kernels.split.backend import SplitBackend
from puna.models.architectures import Architecture
from puna.models.decoder import Decoder
from puna.models.loader import Part, load_decoder, require_memory
from puna.models.source import ModelSource


def gpu_index(device: str) -> int | None:
    """Check the name of a device. None stands for the CPU."""
    if device.lower() in ("none", "cpu"):
        return None
    if match := re.fullmatch(r"auto|cuda([0-9]{0,3})", device.lower()):
        return int(match[1] or 0)
    raise PunaError(f"unknown device {device!r}; use auto, none for the CPU, or one GPU such as CUDA0")


def open_backend(device: str, threads: int | None, notify: Callable[[str], None]) -> Backend:
    """Only "auto" falls back on the CPU."""
    if threads is not None and not 1 <= threads <= 1024:
        raise PunaError(f"the number of threads should be from 1 to 1024, not {threads}")
    index, automatic = gpu_index(device), device.lower() == "auto"
    if index is not None and (not automatic or driver_present()):
        wake(index)
        try:
            return _open_gpu(index, notify)
        except PunaError as error:
            if not automatic:
                raise
            notify(f"using the CPU, since the GPU cannot be used: {error}")

    from puna.kernels.cpu.backend import CpuBackend

    return CpuBackend(threads=threads)


def _open_gpu(index: int, notify: Callable[[str], None]) -> Backend:
    try:
        from puna.kernels.cuda.backend import CudaBackend
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        raise PunaError(
            f"{cause}; install puna with its `cuda` extra (`cuda12` for older drivers)"
        ) from error
    return CudaBackend(index=index, progress=notify)


class Wishes(NamedTuple):
    """What `load` was told about memory. None leaves the choice to puna."""

    gpu_layers: int | None
    cpu_experts: int | None
    context: int | None
    """Tokens of cache."""
    step_tokens: int | None
    threads: int | None
    device: str
    draft: Fitter | None = None
    """Another model, which will be wholly on the GPU."""


def place(
    source: ModelSource,
    architecture: Architecture,
    backend: Backend,
    wishes: Wishes,
    notify: Callable[[str], None],
    on_failure: ExitStack,
) -> tuple[Runner, Placement]:
    """Load the weights on `backend`, or as many as should be there."""
    fitter, whole = Fitter(source, architecture), Placement(n := len(architecture.layers), n + 1)
    placement = whole if backend.name == "CPU" else _choose(fitter, backend, wishes, notify)
    if placement is None:
        placement, backend = whole, open_backend("none", wishes.threads, notify)
        on_failure.callback(backend.close)
    if placement.whole:
        _warn_of_disk(source.weight_bytes, backend, notify)
        return Runner(load_decoder(source, architecture, backend), backend), placement
    split, hosted = _beside_cpu(backend, wishes.threads), fitter.weight_bytes(placement, on_gpu=False)
    on_failure.callback(split.close)
    notify(f"{_in_words(placement)}; {hosted / 2**30:,.1f} GiB on the CPU ({split.host.description})")
    _warn_of_disk(hosted, split.host, notify)
    decoder = load_split(source, architecture, split, placement)
    if not split.prepare_streaming():
        notify("the GPU has no room to stream weights through, so prompts will be slow; lower -ngl")
    return Runner(decoder, split), placement


def load_split(
    source: ModelSource, architecture: Architecture, split: SplitBackend, placement: Placement
) -> Decoder:
    def loader(part: Part) -> Backend:
        if placement.on_gpu(part):
            return split
        return split.hosting_tables if part.role == "embedding" else split.hosting

    return load_decoder(source, architecture, split, loader)


def _choose(fitter: Fitter, gpu: Backend, wishes: Wishes, notify: Callable[[str], None]) -> Placement | None:
    """None for the CPU alone."""
    choices, free = list(fitter.choices(wishes.gpu_layers, wishes.cpu_experts)), gpu.free_bytes()
    if wishes.gpu_layers is not None:
        remedy = "lower -ngl, or leave it out for puna to choose"
        require_memory(gpu, fitter.weight_bytes(choices[0]), "the weights", remedy)
        return choices[0]
    context, draft = wishes.context or fitter.least_context, wishes.draft
    beside = draft.need(next(draft.choices(None, None)), context, None) if draft else 0
    needs = {choice: beside + fitter.need(choice, context, wishes.step_tokens) for choice in choices}
    chosen = next((choice for choice in choices if needs[choice] <= free), None)
    if chosen is None and context > fitter.least_context:
        notify(f"a cache of {context:,} tokens does not fit on the GPU; so long a text needs -dev none")
        return _choose(fitter, gpu, wishes._replace(context=None), notify)
    if chosen is None and wishes.device.lower() != "auto":
        require_memory(gpu, min(needs.values()), "any part of the model", "use the CPU (-dev none)")
    if chosen != choices[0]:
        notify(
            f"with a cache of {context:,} tokens the GPU would need {needs[choices[0]] / 2**20:,.0f} MiB and "
            f"has {free / 2**20:,.0f} free, so {'the CPU takes a share' if chosen else 'it is not used'}"
        )
    return chosen


def _in_words(placement: Placement) -> str:
    layers, gpu_layers, cpu_experts, _ = placement
    experts = f", without the experts of the first {cpu_experts}" if cpu_experts else ""
    flags = f"-ngl {gpu_layers}" + f" -ncmoe {cpu_experts}" * bool(cpu_experts)
    return f"{gpu_layers} of {layers + 1} layers on the GPU{experts} ({flags})"


def _warn_of_disk(weight_bytes: int, backend: Backend, notify: Callable[[str], None]) -> None:
    if backend.name == "CPU" and weight_bytes > backend.free_bytes():
        notify("the model is larger than the free memory, so each token will read part of it from disk")


def _beside_cpu(gpu: Any, threads: int | None) -> SplitBackend:
    from puna.kernels.cpu.backend import CpuBackend
    from puna.kernels.split.bus import Bus

    return SplitBackend(gpu, CpuBackend(threads=threads, patient=True), Bus(gpu.gpu))
