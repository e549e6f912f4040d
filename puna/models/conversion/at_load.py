"""Quantizes a model as it is loaded, a tensor at a time."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType

import numpy as np

from puna.kernels.formats import FORMATS, Bytes, Tensor
from puna.kernels.formats.scaled import fitted
from puna.kernels.quantizing.arrays import Array, array_module, on_host
from puna.kernels.quantizing.assembly import hqq_tensor, scaled_tensor
from puna.kernels.quantizing.hqq import Hqq
from puna.models.conversion.mixes import SCALED_TYPES, Recipe, check_type
from puna.models.conversion.scaled_recipe import ScaledRecipe
from puna.models.conversion.to_gguf import Conversion
from puna.models.source import ModelSource
from puna.models.vectors import float_bands

_LARGE = re.compile(
    r"blk\.\d+\.(attn_(q|k|v|qkv|output|gate)|ffn_(gate|up|down|gate_up)(_exps|_shexp)?|ssm_out)\.weight"
)
"""The layers' large matrices. Routers and the like keep their type."""
_BAND_WEIGHTS = 1 << 26


def quantized(
    source: ModelSource,
    type_name: str,
    gpu: int | None = None,
    threads: int | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> ModelSource:
    """The model in another type. Nothing is computed until a tensor's bytes are read."""
    if (type_name := check_type(type_name)) in SCALED_TYPES:
        result = quantize_source(source, type_name, array_module(gpu), threads, notify)
    else:
        result = Conversion(source, Recipe(type_name), gpu, threads).result()
    if gpu is None:
        return result

    def made(tensor: Tensor) -> Bytes:
        pool, data = array_module(gpu).get_default_memory_pool(), tensor.data
        pool.free_all_blocks()  # the model is about to need that memory
        return data

    tensors = {name: replace(tensor, data=partial(made, tensor)) for name, tensor in result.tensors.items()}
    return replace(result, tensors=tensors)


def quantize_source(
    source: ModelSource,
    type_name: str,
    xp: ModuleType,
    threads: int | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> ModelSource:
    """Each matrix is quantized when it is read. `xp` is NumPy or CuPy."""
    tensors = dict(source.tensors)
    for name, tensor in source.tensors.items():
        if _LARGE.fullmatch(name) and tensor.format.name != type_name:
            tensors[name] = _quantize_tensor(tensor, type_name, xp, f"{source.path}: tensor {name}", threads)
    held = {tensor.format for name, tensor in source.tensors.items() if tensors[name] is not tensor}
    if lossy := sorted({format.name for format in held if format.block_weights > 1}):
        notify(
            f"{source.path.name} is already {', '.join(lossy)}, and quantizing twice loses quality; "
            f"{type_name} is better made from F16 or BF16"
        )
    metadata = {key: value for key, value in source.metadata.items() if key != "general.file_type"}
    return replace(source, metadata=metadata, tensors=tensors)


def _quantize_tensor(
    tensor: Tensor, type_name: str, xp: ModuleType, label: str, threads: int | None
) -> Tensor:
    """Left as it is unless its rows are a multiple of 32 long. `label` names it in errors."""
    whole, columns = FORMATS[type_name], tensor.shape[-1]
    if (format := fitted(whole, columns, columns)) is None:
        return tensor
    span = (format if format.has_minimum else whole).block_weights
    recipe = ScaledRecipe(type_name, span, threads=threads)

    def band_bytes(values: Array) -> Bytes:
        result = recipe.quantize(xp.asarray(values))
        if isinstance(result, Hqq):
            packed, scale, zero = map(on_host, result[:3])
            return hqq_tensor(result._replace(packed=packed, scale=scale, zero=zero), label).data
        codes, scales = map(on_host, result[:2])
        return scaled_tensor(type_name, codes, scales, result.block, label).data

    def make() -> Bytes:
        pieces = list(map(band_bytes, float_bands(tensor, _BAND_WEIGHTS, span)))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Tensor(format, tensor.shape, make)
