import pytest

from puna.commands.sweeps import numbers
from puna.errors import PunaError


@pytest.mark.parametrize(
    ("given", "values"),
    [
        (None, [512]),
        (["1,2", "7"], [1, 2, 7]),
        (["2-4"], [2, 3, 4]),
        (["0-10+4"], [0, 4, 8]),
        (["16-128*2, 3"], [16, 32, 64, 128, 3]),
        (["0"], [0]),
    ],
)
def test_lists_and_ranges(given, values):
    assert numbers("-p", given, "512") == values


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("8-2", "backwards"),
        ("0-8*2", "never advances"),
        ("1-8+0", "never advances"),
        ("1,,2", "takes numbers"),
        ("4k", "takes numbers"),
        ("-1", "at least 0"),
        ("1-999999999", "more than"),
    ],
)
def test_mistakes(word, message):
    with pytest.raises(PunaError, match=f"^-p .*{message}"):
        numbers("-p", [word], "512")
