from typing import NamedTuple

import pytest

from puna.cli import main
from tests.tiny_model import write_tiny


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("models") / "tiny.gguf")


@pytest.fixture
def puna(capsys, monkeypatch):
    """Runs a command line in this process, as on a machine without a GPU."""
    monkeypatch.setattr("puna.engine.devices.driver_present", lambda: False)
    return lambda *words: Outcome(main([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture
def refusal(puna):
    """The one line with which a command line fails."""

    def run(*words):
        code, out, err = puna(*words)
        *notes, line = err.splitlines()
        assert (code in (1, 2), out, line[:6]) == (True, "", "puna: ")
        assert all(" on CPU (" in note for note in notes)
        return line

    return run
