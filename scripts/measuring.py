"""Running programs, timing calls and writing models, for the scripts in this folder."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from time import perf_counter

from puna.errors import PunaError

PUNA = [sys.executable, "-m", "puna"]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    """With both outputs captured. A failure ends the script, with the program's last words."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"{words[0]}: {error.strerror}")
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr.strip()[-2000:]}")
    return done


def first_token(command: Sequence[str]) -> tuple[float, int]:
    """The seconds from a program's start to its first byte of output, and its peak of resident bytes.

    Linux counts this process's own peak too, so the caller should be the smaller one.
    """
    with TemporaryFile("w+", errors="replace") as log:
        started = perf_counter()
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)
        except OSError as error:
            sys.exit(f"{command[0]}: {error.strerror}")
        assert process.stdout
        first, seconds = process.stdout.read(1), perf_counter() - started
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status or not first:
            log.seek(0)
            sys.exit(f"{' '.join(command)} gave no answer:\n{log.read().strip()[-2000:]}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def served_url(server: subprocess.Popen[str]) -> str:
    """Wait until `puna serve` says on its piped standard error where it listens."""
    assert server.stderr
    line = ""
    for line in server.stderr:
        if match := re.search(r"http://\S+/v1$", line):
            return match[0]
    sys.exit(f"the server did not start: {line.strip()}")


def timings(
    work: Callable[[], object], count: int, prepare: Callable[[], object] = lambda: None
) -> list[float]:
    """The seconds of each call. `prepare` comes before each, and is not timed."""
    seconds = []
    for _ in range(count):
        prepare()
        started = perf_counter()
        work()
        seconds.append(perf_counter() - started)
    return seconds


def write_random(model: str, layers: int | None, path: Path) -> None:
    from puna.models.conversion.to_gguf import convert
    from puna.models.random_weights import random_model

    convert(random_model(model, layers), path, None)


@contextmanager
def as_file(model: str, layers: int | None = None) -> Iterator[str]:
    """The model's path. A random one is written to a temporary file."""
    if not model.startswith("random:"):
        yield model
        return
    # In another process, since this one's peak memory would count as that of the programs it starts.
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1) as writer:
        path = Path(folder, "model.gguf")
        try:
            writer.submit(write_random, model, layers, path).result()
        except PunaError as error:
            sys.exit(str(error))
        yield str(path)
