"""SmolLM3, in which every fourth layer knows no positions."""

from puna.models.architectures import rotary
from puna.models.architectures.architecture import Architecture
from puna.models.architectures.family import Family
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    return architecture.changed(lambda index, mixer: rotary.unturned(mixer) if index % 4 == 3 else mixer)


FAMILIES = [Family("smollm3", refine=refine)]
