"""LoRA adapters in GGUF files. Their terms are added as the model runs, so its weights stay as they are."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.models.architectures import Architecture, outline
from puna.models.gguf_file import read_gguf
from puna.models.source import LowRank, ModelSource
from puna.models.vectors import floats

Lora = str | os.PathLike[str] | tuple[str | os.PathLike[str], float]
"""An adapter's file, with a scale if that is not 1."""

MAX_RANK = 4096

_NOT_MATMULS = re.compile(r"position_embd|per_layer_token_embd|ssm_conv1d")


def adapted(source: ModelSource, adapters: Sequence[Lora] | os.PathLike[str]) -> ModelSource:
    """The terms of several adapters for one matrix become one, of their ranks together."""
    if isinstance(adapters, str | os.PathLike):
        adapters = [adapters]
    terms = dict(source.adapters)
    for adapter in adapters:
        path, scale = adapter if isinstance(adapter, tuple) else (adapter, 1.0)
        if not isfinite(scale):
            raise PunaError(
                f"{os.fspath(path)}: the scale of an adapter should be a finite number, not {scale}"
            )
        for name, term in _terms(read_gguf(Path(path)), scale, source, outline(source)):
            if earlier := terms.get(name):
                term = LowRank(np.vstack([earlier.down, term.down]), np.hstack([earlier.up, term.up]))
            terms[name] = term
    return replace(source, adapters=terms) if adapters else source


def _terms(
    adapter: ModelSource, scale: float, base: ModelSource, architecture: Architecture
) -> Iterator[tuple[str, LowRank]]:
    if (adapter.text("general.type", ""), adapter.text("adapter.type", "")) != ("adapter", "lora"):
        raise adapter.error("not a LoRA adapter")
    if (family := adapter.text("general.architecture")) != architecture.name:
        raise adapter.error(f"an adapter for {family}, but {base.path.name} is {architecture.name}")
    if adapter.has("adapter.alora.invocation_tokens"):
        raise adapter.error("adapters that start at certain tokens (aLoRA) are not supported")
    if not adapter.tensors:
        raise adapter.error("holds no tensors")
    alpha = adapter.number("adapter.lora.alpha", 0.0)
    for name in dict.fromkeys(re.sub(r"\.lora_[ab]$", "", name) for name in adapter.tensors):
        if name in adapter.tensors:
            raise adapter.error(f"tensor {name} is not half of a LoRA pair, and cannot be applied")
        if name not in base.tensors:
            raise adapter.error(
                f"adapts {name}, which {base.path.name} does not have; is it for another model?"
            )
        if len(shape := base.tensors[name].shape) != 2 or not _adaptable(name, architecture):
            raise adapter.error(
                f"adapting {name} is not supported in {architecture.name}; merge the adapter first"
            )
        rank = adapter.tensors.get(f"{name}.lora_b", base.tensors[name]).shape[-1]
        if rank > MAX_RANK and f"{name}.lora_b" in adapter.tensors:
            raise adapter.error(f"the term for {name} has rank {rank}, and the limit is {MAX_RANK}")
        (rows, columns), embedding = shape, name == "token_embd.weight"
        # An embedding's first half has a row for each token.
        b = _matrix(adapter, f"{name}.lora_b", (columns, rank) if embedding else (rows, rank))
        a = _matrix(adapter, f"{name}.lora_a", (rows, rank) if embedding else (rank, columns))
        with np.errstate(all="ignore"):
            a, b = a.astype(np.float16), (b * (scale * (alpha / rank or 1))).astype(np.float16)
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise adapter.error(f"at a scale of {scale:g}, the term for {name} is NaN or too large")
        yield name, LowRank(down=b.T, up=a) if embedding else LowRank(down=a, up=b)


def _matrix(adapter: ModelSource, name: str, shape: tuple[int, int]) -> NDArray[Any]:
    return floats(adapter.tensor(name, *shape)).reshape(shape)


def _adaptable(name: str, architecture: Architecture) -> bool:
    """A term cannot be added to a result that its matmul has already activated or capped."""
    capped = name == "output.weight" and architecture.softcap
    activated = name.endswith("ffn_up.weight") and not architecture.traits.gated
    return not (capped or activated or _NOT_MATMULS.search(name))
