"""Running programs and timing calls, for the scripts in this folder."""

import re
import subprocess
import sys
from collections.abc import Callable
from time import perf_counter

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
