import pytest

from puna.engine import runner as runner_module
from puna.errors import OutOfMemoryError, PunaError
from puna.kernels.step import Span
from tests.engine.backends import Watched
from tests.kernels.harness import same_bits
from tests.tiny_model import read_logits, runner_for, tiny_source


@pytest.fixture
def runner(backend):
    runner = runner_for(tiny_source(), Watched(backend))
    runner.cache.take(runner.cache.full, 2)
    return runner


def prompt(count):
    return [Span([7] * count, 0, [0, 1], 1)]


def test_prepared_steps_need_no_recording(runner):
    steps = [prompt(1), prompt(20), prompt(100)]
    runner.prepare(steps)
    for step in steps * 2:
        runner.forward(step)
    assert runner.backend.recordings == 3


def test_records_are_made_again_after_anything_grows(runner):
    before = read_logits(runner, prompt(1))
    runner.forward(prompt(100))
    assert same_bits(read_logits(runner, prompt(1)), before)
    runner.cache.take(runner.cache.full, 100)
    assert same_bits(read_logits(runner, prompt(1)), before)
    assert runner.backend.recordings == 4


def test_the_least_recently_used_record_makes_way(runner, monkeypatch):
    monkeypatch.setattr(runner_module, "MAX_RECORDS", 2)
    counts = []
    for size in 100, 1, 100, 20, 100, 1:
        runner.forward(prompt(size))
        counts.append(runner.backend.recordings)
    assert counts == [1, 2, 2, 3, 3, 4]


def test_ids_are_checked_before_any_kernel_runs(runner):
    with pytest.raises(PunaError, match="token id 515"):
        runner.forward([Span([1], 0, [0], 1), Span([515], 0, [1], 1)])
    assert not runner.backend.steps


def test_it_still_works_after_running_out_of_memory(runner):
    before = read_logits(runner, prompt(1))
    runner.backend.free_bytes = lambda: 2**18
    with pytest.raises(OutOfMemoryError, match="lower -ub"):
        runner.forward(prompt(128))
    with pytest.raises(OutOfMemoryError, match="a cache of 6,528 tokens"):
        runner.cache.take(runner.cache.full, 100)
    assert same_bits(read_logits(runner, prompt(1)), before)
