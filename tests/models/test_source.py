import numpy as np
import pytest

from puna.errors import PunaError
from tests.models.files import source_of

SOURCE = source_of(
    {
        "count": np.uint32(7),
        "rate": np.float32(0.5),
        "on": np.True_,
        "name": "x",
        "list": np.arange(3),
        "nan": np.nan,
    }
)


def test_getters_return_plain_values():
    values = SOURCE.integer("count"), SOURCE.number("rate"), SOURCE.number("count"), SOURCE.flag("on")
    assert [(type(value), value) for value in values] == [(int, 7), (float, 0.5), (float, 7), (bool, True)]


def test_defaults_stand_in_only_for_absent_keys():
    assert (SOURCE.integer("absent", 0), SOURCE.integer("count", 0), SOURCE.flag("absent", False)) == (
        0,
        7,
        False,
    )


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: SOURCE.text("absent"), "absent is missing"),
        (lambda: SOURCE.integer("on"), "on should be a whole number"),
        (lambda: SOURCE.integer("list"), r"list should be a whole number .*, not \[0, 1, 2\]"),
        (lambda: SOURCE.integer("count", high=6), "count should be a whole number from 0 to 6, not 7"),
        (lambda: SOURCE.number("nan"), "nan should be a finite number"),
        (lambda: SOURCE.flag("count"), "count should be true or false"),
        (lambda: SOURCE.texts("name"), "name should be a list of strings"),
        (lambda: SOURCE.numbers("list", 4), "list should be a list of 4 numbers"),
        (lambda: SOURCE.tensor("w", 2), "tensor w is missing"),
    ],
)
def test_errors_name_the_file_and_the_key(read, message):
    with pytest.raises(PunaError, match=f"^model.gguf: {message}"):
        read()
