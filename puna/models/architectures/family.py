"""What is particular to a family of models, as its differences from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from puna.models.architectures.architecture import Architecture, Traits
from puna.models.source import ModelSource, Value


@dataclass(frozen=True)
class Family:
    name: str
    """Its general.architecture in a GGUF."""
    traits: Traits = field(default_factory=Traits)
    defaults: Mapping[str, Value] = field(default_factory=dict)
    """For GGUF keys that a file may leave out. Keys go without the family's name, here and in `refine`."""
    refine: Callable[[ModelSource, Architecture], Architecture] = lambda _, architecture: architecture
    """Reads the keys that are the family's own."""
