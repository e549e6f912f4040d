"""Reads llama-imatrix's files: for each matrix, the mean square of each of its inputs."""

import struct
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np

from puna.errors import PunaError
from puna.kernels.operands import Floats
from puna.kernels.quantizing.recoding import usable_importance
from puna.models.gguf_file import MAX_ENTRIES, MAX_NAME, read_gguf
from puna.models.mapped import map_file
from puna.models.source import ModelSource
from puna.models.vectors import floats


def read_imatrix(path: Path, model: ModelSource) -> dict[str, Floats]:
    """A row for each expert of each tensor. Only the ratios within a row matter, so the sums serve."""
    importances = {}
    for name, sums in _gguf_entries(path) if map_file(path)[:4] == b"GGUF" else _legacy_entries(path):
        if name in model.tensors and len(shape := model.tensors[name].shape) > 1:
            if sums.size != (needed := prod(shape[:-2]) * shape[-1]):
                raise PunaError(
                    f"{path}: made for another model: {name} has {sums.size} inputs, not {needed}"
                )
            if not usable_importance(sums):
                raise PunaError(f"{path}: the importances of {name} are negative or not finite")
            importances[name] = sums.reshape(-1, shape[-1])
    if not importances:
        raise PunaError(f"{path}: not an importance matrix for any tensor of {model.path.name}")
    return importances


def _gguf_entries(path: Path) -> Iterator[tuple[str, Floats]]:
    for name, tensor in read_gguf(path).tensors.items():
        if name.endswith(".in_sum2"):
            yield name.removesuffix(".in_sum2"), floats(tensor)


def _legacy_entries(path: Path) -> Iterator[tuple[str, Floats]]:
    """A count of entries, each of which has a name, a number of calls and an array."""
    content, at = map_file(path), 4
    try:
        if (entries := struct.unpack_from("<I", content)[0]) > MAX_ENTRIES:
            raise ValueError
        for _ in range(entries):
            if (length := struct.unpack_from("<I", content, at)[0]) > MAX_NAME:
                raise ValueError
            name, _, count = struct.unpack_from(f"<{length}sII", content, at + 4)
            yield name.decode(), np.frombuffer(content, "<f4", count, at + 12 + length)
            at += 12 + length + 4 * count
    except (struct.error, ValueError) as error:
        raise PunaError(f"{path}: not a whole importance matrix, as llama-imatrix writes") from error
