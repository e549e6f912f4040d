"""What is particular to a family of models, as its differences from Llama."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from puna.errors import PunaError
from puna.kernels.formats import Tensor
from puna.models.architectures.architecture import Architecture, Traits
from puna.models.rearranging import computed, half_of
from puna.models.source import Fields, ModelSource, Value


def unconvertible(config: Fields, key: str) -> PunaError:
    return config.error(f"a checkpoint with this {key} cannot be converted")


@dataclass(frozen=True)
class Draft:
    """A checkpoint on its way to becoming a GGUF."""

    config: Fields
    metadata: dict[str, Value]
    tensors: dict[str, Tensor]
    """Under their GGUF names. Shapes are checked last, so a change must wait until the bytes are read."""

    def change(self, endings: str | tuple[str, ...], change: Callable[[Tensor], Tensor]) -> None:
        self.tensors.update({name: change(t) for name, t in self.tensors.items() if name.endswith(endings)})

    def add_one(self, endings: str | tuple[str, ...]) -> None:
        """To the weights of norms that a checkpoint stores less one."""
        self.change(endings, lambda tensor: computed(tensor, lambda values: values + 1))

    def take(self, ending: str) -> Iterator[tuple[str, Tensor]]:
        """Removes each tensor whose name ends so, and gives it with the rest of its name."""
        for name in [name for name in self.tensors if name.endswith(ending)]:
            yield name.removesuffix(ending), self.tensors.pop(name)

    def part_experts(self, kind: str, axis: int, alternating: bool = False) -> None:
        """Cut the weight, or the bias, of each ffn_gate_up_exps into a gate's and up's."""
        for block, both in self.take(f"ffn_gate_up_exps.{kind}"):
            for half, part in enumerate(("gate", "up")):
                self.tensors[f"{block}ffn_{part}_exps.{kind}"] = half_of(both, half, axis, alternating)


@dataclass(frozen=True)
class Family:
    """GGUF keys go without the family's name throughout."""

    name: str
    """Its general.architecture in a GGUF."""
    model_types: tuple[str, ...]
    """What config.json calls it, and any multimodal model around it."""
    traits: Traits = field(default_factory=Traits)
    defaults: Mapping[str, Value] = field(default_factory=dict)
    """For keys that a GGUF may leave out."""
    refine: Callable[[ModelSource, Architecture], Architecture] = lambda _, architecture: architecture
    """Reads the GGUF keys that are the family's own."""

    config: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for keys that config.json leaves out."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """From Llama's keys in config.json to the family's."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys of config.json that GGUF cannot express, each with the value that it implies."""
    names: Mapping[str, str] = field(default_factory=dict)
    """From a checkpoint's names to GGUF's, without the layer's number and usually without the suffix."""
    convert: Callable[[Draft], None] = lambda _: None
    """Writes the family's own keys, and gives its tensors their GGUF layout."""
