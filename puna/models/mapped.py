"""Weight files, mapped into memory."""

import mmap
from pathlib import Path

from puna.errors import PunaError


def map_file(path: Path) -> mmap.mmap:
    """A read-only map, which lasts as long as any view of it."""
    try:
        # Opening a pipe would wait for a writer.
        if not path.is_file():
            raise PunaError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
        if path.stat().st_size == 0:
            raise PunaError(f"{path}: the file is empty; download it again")
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise PunaError(f"{path}: {error.strerror}") from error
    if content[:23] == b"version https://git-lfs":
        raise PunaError(f"{path}: a Git LFS pointer, not the weights; run 'git lfs pull' in its repository")
    return content


def incomplete(path: Path, part: str) -> PunaError:
    return PunaError(f"{path}: the file is incomplete or damaged: it ends within {part}; download it again")
