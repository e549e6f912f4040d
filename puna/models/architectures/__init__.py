"""The families of models that puna runs. Each is a small file with its differences from Llama."""

from collections.abc import Callable
from dataclasses import replace

from puna.models.architectures import (
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral3,
    phi3,
    qwen,
    qwen35,
    rotary,
    smollm3,
)
from puna.models.architectures.architecture import Architecture
from puna.models.architectures.family import Family
from puna.models.architectures.settings import read_settings
from puna.models.source import ModelSource

__all__ = ["FAMILIES", "Architecture", "check_tensors", "describe", "outline"]

FAMILIES: dict[str, Family] = {
    family.name: family
    for module in (llama, mistral3, smollm3, granite, phi3, qwen, qwen35, gemma, gemma4, gpt2, gpt_oss)
    for family in module.FAMILIES
}


def describe(source: ModelSource, context: int | None = None) -> Architecture:
    """The architecture of `source`, once it is sure to hold exactly the tensors that this calls for."""
    architecture = outline(source, context)
    architecture.check_context(context or 0)
    check_tensors(source, architecture)
    return architecture


def outline(source: ModelSource, context: int | None = None) -> Architecture:
    """The architecture that the metadata calls for, even if `source` has no tensors yet.

    `context` is the longest sequence to come, if that is known. LongRoPE turns short ones differently.
    """
    name = source.text("general.architecture")
    if name not in FAMILIES:
        raise source.error(f"architecture {name!r} is not supported; puna runs {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    metadata = {f"{name}.{key}": value for key, value in family.defaults.items()} | dict(source.metadata)
    model = replace(source, metadata=metadata, prefix=f"{name}.")
    if context and rotary.SHORT in source.tensors and context <= (original := rotary.original_context(model)):
        metadata[f"{name}.context_length"] = original
    return family.refine(
        model, read_settings(model, family.traits, len(source.texts("tokenizer.ggml.tokens")))
    )


def check_tensors(source: ModelSource, architecture: Architecture, spell: Callable[[str], str] = str) -> None:
    """`spell` gives the name by which the user's files know a tensor."""
    unused = set(source.tensors) - architecture.absorbed
    for name, shape in architecture.tensor_shapes():
        source.tensor(name, *shape, known_as=spell(name))
        unused.remove(name)
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise source.error(
            f"tensor {spell(min(unused))}{others} would go unused, so the output would be wrong"
        )
