"""Gemma 4: shared caches, an embedding for each layer, and experts beside the dense block."""

from dataclasses import replace

from puna.kernels.operands import Attention
from puna.models.architectures import gemma
from puna.models.architectures.architecture import Architecture
from puna.models.architectures.family import Family
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    """Each of the last layers reads the cache of the latest layer of its kind that has one."""
    layers, unused = list(architecture.layers), set(architecture.absorbed)
    owners = len(layers) - model.integer("attention.shared_kv_layers", 0, high=len(layers) - 1)
    latest = {layer.mixer: index for index, layer in enumerate(layers[:owners])}
    for index, layer in enumerate(layers[owners:], owners):
        if not isinstance(layer.mixer, Attention) or layer.mixer not in latest:
            raise model.error(f"layer {index} shares a cache, but no earlier layer has one like it")
        layers[index] = replace(layer, mixer=replace(layer.mixer, appends=False), owner=latest[layer.mixer])
        unused |= {f"blk.{index}.attn_{part}.weight" for part in ("k", "v", "k_norm")}
    return replace(
        architecture,
        layers=tuple(layers),
        absorbed=frozenset(unused),
        embedding_scale=architecture.width**0.5,
        input_width=model.integer("embedding_length_per_layer_input", 0),
    )


FAMILIES = [
    Family(
        "gemma4",
        replace(gemma.TRAITS, value_norm=True, experts=True),
        {"rope.freq_base_swa": 10000.0, "attention.scale": 1.0, "final_logit_softcapping": 30.0},
        refine,
    )
]
