"""What `puna quantize` prints. An error is the root of the squared errors over the squared weights."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from puna.commands import terminal

if TYPE_CHECKING:
    from puna.models.source import ModelSource


def normalized(squares: Iterable[tuple[float, float]]) -> float:
    errors, energies = zip(*squares, strict=True)
    return float(sum(errors) / (sum(energies) or 1))


def summarize(out: Path, type_name: str, before: int, after: int, bits: float, nmse: float | None) -> None:
    """With no `nmse`, nothing was written."""
    sizes = f"{out}: {type_name}, {_mib(before)} to {_mib(after)}, {bits:.2f} bits a weight"
    terminal.note(f"Would write {sizes}" if nmse is None else f"Wrote {sizes}, error {nmse**0.5:.3%}")


def list_tensors(source: "ModelSource", result: "ModelSource") -> None:
    width = max(map(len, result.tensors))
    for name, tensor in result.tensors.items():
        shape = " x ".join(map(str, tensor.shape))
        change = f"{source.tensors[name].format.name:>7} -> {tensor.format.name:6}"
        terminal.show(f"{name:{width}} {shape:>20} {change} {_mib(tensor.nbytes):>12}\n")


def list_formats(result: "ModelSource", squares: Mapping[str, tuple[float, float]]) -> None:
    def error(*names: str) -> float:
        return float(normalized(squares[name] for name in names) ** 0.5)

    terminal.note(f"{'format':7} {'tensors':>7} {'size':>12} {'error':>8} {'worst':>8}")
    for format in dict.fromkeys(tensor.format for tensor in result.tensors.values()):
        names = [name for name, tensor in result.tensors.items() if tensor.format == format]
        size, worst = sum(result.tensors[name].nbytes for name in names), max(names, key=error)
        line = f"{format.name:7} {len(names):7} {_mib(size):>12} {error(*names):8.3%}"
        terminal.note(f"{line} {error(worst):8.3%} in {worst}" if error(worst) else line)


def _mib(byte_count: int) -> str:
    return f"{byte_count / 2**20:,.1f} MiB"
