"""Writing text that came from a model or a file, without letting it drive the terminal."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from puna.errors import one_line

_CONTROL_BUT_LAYOUT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def note(message: str) -> None:
    print(one_line(message), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """To a pipe or a file, the text goes exactly as it is."""
    sys.stdout.write(_harmless(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def aside(text: str) -> None:
    """To standard error, and faint on a terminal."""
    faint = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print(
        f"\x1b[2m{_harmless(text)}\x1b[0m" if faint else _harmless(text), end="", file=sys.stderr, flush=True
    )


@contextmanager
def without_echo() -> Iterator[None]:
    """What is typed meanwhile waits unseen, and does not land in the middle of the output."""
    if sys.platform == "win32" or not is_terminal(sys.stdin):
        yield
        return

    import termios

    before = termios.tcgetattr(sys.stdin)
    modes = before[3] & ~(termios.ECHO | termios.ICANON)  # whose line editing would swallow a Ctrl-D
    termios.tcsetattr(sys.stdin, termios.TCSANOW, [*before[:3], modes, *before[4:]])
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal may have gone
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[str], None]]:
    """Yield a function that counts one unit of work and shows its output. A terminal also gets a bar."""
    if not sys.stderr.isatty():
        yield show
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TextColumn

    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[latest]}"))
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total, latest="")
    held: list[str] = []  # until the bar, which would overwrite it, has gone

    def advance(output: str) -> None:
        (held.append if sys.stdout.isatty() else show)(output)
        bar.update(task, advance=1, latest=escape(output.splitlines()[-1][:30]))

    try:
        with bar:
            yield advance
    finally:
        show("".join(held))


def _harmless(text: str) -> str:
    return one_line(text.replace("\r", ""), _CONTROL_BUT_LAYOUT)
