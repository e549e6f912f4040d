"""The matrices of an FP8, INT8 or HQQ checkpoint, each gathered from its codes and scales into one tensor."""

from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Tensor
from puna.kernels.quantizing.arrays import STORAGE, Array
from puna.kernels.quantizing.assembly import hqq_tensor, scaled_tensor
from puna.kernels.quantizing.hqq import Hqq, checked_layout, layout
from puna.kernels.rounding import ceil_div
from puna.models.checkpoints.json_file import read_fields
from puna.models.source import Fields

HQQ_PACKINGS = {8: "8bit_u8", 4: "4bit_u8", 3: "3bit_32", 2: "2bit_u8", 1: "1bit_u8"}

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "hqq", "mxfp4")
_COMPRESSIONS = (*(f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "mxfp8")), "dense")
_FOR_ACTIVATIONS = (
    *("activation_scale", "input_scale", "input_scale_ub", "input_zero_point", "output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
)
"""Endings of the names of tensors that only other engines' activations and caches need."""
_SCALED_FIELDS = ("scale_inv", "scale", "zero_point", "g_idx", "shape")
_HQQ_FIELDS = (
    *("W_q", "scale", "zero", "nbits", "group_size", "shape", "axis", "packing", "unpack_view_dtype"),
    *("view_as_float", "quant_scale", "quant_zero", "compute_dtype", "offload_meta", "encoded_state_dict"),
    *("stores_quant_config", "channel_wise", "optimize", "round_zero"),
)
_NUMBERS = {"BOOL": np.uint8, "U8": np.uint8, "I32": np.int32, "I64": np.int64}


def is_scaled(folder: Path) -> bool:
    """Whether the checkpoint has weights that no GGUF can hold as they are."""
    config = read_fields(folder / "config.json")
    return quantization(config).get("quant_method") not in (None, "mxfp4")


def quantization(config: Fields) -> dict[str, Any]:
    """The checkpoint's quantization_config, empty if it has none. Refuses those that cannot be read."""
    whole: Any = config.metadata
    inner = whole["text_config"] if isinstance(whole.get("text_config"), dict) else {}
    settings = whole.get("quantization_config") or inner.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise config.error("quantization_config should be a JSON object")
    if not settings:
        return settings
    allowed: dict[str, tuple[object, ...]] = {
        "quant_method": _METHODS,
        "fmt": (None, "e4m3"),
        "expert_dtype": (None, "fp8"),
        "format": (None, *_COMPRESSIONS),
    }
    refused = [f"{key} {settings.get(key)!r}" for key in allowed if settings.get(key) not in allowed[key]]
    if settings.get("transform_config"):
        refused.append("rotated weights")
    widths = (scheme.get("num_bits", 8) for scheme in _schemes(settings))
    refused += [f"{bits!r}-bit weights" for bits in widths if bits != 8]
    if refused:
        raise config.error(
            f"a quantization_config with {refused[0]} is not supported, only FP8, INT8, HQQ and MXFP4; "
            "use a GGUF of the model, or the checkpoint that this one was made from"
        )
    return settings


def logical_tensors(config: Fields, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names that a checkpoint of floats gives them."""
    settings, folder = quantization(config), config.path.parent
    method, tensors = settings.get("quant_method"), dict(stored)
    if method == "hqq":
        for layer in [name.removesuffix(".W_q") for name in stored if name.endswith(".W_q")]:
            fields = _take(tensors, f"{layer}.", _HQQ_FIELDS)
            try:
                matrix = _read_hqq(fields)
            except PunaError as error:
                raise PunaError(f"{folder}: HQQ layer {layer!r}: {error}") from error
            tensors[f"{layer}.weight"] = hqq_tensor(matrix, f"{folder}: HQQ layer {layer!r}")
    elif method not in (None, "mxfp4"):
        tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_FOR_ACTIVATIONS)}
        for key, codes in stored.items():
            coded = codes.format.name in ("F8_E4M3", "I8") and not key.endswith("_zero_point")
            if len(codes.shape) > 1 and (coded or key.endswith(".weight_packed")):
                del tensors[key]
                name = key.removesuffix("_packed")
                fields = _take(tensors, f"{name}_", _SCALED_FIELDS)
                tensors[name] = _read_scaled(codes, fields, settings, f"{folder}: tensor {name!r}")
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.format.name not in FORMATS:
            why = "which is not supported" if settings else "but config.json has no quantization_config"
            raise PunaError(f"{folder}: tensor {name!r} has type {tensor.format.name}, {why}")
    return tensors


def as_array(tensor: Tensor) -> Array:
    """A view of floats, with bf16 as its bits, or of integers."""
    return tensor.data.view((STORAGE | _NUMBERS)[tensor.format.name]).reshape(tensor.shape)


def _take(tensors: dict[str, Tensor], prefix: str, keys: tuple[str, ...]) -> dict[str, Tensor]:
    """Remove those of a matrix's companions that are there."""
    return {key: tensors.pop(prefix + key) for key in keys if prefix + key in tensors}


def _read_scaled(codes: Tensor, fields: Mapping[str, Tensor], settings: dict[str, Any], label: str) -> Tensor:
    name = "FP8" if codes.format.name == "F8_E4M3" else "INT8"
    packed = codes.format.name == "I32"
    shape = (*codes.shape[:-1], codes.format.byte_count(codes.shape[-1]))
    *stack, rows, columns = shape
    if name == "INT8" and settings["quant_method"] != "compressed-tensors":
        raise PunaError(f"{label} holds packed FP4, which is not supported")
    declared = fields.get("shape")
    agrees = declared and declared.format.name in _NUMBERS and as_array(declared).tolist() == list(shape)
    if codes.format.name not in ("F8_E4M3", "I8") and not (packed and agrees):
        raise PunaError(f"{label} is packed, but not as four codes of 8 bits to each int32")
    if "g_idx" in fields or ("zero_point" in fields and fields["zero_point"].data.any()):
        raise PunaError(f"{label} has zero points or reordered groups, which are not supported")
    if (stored := fields.get("scale_inv") or fields.get("scale")) is None:
        raise PunaError(f"{label} has no scales")
    if stored.format.name in ("F8_E8M0", "U8"):
        with np.errstate(over="ignore"):
            scales = np.ldexp(np.float32(1), stored.data.astype(np.int32) - 127)
    elif stored.format.name in STORAGE:
        scales = as_array(stored)
    else:
        raise PunaError(f"{label} has scales of type {stored.format.name}, which is not supported")
    for block in (*_declared_blocks(settings), (rows, columns), (1, columns)) if prod(shape) else ():
        grid = (*stack, ceil_div(rows, block[0]), ceil_div(columns, block[1]))
        if grid == stored.shape or (len(stored.shape) < len(grid) and prod(grid) == scales.size):
            return scaled_tensor(name, codes.data.reshape(shape), scales.reshape(grid), block, label, packed)
    raise PunaError(f"{label} has shape {shape}, and its scales' {stored.shape} fit no block in config.json")


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """What compressed-tensors says of each group of weights."""
    if not isinstance(groups := settings.get("config_groups"), dict):
        return []
    schemes = (group.get("weights") for group in groups.values() if isinstance(group, dict))
    return [scheme for scheme in schemes if isinstance(scheme, dict)]


def _declared_blocks(settings: dict[str, Any]) -> list[tuple[int, int]]:
    """They cannot be told from the shapes, since a block at an edge may be partial."""
    declared = [settings.get("weight_block_size")]
    for scheme in _schemes(settings):
        declared += [scheme.get("block_structure"), [1, scheme.get("group_size")]]
    return [
        (block[0], block[1])
        for block in declared
        if isinstance(block, list)
        and len(block) == 2
        and all(type(n) is int and 0 < n < 2**31 for n in block)
    ]


def _read_hqq(fields: Mapping[str, Tensor]) -> Hqq:
    """A layer's settings are stored as small tensors beside its codes."""

    def field(key: str, types: Mapping[str, object], count: int | None = None) -> Array:
        tensor = fields.get(key)
        if not tensor or tensor.format.name not in types or count not in (None, prod(tensor.shape)):
            raise PunaError(f"{key} is missing or damaged")
        return as_array(tensor)

    if any(fields[key].data.any() for key in ("quant_scale", "quant_zero") if key in fields):
        raise PunaError("quantized scales and zeros are not supported")
    packing = field("packing", _NUMBERS).tobytes().decode("latin-1")
    bits = next((bits for bits, name in HQQ_PACKINGS.items() if name == packing), None)
    if bits is None:
        raise PunaError(f"packing {packing[:20]!r} is not supported")
    rows, columns = field("shape", _NUMBERS, 2).reshape(2).tolist()
    axis, scale, zero = field("axis", _NUMBERS, 1).item(), field("scale", STORAGE), field("zero", STORAGE)
    if min(rows, columns, scale.size) < 1:
        raise PunaError("the matrix or its scale is empty")
    group = rows * columns // scale.size  # group_size is absent where a group is a whole row or column
    shapes = layout((rows, columns), bits, group, axis)
    cells = fields["W_q"].data  # which may be labelled as floats
    if len(cells) != prod(shapes.packed) * np.dtype(shapes.cell).itemsize:
        raise PunaError(f"W_q is not the size that {rows} x {columns} codes of {bits} bits take")
    packed: Array = cells.view(shapes.cell).reshape(shapes.packed)
    matrix = Hqq(packed, scale, zero, (rows, columns), bits, group, axis)
    checked_layout(matrix)
    return matrix
