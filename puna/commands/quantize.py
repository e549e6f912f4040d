"""`puna quantize`: a GGUF or a checkpoint to a model of another type."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from puna.commands import quantize_report as report
from puna.commands import terminal
from puna.commands.flags import flag
from puna.commands.mix_flags import MixFlags
from puna.errors import PunaError
from puna.storage import check_parent

if TYPE_CHECKING:
    from puna.models.source import ModelSource


def quantize(
    model: Annotated[
        str, typer.Argument(metavar="IN", help="A GGUF file, a Hugging Face folder or a repository.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A GGUF file; for FP8, INT8 and HQQ, a folder.")],
    type_name: Annotated[
        str, typer.Argument(metavar="TYPE", help="Such as Q4_K_M, Q8_0, IQ4_XS, F16, FP8 or HQQ4.")
    ],
    mix: MixFlags,
    requantize: Annotated[bool, flag("--allow-requantize", "Quantize tensors that are so already.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "List the formats and sizes, and write nothing.")] = False,
    device: Annotated[
        str, flag("-dev --device NAME", "auto, none for the CPU, or a GPU such as CUDA0.")
    ] = "auto",
    threads: Annotated[int, flag("-t --threads N", "CPU threads; -1 is one a core.", max=1024)] = -1,
    offline: Annotated[bool, flag("--offline", "Use only models that are in the cache.")] = False,
) -> None:
    """Quantize, dequantize or convert a model.

    Examples:
      puna quantize model-F16.gguf model-Q4_K_M.gguf Q4_K_M
      puna quantize HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf Q8_0
      puna quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-fp8 FP8
      puna quantize --imatrix imatrix.gguf --tensor-type ffn_down=Q6_K model-F16.gguf small.gguf IQ4_XS
    """
    from puna.engine.devices import gpu_index, open_backend
    from puna.kernels.quantizing.arrays import array_module
    from puna.models.conversion.mixes import SCALED_TYPES, check_type
    from puna.models.conversion.to_gguf import Conversion
    from puna.models.locate import open_original

    type_name, gpu, count = check_type(type_name), gpu_index(device), threads if threads > 0 else None

    def open_device() -> int | None:
        with closing(open_backend(device, count, terminal.note)) as backend:
            terminal.note(f"{model} to {type_name} on {backend.name} ({backend.description})")
        return None if backend.name == "CPU" else gpu

    if type_name in SCALED_TYPES:
        from puna.models.conversion.to_folder import check_folder, write_folder

        if mix != MixFlags():
            raise PunaError(
                f"{type_name} has no mixes: --imatrix, --pure and the overrides are for GGUF types"
            )
        check_folder(out)
        folder = open_original(model, offline=offline).path
        xp = array_module(None if dry_run else open_device())
        with _interruptible(out):
            before, after, bits, error = write_folder(
                folder,
                out,
                type_name,
                xp,
                requantize=requantize,
                dry_run=dry_run,
                progress=True,
                threads=count,
            )
        report.summarize(out, type_name, before, after, bits, None if dry_run else error)
        return

    _check_output(out)
    source = open_original(model, offline=offline)
    _check_inputs(out, source, mix.imatrix)
    recipe = mix.recipe(source, type_name, requantize)
    result, nmse = Conversion(source, recipe).result(), None
    if dry_run:
        report.list_tensors(source, result)
    else:
        with _interruptible(out):
            squares = Conversion(source, recipe, open_device(), count).write(out, progress=True)
        report.list_formats(result, squares)
        nmse = report.normalized(squares.values())
    bits = 8 * result.weight_bytes / sum(prod(tensor.shape) for tensor in result.tensors.values())
    report.summarize(out, type_name, source.weight_bytes, result.weight_bytes, bits, nmse)


def _check_output(out: Path) -> None:
    """Before any download. An older GGUF may be replaced, but nothing else."""
    check_parent(out)
    replaceable = os.path.isfile(out) and (out.suffix.lower() == ".gguf" or not out.stat().st_size)
    if os.path.exists(out) and not replaceable:
        raise PunaError(f"{out}: exists and is not a .gguf file, so it is left alone; give another name")


def _check_inputs(out: Path, source: "ModelSource", imatrix: Path | None) -> None:
    from puna.models.gguf_file import shard_names

    inputs = [source.path.parent / name for name in shard_names(source.path.name)] + [imatrix]
    if out.exists() and any(path and path.exists() and path.samefile(out) for path in inputs):
        raise PunaError(f"{out}: the output would replace the input; give it another name")


@contextmanager
def _interruptible(out: Path) -> Iterator[None]:
    """Being told to end is like Ctrl-C, so that the temporary file is removed."""
    main = threading.current_thread() is threading.main_thread()
    ends = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if main and hasattr(signal, name)]
    fatal = [end for end in ends if signal.getsignal(end) == signal.SIG_DFL]  # nohup ignores SIGHUP
    for end in fatal:
        signal.signal(end, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        terminal.note(f"puna: interrupted, so {out} was not written")
        raise
    finally:
        for end in fatal:
            signal.signal(end, signal.SIG_DFL)
