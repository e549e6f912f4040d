"""Quantizes a checkpoint to FP8, INT8 or HQQ, into a folder that transformers reads."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from itertools import product
from math import gcd, isfinite, prod
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Tensor
from puna.kernels.formats.scaled import LEAST_BLOCK
from puna.kernels.quantizing.arrays import STORAGE, Array, for_each_band, narrowed, widened
from puna.kernels.quantizing.hqq import Hqq, dequantize_hqq
from puna.kernels.quantizing.scaling import dequantize_scaled
from puna.models.checkpoints.json_file import read_fields
from puna.models.checkpoints.safetensors_file import WEIGHTS, Entry, read_stored, write_safetensors
from puna.models.checkpoints.scaled import logical_tensors, quantization
from puna.models.conversion.progress import progress_bar
from puna.models.conversion.scaled_recipe import NOT_TEXT, ScaledRecipe
from puna.models.rearranging import split_rows
from puna.models.source import Fields
from puna.models.vectors import float_bands
from puna.storage import check_parent, writing

_WRITTEN = re.compile(rf"(?!{NOT_TEXT}|.*in_proj_[ab]).*layers\.\d+\..*(_proj\w*|\.w[123])\.weight")
"""The layers' large matrices. Routers and the like keep their type."""
_STACKED = re.compile(r"(.*experts)\.(gate_up|down)_proj")
_BAND_WEIGHTS = 1 << 26


class Written(NamedTuple):
    bytes_before: int
    bytes_after: int
    bits_per_weight: float
    nmse: float
    """Over the matrices that were quantized; 0 after a dry run."""


def check_folder(out: Path) -> None:
    """Nothing is ever replaced."""
    check_parent(out)
    if os.path.lexists(out) and (out.is_symlink() or not out.is_dir() or not out.name or any(out.iterdir())):
        raise PunaError(f"{out}: exists, so it is left alone; name a new folder")


def write_folder(
    folder: Path,
    out: Path,
    type_name: str,
    xp: ModuleType,
    *,
    requantize: bool = False,
    dry_run: bool = False,
    progress: bool = False,
    threads: int | None = None,
) -> Written:
    """Write the checkpoint in `folder` to `out`, whole or not at all, a matrix at a time."""
    if not folder.is_dir():
        raise PunaError(
            f"{folder}: {type_name} is saved as a Hugging Face folder, which cannot be made from a GGUF; "
            f"start from the model's checkpoint, or run this file with --quantize {type_name}"
        )
    check_folder(out)
    config = read_fields(folder / "config.json")
    if method := quantization(config).get("quant_method"):
        if method == "mxfp4":
            raise config.error(f"an MXFP4 checkpoint cannot be saved as {type_name}; convert it to a GGUF")
        if not requantize:
            raise config.error(
                "the checkpoint is already quantized, and quantizing twice loses quality; "
                "start from F16 or BF16, or pass --allow-requantize"
            )
    stored = read_stored(folder)
    writer = _Writer(config, _experts_apart(config, logical_tensors(config, stored)), type_name, xp, threads)
    size = sum(entry.nbytes for entry in writer.entries.values())
    if not dry_run:
        with writing(out, size), TemporaryDirectory(".part", f".{out.name}.", out.parent) as temporary:
            writer.write(inner := Path(temporary, "model"), progress)
            if out.exists():
                out.rmdir()  # which fails unless it is still empty
            inner.rename(out)
    weights = sum(prod(tensor.shape) for tensor in writer.tensors.values())
    before = sum(tensor.nbytes for tensor in stored.values())
    return Written(before, size, 8 * size / weights, writer.error / (writer.energy or 1))


