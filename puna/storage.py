"""Files that puna writes: where its caches are, and how a file appears whole or not at all."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from puna.errors import PunaError

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory(kind: str) -> Path:
    """The folder for one kind of derived file. It may not exist yet."""
    if root := os.environ.get("PUNA_CACHE"):
        return Path(root, kind)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "puna", kind)


def check_parent(path: Path) -> None:
    if not os.path.isdir(path.parent):
        raise PunaError(f"{path}: there is no folder {path.parent}")


def check_room(path: Path, byte_count: int, remedy: str = "") -> None:
    if byte_count > (free := shutil.disk_usage(path.parent).free):
        problem = f"{path}: needs {byte_count >> 20:,} MiB, and its disk has {free >> 20:,} MiB free"
        raise PunaError(f"{problem}; {remedy}" if remedy else problem)


@contextmanager
def writing(path: Path, byte_count: int) -> Iterator[None]:
    """Around the writing of a large file or folder: looks for room first, and names it in any failure."""
    try:
        check_room(path, byte_count)
        yield
    except OSError as error:
        raise PunaError(f"{path}: cannot be written: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, which takes its place only if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def cached_build(kind: str, recipe: str, build: Callable[[], bytes]) -> bytes:
    """The result of `build`, kept on disk under a hash of `recipe`, which must name all that it depends on.

    A damaged entry is built again, and a cache that cannot be written costs only time.
    """
    path = cache_directory(kind) / hashlib.sha256(recipe.encode()).hexdigest()[:32]
    with suppress(OSError):
        entry = path.read_bytes()
        digest, product = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if hashlib.sha256(product).digest() == digest:
            return product
    product = build()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(hashlib.sha256(product).digest() + product)
    return product
