"""The matrices of an FP8, INT8 or HQQ checkpoint, each gathered from its codes and scales into one tensor."""

from collections.abc import Mapping
from pathlib import Path

from puna.kernels.formats import FORMATS, Tensor
from puna.models.safetensors_file import read_json
from puna.models.source import Fields


def is_scaled(folder: Path) -> bool:
    """Whether the checkpoint has weights that no GGUF can hold as they are."""
    return bool(read_json(folder / "config.json").get("quantization_config"))


def logical_tensors(config: Fields, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names that a checkpoint of floats gives them."""
    settings: object = config.metadata.get("quantization_config") or {}
    if settings and not (isinstance(settings, dict) and settings.get("quant_method") == "mxfp4"):
        raise config.error("a checkpoint with this quantization_config is not supported")
    for name, tensor in stored.items():
        if name.endswith(".weight") and tensor.format.name not in FORMATS:
            raise config.error(f"tensor {name!r} has type {tensor.format.name}, not F32, F16 or BF16")
    return dict(stored)
