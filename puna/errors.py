"""The errors that puna reports to its user."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_END_CHARACTERS = 450


def one_line(text: str, controls: re.Pattern[str] = _CONTROL) -> str:
    """With control characters spelled as escapes, so that no terminal obeys them."""
    return controls.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class PunaError(Exception):
    """A problem that the user can mend. The message is one line that names the cause."""

    def __str__(self) -> str:
        """It may quote a file, whose text can be of any length and hold anything."""
        text = super().__str__()
        if len(text) > 2 * _END_CHARACTERS:
            text = f"{text[:_END_CHARACTERS]}...{text[3 - _END_CHARACTERS :]}"
        return one_line(text)


class OutOfMemoryError(PunaError):
    """The device, or the host, cannot hold what was asked for."""
