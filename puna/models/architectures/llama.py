"""Llama 2 and 3, Mistral, Mixtral and SmolLM2."""

from puna.models.architectures.architecture import Traits
from puna.models.architectures.family import Family

FAMILIES = [Family("llama", Traits(experts=True))]
