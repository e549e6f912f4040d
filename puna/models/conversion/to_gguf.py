"""A model in another GGUF type, made piece by piece."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from math import isfinite, prod
from pathlib import Path

import numpy as np

from puna.kernels.formats import Bytes, Format, Tensor
from puna.kernels.quantizing.arrays import widened
from puna.kernels.quantizing.recoding import Recoded, in_order, joined, pieces
from puna.models.conversion.gguf_header import header, padding
from puna.models.conversion.mixes import FILE_TYPES, Recipe, check_type, choose_formats
from puna.models.conversion.progress import progress_bar
from puna.models.rearranging import of_floats, split_rows
from puna.models.source import ModelSource
from puna.models.vectors import float_bands
from puna.storage import replacing, writing

_QUANTIZATION_VERSION = 2
_BAND_WEIGHTS = 1 << 22


@dataclass(frozen=True, eq=False)
class Conversion:
    source: ModelSource
    recipe: Recipe | None
    """With none, matrices keep their formats."""
    gpu: int | None = None
    """Its index, or None for the CPU."""
    threads: int | None = None

    def result(self) -> ModelSource:
        """Each tensor is converted when its bytes are read."""
        formats = choose_formats(self.source, self.recipe)
        if not formats:
            raise self.source.error("holds no tensors")
        tensors = {
            name: Tensor(format, self.source.tensors[name].shape, partial(self._bytes, name, format))
            for name, format in formats.items()
        }
        metadata = {
            key: value
            for key, value in self.source.metadata.items()
            if key != "general.alignment" and not key.startswith("split.")
        }
        metadata["general.quantization_version"] = _QUANTIZATION_VERSION
        largest = max(tensors.values(), key=lambda tensor: prod(tensor.shape))
        if (label := self.recipe.type_name if self.recipe else largest.format.name) in FILE_TYPES:
            metadata["general.file_type"] = FILE_TYPES[label]
        return replace(self.source, metadata=metadata, tensors=tensors)

    def write(self, path: Path, progress: bool = False) -> dict[str, tuple[float, float]]:
        """Whole or not at all. Returns each tensor's sum of squared errors and of squared weights."""
        result = self.result()
        tensors, start = result.tensors, header(result.metadata, result.tensors)
        jobs = (job for name, tensor in tensors.items() for job in self._jobs(name, tensor.format))
        squares = {}
        with (
            writing(path, len(start) + result.weight_bytes),
            replacing(path) as temporary,
            temporary.open("wb") as file,
            closing(in_order(jobs, self.threads)) as done,
            progress_bar("Converting", result.weight_bytes, progress) as advance,
        ):
            file.write(start)
            for name, tensor in tensors.items():
                left, error, energy = tensor.nbytes, 0.0, 0.0
                while left:
                    piece = next(done)
                    file.write(piece.data)
                    advance(piece.data.size)
                    left -= piece.data.size
                    error, energy = error + piece.error, energy + piece.energy
                file.write(padding(tensor.nbytes))
                squares[name] = error, energy
        return squares

    def _bytes(self, name: str, format: Format) -> Bytes:
        if format == self.source.tensors[name].format:
            return self.source.tensors[name].data
        data: Bytes = joined(self._jobs(name, format), self.threads).data
        return data

    def _jobs(self, name: str, format: Format) -> Iterator[Callable[[], Recoded]]:
        tensor = self.source.tensors[name]
        if format == tensor.format and (format.quantized or not self.recipe):
            yield partial(Recoded, tensor.data, 0.0, 0.0)
            return

        def checked(job: Callable[[], Recoded]) -> Recoded:
            if not isfinite((piece := job()).error):
                with np.errstate(all="ignore"):
                    peak = np.max([abs(widened(band)).max() for band in float_bands(tensor, _BAND_WEIGHTS)])
                raise self.source.error(
                    f"tensor {name} holds {peak}, which cannot be written as {format.name}"
                )
            return piece

        importances = self.recipe.importances.get(name, [None]) if self.recipe else [None]
        for expert, importance in zip(split_rows(tensor, len(importances)), importances, strict=True):
            # The kernels read only GGUF's formats.
            bands = [expert] if tensor.format.in_gguf else map(of_floats, float_bands(expert, _BAND_WEIGHTS))
            for band in bands:
                for job in pieces(band.data, tensor.shape[-1], band.format, format, importance, self.gpu):
                    yield partial(checked, job)


def convert(source: ModelSource, path: Path, type_name: str | None, *, progress: bool = False) -> None:
    """Write `source` to `path` on the CPU. With no type, its matrices keep their formats."""
    Conversion(source, Recipe(check_type(type_name)) if type_name else None).write(path, progress)
