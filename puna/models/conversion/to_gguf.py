"""A model in another GGUF type: written to a file piece by piece, or made tensor by tensor as it loads."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from math import isfinite, prod
from pathlib import Path

import numpy as np

from puna.kernels.formats import FORMATS, Bytes, Format, Tensor
from puna.kernels.operands import Floats
from puna.kernels.quantizing.recoding import Recoded, in_order, joined, pieces
from puna.kernels.rounding import ceil_div
from puna.models.conversion.gguf_header import header, padding
from puna.models.conversion.mixes import FILE_TYPES, Recipe, check_type, choose_formats
from puna.models.conversion.progress import progress_bar
from puna.models.source import ModelSource
from puna.models.vectors import decode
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
        held, data, columns = tensor.format, tensor.data, tensor.shape[-1]
        if format == held and (format.quantized or not self.recipe):
            yield partial(Recoded, data, 0.0, 0.0)
            return

        def bands(rows: Bytes) -> Iterator[Floats]:
            step = held.byte_count(columns) * ceil_div(_BAND_WEIGHTS, columns)
            return (decode(held, rows[start : start + step]) for start in range(0, rows.size, step))

        def checked(job: Callable[[], Recoded]) -> Recoded:
            if not isfinite((piece := job()).error):
                with np.errstate(all="ignore"):
                    peak = np.max([np.abs(band).max() for band in bands(data)])
                raise self.source.error(
                    f"tensor {name} holds {peak}, which cannot be written as {format.name}"
                )
            return piece

        importances = self.recipe.importances.get(name, [None]) if self.recipe else [None]
        for expert, importance in zip(data.reshape(len(importances), -1), importances, strict=True):
            read_as = held if held.in_gguf else FORMATS["F32"]
            for rows in [expert] if held.in_gguf else bands(expert):
                for job in pieces(rows.view(np.uint8), columns, read_as, format, importance, self.gpu):
                    yield partial(checked, job)


def convert(source: ModelSource, path: Path, type_name: str | None, *, progress: bool = False) -> None:
    """Write `source` to `path` on the CPU. With no type, its matrices keep their formats."""
    Conversion(source, Recipe(check_type(type_name)) if type_name else None).write(path, progress)
