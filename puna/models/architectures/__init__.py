"""The families of models that puna runs. Each is one function from metadata to an `Architecture`."""

from puna.models.architectures import llama
from puna.models.architectures.architecture import Architecture
from puna.models.source import ModelSource

__all__ = ["Architecture", "describe"]

FAMILIES = {"llama": llama.describe}


def describe(source: ModelSource) -> Architecture:
    """The architecture of `source`, once it is sure to hold exactly the tensors that this calls for."""
    name = source.text("general.architecture")
    if name not in FAMILIES:
        raise source.error(f"architecture {name!r} is not supported; puna runs {', '.join(FAMILIES)}")
    architecture = FAMILIES[name](source)
    unused = set(source.tensors) - architecture.absorbed
    for tensor, shape in architecture.tensor_shapes():
        source.tensor(tensor, *shape)
        unused.remove(tensor)
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise source.error(f"tensor {min(unused)}{others} would go unused, so the output would be wrong")
    return architecture
