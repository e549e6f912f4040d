"""Fast GGUF inference on CUDA and on the CPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from puna.errors import OutOfMemoryError, PunaError

if TYPE_CHECKING:
    from puna.engine.answer import TokenLogprob
    from puna.engine.generation import Generation, Timing
    from puna.engine.model import Model, load
    from puna.engine.settings import Constraint, Sampling
    from puna.models.chat import Message

__version__ = "0.3.0"
__all__ = [
    "Constraint",
    "Generation",
    "Message",
    "Model",
    "OutOfMemoryError",
    "PunaError",
    "Sampling",
    "Timing",
    "TokenLogprob",
    "load",
]

# Imported on first use, so that `puna --help` does not wait for NumPy.
_HOMES = {
    "Constraint": "engine.settings",
    "Generation": "engine.generation",
    "Message": "models.chat",
    "Model": "engine.model",
    "Sampling": "engine.settings",
    "Timing": "engine.generation",
    "TokenLogprob": "engine.answer",
    "load": "engine.model",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'puna' has no attribute {name!r}")
    return getattr(import_module(f"puna.{_HOMES[name]}"), name)
