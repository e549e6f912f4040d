"""The flags of `puna quantize` that say which format each tensor of a GGUF gets."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from puna.commands.flags import flag
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna.kernels.formats import Format
    from puna.models.conversion.mixes import Recipe
    from puna.models.source import ModelSource


@dataclass(frozen=True)
class MixFlags:
    TITLE: ClassVar = "GGUF mixes"

    imatrix: Annotated[Path | None, flag("--imatrix FILE", "An importance matrix from llama-imatrix.")] = None
    pure: Annotated[bool, flag("--pure", "Give no tensor more bits than the type has.")] = False
    by_pattern: Annotated[
        list[str] | None,
        flag("--tensor-type REGEX=FORMAT", "For the tensors that match. It may be repeated."),
    ] = None
    output: Annotated[str | None, flag("--output-tensor-type FORMAT", "For the output matrix.")] = None
    embedding: Annotated[str | None, flag("--token-embedding-type FORMAT", "For the embeddings.")] = None
    leave_output: Annotated[bool, flag("--leave-output-tensor", "Keep the output matrix's format.")] = False

    def recipe(self, source: "ModelSource", type_name: str, requantize: bool) -> "Recipe":
        from puna.models.conversion.imatrix import read_imatrix
        from puna.models.conversion.mixes import Recipe, output_name

        output = re.compile(f"^{re.escape(output_name(source))}$")
        overrides = [(re.compile("token_embd"), _format(self.embedding))] if self.embedding else []
        tensor = source.tensors.get(output_name(source))
        if self.leave_output and tensor and tensor.format.in_gguf:
            overrides.append((output, tensor.format))
        if self.output:
            overrides.append((output, _format(self.output)))
        overrides += map(_override, self.by_pattern or ())
        importances = read_imatrix(self.imatrix, source) if self.imatrix else {}
        return Recipe(type_name, importances, self.pure, overrides, requantize)


def _format(name: str) -> "Format":
    from puna.kernels.formats import FORMATS
    from puna.kernels.formats.schemes import SCHEMES

    if name.upper() not in (known := ["F32", "F16", "BF16", *SCHEMES]):
        raise PunaError(f"a tensor cannot be written as {name!r}; the choices are {', '.join(known)}")
    return FORMATS[name.upper()]


def _override(text: str) -> tuple[re.Pattern[str], "Format"]:
    pattern, _, name = text.rpartition("=")
    if not pattern:
        raise PunaError(f"--tensor-type takes REGEX=FORMAT, such as ffn_down=Q6_K, not {text!r}")
    try:
        return re.compile(pattern, re.IGNORECASE), _format(name)
    except re.error as error:
        raise PunaError(f"--tensor-type: {pattern!r} is not a regular expression: {error}") from error