def _experts_apart(config: Fields, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """transformers reads the scales of experts that are stored one by one, and ignores those of a stack."""
    result = {}
    for name, tensor in tensors.items():
        if not (stack := _STACKED.fullmatch(name)) or len(tensor.shape) != 3:
            result[name] = tensor
            continue
        if not config.text("model_type").startswith("qwen3"):
            raise config.error("transformers cannot read this model's experts once quantized; use --quantize")
        places = list(product(range(tensor.shape[0]), stack[2].split("_")))
        for (expert, part), matrix in zip(places, split_rows(tensor, len(places)), strict=True):
            result[f"{stack[1]}.{expert}.{part}_proj.weight"] = matrix
    return result


class _Writer:
    def __init__(
        self,
        config: Fields,
        tensors: Mapping[str, Tensor],
        type_name: str,
        xp: ModuleType,
        threads: int | None,
    ) -> None:
        self.config, self.tensors, self.xp = config, tensors, xp
        self.error = self.energy = 0.0
        self.matrices = {name: tensor.shape for name, tensor in tensors.items() if len(tensor.shape) == 2}
        self.chosen = {
            name: shape
            for name, shape in self.matrices.items()
            if _WRITTEN.fullmatch(name) and gcd(*shape) % LEAST_BLOCK == 0
        }
        if not self.chosen:
            raise config.error(f"transformers has no {type_name} form of this model's layers; use --quantize")
        # transformers works out the size of a block from the shapes, so none may be partial.
        sides = [columns for _, columns in self.chosen.values()]
        if type_name == "FP8":
            sides += [rows for rows, _ in self.chosen.values()]
        floating = [tensor for tensor in tensors.values() if tensor.format.name in STORAGE]
        dtype = max(floating, key=lambda tensor: tensor.nbytes).format.name
        self.recipe = ScaledRecipe(type_name, gcd(FORMATS[type_name].block_weights, *sides), dtype, threads)
        self.entries: dict[str, Entry] = {}
        for name, tensor in tensors.items():
            if name in self.chosen:
                self.entries |= self.recipe.entries(name, tensor.shape)
            else:
                plain = tensor.format.block_weights == 1
                self.entries[name] = Entry(tensor.format.name if plain else dtype, tensor.shape)

    def write(self, out: Path, progress: bool) -> None:
        out.mkdir()
        with progress_bar(f"Writing {self.recipe.name}", len(self.tensors), progress) as advance:

            def pieces() -> Iterator[tuple[str, Array]]:
                for name in self.tensors:
                    yield from self._pieces(name)
                    advance(1)

            write_safetensors(out / WEIGHTS, self.entries, pieces())
        for file in self.config.path.parent.iterdir():
            wanted = file.suffix in (".json", ".jinja", ".txt", ".model") or file.name.startswith("LICENSE")
            if wanted and file.is_file() and not file.name.endswith(".index.json"):
                shutil.copyfile(file, out / file.name)
        kept = self.matrices.keys() - self.chosen.keys()
        skipped = sorted({"lm_head", *(name.removesuffix(".weight") for name in kept)})
        settings: dict[str, Any] = {
            **self.config.metadata,
            "quantization_config": self.recipe.settings(skipped),
        }
        if isinstance(settings.get("text_config"), dict):
            settings["text_config"].pop("quantization_config", None)
        (out / "config.json").write_text(json.dumps(settings, indent=2) + "\n")

    def _pieces(self, name: str) -> Iterator[tuple[str, Array]]:
        tensor = self.tensors[name]
        weighty = name.endswith((".weight", ".bias")) and tensor.format.name in FORMATS
        if name in self.chosen:
            (x,) = map(self.xp.asarray, float_bands(tensor, prod(tensor.shape)))
            result = self.recipe.quantize(x)
            restored = dequantize_hqq(result) if isinstance(result, Hqq) else dequantize_scaled(result)
            self._measure(name, x, restored)
            yield from zip(self.recipe.entries(name, tensor.shape), self.recipe.contents(result), strict=True)
        elif weighty and tensor.shape and tensor.nbytes:
            for values in float_bands(tensor, _BAND_WEIGHTS):
                self._require_finite(name, np.isfinite(widened(values)).all())
                plain = tensor.format.block_weights == 1
                yield name, values if plain else narrowed(values, self.recipe.dtype)
        else:
            yield name, tensor.data

    def _measure(self, name: str, x: Array, restored: Array) -> None:
        sums: list[tuple[float, float]] = []

        def add(band: slice) -> None:
            exact = widened(x[band])
            sums.append((float(((restored[band] - exact) ** 2).sum()), float((exact**2).sum())))

        for_each_band(x, add, self.recipe.threads)
        error, energy = map(sum, zip(*sums, strict=True))
        self._require_finite(name, isfinite(error + energy))
        self.error, self.energy = self.error + error, self.energy + energy

    def _require_finite(self, name: str, finite: bool | np.bool) -> None:
        if not finite:
            folder = self.config.path.parent
            raise PunaError(
                f"{folder}: tensor {name!r} holds NaN or infinity, or is too large for {self.recipe.name}"
            )
