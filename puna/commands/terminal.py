"""Writing text that came from a model or a file, without letting it drive the terminal."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_CONTROL_BUT_LAYOUT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def one_line(text: str) -> str:
    return _CONTROL.sub(_spelled, text)


def note(message: str) -> None:
    print(one_line(message), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """To a pipe or a file, the text goes exactly as it is."""
    if sys.stdout.isatty():
        text = _CONTROL_BUT_LAYOUT.sub(_spelled, text.replace("\r", ""))
    sys.stdout.write(text)
    sys.stdout.flush()


def _spelled(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
