"""The options that several commands share, and the reading of a prompt."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from puna.commands.flags import flag
from puna.errors import PunaError
from puna.text_file import decoded, read_text

_ESCAPE = re.compile(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""")


@dataclass(frozen=True)
class PromptFlags:
    TITLE: ClassVar = "Prompt"

    text: Annotated[str | None, flag("-p --prompt TEXT", r"The prompt. \n and the like are escapes.")] = None
    file: Annotated[Path | None, flag("-f --file FILE", "From a text file, without its last newline.")] = None
    binary_file: Annotated[Path | None, flag("-bf --binary-file FILE", "From a file, byte for byte.")] = None
    escape: Annotated[bool, flag("--escape/--no-escape -e", "Process the escapes in -p.")] = True

    def read(self) -> str | None:
        return read_prompt(self.text, self.file, self.binary_file, escape=self.escape)


def read_prompt(
    prompt: str | None, file: Path | None, binary_file: Path | None = None, *, escape: bool = True
) -> str | None:
    """The text of -p, -f or -bf, or None if none is given. A file named - is standard input.

    A text file loses its BOM and its last newline, and its CRLFs become LFs. Escapes apply only to -p.
    """
    if sum(given is not None for given in (prompt, file, binary_file)) > 1:
        raise PunaError("give the prompt once: with -p, -f or -bf")
    if binary_file is not None:
        return read_text(binary_file, exact=True)
    if file is not None:
        return read_text(file).removesuffix("\n")
    if prompt is None:
        return None
    content = os.fsencode(prompt)
    return decoded(_ESCAPE.sub(_unescape, content) if escape else content, "the prompt")


def _unescape(match: re.Match[bytes]) -> bytes:
    return match[0].decode("unicode_escape").encode("latin-1")
