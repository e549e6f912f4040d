"""`puna quantize`: a GGUF or a checkpoint to a GGUF of another type."""

import os
from pathlib import Path
from typing import Annotated

import typer

from puna.commands import options, terminal
from puna.errors import PunaError


def quantize(
    model: Annotated[
        str, typer.Argument(metavar="IN", help="A GGUF file, a Hugging Face folder or a repository.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The GGUF file to write.")],
    type_name: Annotated[str, typer.Argument(metavar="TYPE", help="F32, F16, BF16, Q8_0 or Q4_0.")],
    allow_requantize: Annotated[
        bool, typer.Option("--allow-requantize", help="Quantize tensors that are quantized already.")
    ] = False,
    offline: options.Offline = False,
) -> None:
    """Convert a model to a GGUF file of the given type."""
    from puna.models.conversion import check_type, convert
    from puna.models.gguf_file import shard_names
    from puna.models.locate import open_original

    type_name = check_type(type_name)
    _check_output(out)
    source = open_original(model, offline=offline)
    inputs = [source.path.parent / name for name in shard_names(source.path.name)]
    if out.exists() and any(path.exists() and path.samefile(out) for path in inputs):
        raise PunaError(f"{out}: the output would replace the input; give it another name")
    convert(source, out, type_name, requantize=allow_requantize, progress=True)
    terminal.note(f"Wrote {out}: {type_name}, {out.stat().st_size / 2**20:.1f} MiB")


def _check_output(out: Path) -> None:
    """Before any download. An older GGUF may be replaced, but nothing else."""
    if not os.path.isdir(out.parent):
        raise PunaError(f"{out}: there is no folder {out.parent}")
    if os.path.exists(out) and not (
        out.is_file() and (out.suffix.lower() == ".gguf" or not out.stat().st_size)
    ):
        raise PunaError(f"{out}: exists and is not a .gguf file, so it is left alone; give another name")
