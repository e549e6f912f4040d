"""Which weights go on the GPU when not all of them do."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from puna.engine.cache import cache_bytes
from puna.kernels.cuda.matmul_plan import LARGEST_TILE
from puna.kernels.cuda.product import Routed
from puna.kernels.cuda.units import units_shape
from puna.kernels.split.link import RING_BYTES
from puna.models.architectures import Architecture
from puna.models.loader import Part, activation_widths
from puna.models.source import ModelSource

STEP_TOKENS, STREAMING_STEP_TOKENS = 512, 2048
"""The defaults. Each step of a prompt streams all the CPU's weights, so then larger steps pay."""
FIT_CONTEXT = 4096
"""Tokens of cache to leave room for, unless a context is given."""
SPLIT_HEADROOM = 512 << 20
"""Left free by a split, for longer texts and for other programs."""
_GRANULE = 2 << 20
"""The GPU rounds larger allocations up to this, and so wastes half of it on average."""


class Placement(NamedTuple):
    layers: int
    """Of the model, without the output."""
    gpu_layers: int
    """The last ones, of which the output matrix is one."""
    cpu_experts: int = 0
    """The first so many layers leave their experts with the CPU."""
    gpu_embedding: bool = True

    @property
    def streams(self) -> bool:
        return self.gpu_layers <= self.layers or self.cpu_experts > 0

    @property
    def whole(self) -> bool:
        return self.gpu_embedding and not self.streams

    def on_gpu(self, part: Part) -> bool:
        if part.layer is None:
            return part.role == "output" or self.gpu_embedding
        first = max(self.layers + 1 - self.gpu_layers, self.cpu_experts * (part.role == "experts"))
        return part.layer >= first

    def step_tokens(self, given: int | None) -> int:
        return given or (STREAMING_STEP_TOKENS if self.streams else STEP_TOKENS)


class Fitter:
    """Counts the GPU memory that one model needs, under any placement."""

    def __init__(self, source: ModelSource, architecture: Architecture) -> None:
        self._architecture = a = architecture
        self.least_context = min(FIT_CONTEXT, a.context)
        self._matrices: Counter[Part] = Counter()
        self._landings: Counter[Part] = Counter()
        self._tied_bytes = 0
        self._vectors = sum(term.down.nbytes + term.up.nbytes for term in source.adapters.values())
        for name, shape in a.tensor_shapes():
            if len(shape) < 2 or not name.endswith(".weight"):
                self._vectors += 4 * prod(shape)
                continue
            size = prod(units_shape(source.tensors[name].format, prod(shape[:-1]), shape[-1]))
            part = Part(None, "output" if name == "output.weight" else "embedding")
            if name.startswith("blk."):
                part = Part(int(name.split(".")[1]), "experts" if "_exps" in name else "layer")
                self._landings[part] += size
            self._matrices[part] += size + _GRANULE // 2 * (size > _GRANULE // 2)
            if a.tied and name == "token_embd.weight":
                self._tied_bytes = size

    def choices(self, gpu_layers: int | None, cpu_experts: int | None) -> Iterator[Placement]:
        """Those that honour what is given, the fastest first. Experts leave first, as few are read."""
        a = self._architecture
        layers, routed = len(a.layers), any(layer.mixture for layer in a.layers)
        shared = a.tied and not a.input_width  # the output needs the table on the GPU anyway
        experts = min(cpu_experts or 0, layers) * routed
        if gpu_layers is not None:
            given = Placement(layers, min(gpu_layers, layers + 1), experts)
            yield given._replace(gpu_embedding=shared or not given.streams)
            return
        if not experts:
            yield Placement(layers, layers + 1)
        if cpu_experts is None and routed:
            yield from (Placement(layers, layers + 1, count, shared) for count in range(layers))
            experts = layers
        yield from (Placement(layers, count, experts, shared) for count in range(layers + 1, 0, -1))

    def weight_bytes(self, placement: Placement, on_gpu: bool = True) -> int:
        held = sum(size for part, size in self._matrices.items() if placement.on_gpu(part) == on_gpu)
        if not on_gpu:
            return held
        twice = self._architecture.tied and not placement.gpu_embedding
        return held + self._vectors + (self._tied_bytes if twice else 0)

    def need(self, placement: Placement, context: int, step_tokens: int | None) -> int:
        a, tokens = self._architecture, placement.step_tokens(step_tokens)
        widths = activation_widths(a)
        rows = 4 * (tokens * (sum(widths.values()) - a.vocabulary) + 64 * a.vocabulary)
        scratch = 2 * tokens * max(widths.get("hidden", 0), widths["qkv"])
        if mixture := next((layer.mixture for layer in a.layers if layer.mixture), None):
            staged = Routed(mixture.count, mixture.used, LARGEST_TILE).staged_rows(tokens)
            scratch += 2 * staged * a.width + 4 * tokens * mixture.used * (a.width + mixture.width)
        need = self.weight_bytes(placement) + cache_bytes(a.caches, context, tokens) + rows + scratch
        if placement.streams:
            landing = max((size for p, size in self._landings.items() if not placement.on_gpu(p)), default=0)
            need += landing + RING_BYTES + SPLIT_HEADROOM
        return need
