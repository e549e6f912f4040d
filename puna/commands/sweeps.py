"""The lists and ranges that the benchmarks sweep, as llama-bench writes them."""

import re
from collections.abc import Iterator

from puna.errors import PunaError

Values = list[str] | None
"""What was given for one flag, each time that it appeared."""

MAX_VALUES = 10_000
_RANGE = re.compile(r"(-?[0-9]{1,9})(?:-([0-9]{1,9})(?:([+*])([0-9]{1,9}))?)?")


def words(given: Values, default: str) -> list[str]:
    """A flag may be repeated, and each may hold several values between commas."""
    return [word.strip() for text in given or [default] for word in text.split(",")]


def numbers(flag: str, given: Values, default: str, low: int = 0, high: int = 10**9) -> list[int]:
    """A value may also be an inclusive range: a-b, a-b+step or a-b*factor."""
    values: list[int] = []
    for word in words(given, default):
        for value in _expand(flag, word):
            if value < low:
                raise PunaError(f"{flag} should be at least {low}, not {value}")
            if value > high:
                raise PunaError(f"{flag} should be at most {high}, not {value}")
            if len(values) == MAX_VALUES:
                raise PunaError(f"{flag} {word} has more than {MAX_VALUES} values")
            values.append(value)
    return values


def _expand(flag: str, word: str) -> Iterator[int]:
    if not (match := _RANGE.fullmatch(word)):
        raise PunaError(f"{flag} takes numbers or ranges such as 16,32 or 1-8+2 or 16-512*2, not {word!r}")
    value, last, amount = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
    if value > last:
        raise PunaError(f"{flag} {word}: the range runs backwards")
    while value <= last:
        yield value
        following = value * amount if match[3] == "*" else value + amount
        if following <= value:
            raise PunaError(f"{flag} {word}: the range never advances")
        value = following
