"""Writes a model as a GGUF file, converting one tensor at a time."""

import shutil
from collections.abc import Mapping
from contextlib import closing
from math import prod
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Format, Tensor
from puna.models.gguf_file import NUMBER_TYPES
from puna.models.source import ModelSource, Value
from puna.models.vectors import decode
from puna.storage import replacing

FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q4_0": 2}
"""The types that can be written, and the value of general.file_type for each."""

_CHUNK_WEIGHTS = 1 << 18  # as f32, they stay in the processor's cache
_F16_MAX = 65504
_LEFT_ALONE = (
    "_norm.",
    "ffn_gate_inp",
    "ssm_conv1d",
    "shortconv.conv",
    "position_embd",
    "per_layer_model_proj",
)
_VALUE_TYPES = {dtype: gguf.GGUFValueType(code) for code, dtype in NUMBER_TYPES.items()}


def check_type(name: str) -> str:
    if name.upper() not in FILE_TYPES:
        raise PunaError(f"cannot convert to {name!r}; the choices are {', '.join(FILE_TYPES)}")
    return name.upper()


def convert(
    source: ModelSource,
    path: Path,
    type_name: str | None,
    *,
    requantize: bool = False,
    progress: bool = False,
) -> None:
    """Write `source` to `path`, whole or not at all. With no type, its matrices keep their formats."""
    target = FORMATS[check_type(type_name)] if type_name else None
    tied = "output.weight" not in source.tensors
    plan = {}
    for name, tensor in source.tensors.items():
        is_output = name == ("token_embd.weight" if tied else "output.weight")
        format = _choose_format(name, tensor, target, is_output)
        if tensor.format.quantized and format.quantized and format != tensor.format and not requantize:
            raise source.error(
                f"tensor {name} is already {tensor.format.name}, and quantizing twice loses quality; "
                "start from F16 or BF16, or pass --allow-requantize"
            )
        plan[name] = format, tensor.shape
    if not plan:
        raise source.error("holds no tensors")
    largest, _ = max(plan.values(), key=lambda entry: prod(entry[1]))
    metadata = {**source.metadata, "general.quantization_version": gguf.GGML_QUANT_VERSION}
    if (label := (target or largest).name) in FILE_TYPES:
        metadata["general.file_type"] = FILE_TYPES[label]

    architecture = source.text("general.architecture")
    try:
        needed = sum(format.byte_count(prod(shape)) for format, shape in plan.values())
        if needed > (free := shutil.disk_usage(path.parent).free):
            raise PunaError(f"{path}: needs {needed >> 20} MiB, and its disk has {free >> 20} MiB free")
        with replacing(path) as temporary, closing(gguf.GGUFWriter(temporary, architecture)) as writer:
            _write_header(writer, metadata, plan)
            console = Console(stderr=True)
            quiet = not (progress and console.is_terminal)
            for name in track(plan, f"Writing {label}", console=console, transient=True, disable=quiet):
                writer.write_tensor_data(_encode(source, name, plan[name][0]))
    except OSError as error:
        raise PunaError(f"{path}: cannot be written: {error.strerror or error}") from error


def _choose_format(name: str, tensor: Tensor, target: Format | None, is_output: bool) -> Format:
    """llama-quantize's rules, but for Q8_0 where it gives the output matrix Q6_K, which we cannot write."""
    if len(tensor.shape) == 1:
        return FORMATS["F32"]
    if target is None or not name.endswith("weight") or any(part in name for part in _LEFT_ALONE):
        return tensor.format
    if tensor.shape[-1] % target.block_weights:
        return FORMATS["F16"]
    return FORMATS["Q8_0"] if is_output and target.quantized else target


def _encode(source: ModelSource, name: str, format: Format) -> NDArray[np.uint8]:
    tensor = source.tensors[name]
    if format == tensor.format:
        return tensor.data
    columns = tensor.shape[-1]
    rows = tensor.data.reshape(-1, tensor.format.byte_count(columns))
    result = np.empty((len(rows), format.byte_count(columns)), np.uint8)
    limit = np.finfo(np.float32).max if format.name in ("F32", "BF16") else _F16_MAX
    step = max(1, _CHUNK_WEIGHTS // columns)
    for start in range(0, len(rows), step):
        with np.errstate(all="ignore"):  # the reciprocal of a scale that rounds to zero may overflow
            values = decode(tensor.format, rows[start : start + step]).reshape(-1, columns)
            if not (peak := np.abs(values).max()) <= limit:
                raise source.error(f"tensor {name} holds {peak}, which cannot be written as {format.name}")
            result[start : start + step] = gguf.quantize(values, _ggml_type(format)).view(np.uint8)
    return result


def _write_header(
    writer: gguf.GGUFWriter, metadata: Mapping[str, Value], plan: Mapping[str, tuple[Format, tuple[int, ...]]]
) -> None:
    for key, value in metadata.items():
        if key not in ("general.architecture", "general.alignment"):  # these are the writer's own
            _add_value(writer, key, value)
    for name, (format, shape) in plan.items():
        byte_shape = (*shape[:-1], format.byte_count(shape[-1]))
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), prod(byte_shape), _ggml_type(format))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _add_value(writer: gguf.GGUFWriter, key: str, value: Value) -> None:
    kinds = gguf.GGUFValueType
    if isinstance(value, str):
        writer.add_key_value(key, value.encode("utf-8", "surrogateescape"), kinds.STRING)
    elif isinstance(value, list):
        if value:  # the writer refuses empty arrays
            texts = [text.encode("utf-8", "surrogateescape") for text in value]
            writer.add_key_value(key, texts, kinds.ARRAY, kinds.STRING)
    else:
        numbers = np.asarray(value, {int: np.uint32, float: np.float32}.get(type(value)))
        if numbers.ndim == 0:
            writer.add_key_value(key, numbers.item(), _VALUE_TYPES[numbers.dtype])
        elif numbers.size:
            writer.add_key_value(key, numbers.tolist(), kinds.ARRAY, _VALUE_TYPES[numbers.dtype])


def _ggml_type(format: Format) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType(format.ggml_type)
