from random import Random

import pytest

from puna.kernels.cpu.backend import CpuBackend
from tests.damage import Trials


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    yield Trials(tmp_path_factory.mktemp("damaged"), backend := CpuBackend(threads=1))
    backend.close()


@pytest.mark.parametrize("kind", Trials.KINDS)
def test_a_damaged_file_loads_or_gets_one_line(trials, kind):
    seeds = range(200 if kind in ("gguf", "checkpoint") else 50)
    assert {trials.refused(kind, Random(seed)) for seed in seeds} == {True, False}
