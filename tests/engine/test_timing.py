"""Which steps the benchmarks run, and where they wait. How long they take is no test's business."""

import pytest

from puna.engine import timing
from puna.engine.work import work_of
from tests.engine.backends import Watched
from tests.tiny_model import model_for, tiny_source


@pytest.fixture
def model(backend):
    return model_for(tiny_source(), Watched(backend), step_tokens=100)


@pytest.fixture
def timed(model, monkeypatch):
    """What happened between each pair of readings of the clock."""
    watched, periods, opened = model.runner.backend, [], []
    synchronize = watched.synchronize
    watched.synchronize = lambda: (synchronize(), watched.steps.append("wait"))

    def clock():
        if opened:
            steps, recordings = opened.pop()
            periods.append((watched.steps[steps:], watched.recordings - recordings))
        else:
            opened.append((len(watched.steps), watched.recordings))
        return 0

    monkeypatch.setattr(timing, "perf_counter_ns", clock)
    return periods


def outline(steps):
    return [step if step == "wait" else [(s.start, len(s.tokens), s.logits) for s in step] for step in steps]


@pytest.mark.parametrize("warmup", [True, False])
def test_a_prompt_waits_once_and_generation_after_every_token(model, timed, warmup):
    samples = timing.time_test(model, timing.Test(50, 2, depth=70), 40, 32, repetitions=2, warmup=warmup)
    prompt = [[(70, 32, 0)], [(102, 8, 1)], [(110, 10, 1)], "wait"]
    generation = [[(120, 1, 1)], "wait", [(121, 1, 1)], "wait"]
    assert [(outline(steps), recordings) for steps, recordings in timed[-4:]] == [
        (prompt, 0),
        (generation, 0),
    ] * 2
    depth = [step for step in timed[0][0] if step != "wait"]
    assert (sum(len(step[0].tokens) for step in depth), depth[0][0].tokens[0]) == (70, model.tokenizer.bos)
    assert (len(samples), len(timed), model.runner.cache.held) == (2, 5 + 2 * warmup, 0)


def test_a_sampled_test_generates_as_many_tokens_at_the_same_depth(model):
    assert len(timing.time_test(model, timing.Test(0, 3, 9, sampled=True), 40, 32, 1, warmup=False)) == 1
    assert outline(model.runner.backend.steps) == [[(0, 10, 1)], [(10, 1, 1)], [(11, 1, 1)], [(12, 1, 1)]]


def test_batched_sequences_have_pages_of_their_own(model, timed):
    timing.time_batched_test(model, timing.BatchedTest(70, 1, sequences=2))
    (prompt, prompt_recordings), ([step, wait], recordings) = timed
    assert outline(prompt) == [[(0, 70, 1), (0, 30, 0)], [(30, 40, 1)], "wait"]
    assert (outline([step, wait]), prompt_recordings + recordings) == ([[(70, 1, 1)] * 2, "wait"], 0)
    assert len({*step[0].pages, *step[1].pages}) == 4


def test_a_shared_prompt_is_timed_once(model, timed):
    timing.time_batched_test(model, timing.BatchedTest(70, 2, sequences=2, shared_prompt=True, separate=True))
    prompt, generation = (steps for steps, _ in timed)
    assert outline(prompt) == [[(0, 70, 1)], "wait"]
    assert outline(generation[::2]) == [[(70, 1, 1)], [(71, 1, 1)]] * 2
    first, second = generation[0][0].pages, generation[4][0].pages
    assert (first[0] == second[0], first[1] == second[1]) == (True, False)


def test_work_counts_weights_cache_and_attention(model):
    qkv, rest, output = 512 * 256, (256 + 3 * 512) * 256, 515 * 256
    weights, position_bytes, pair_flops = 2 * (qkv + rest) + output, 2 * 2 * 128 * 2, 2 * 4 * 256
    single = work_of(model, timing.steps_of(model, timing.Test(0, 1, depth=9), 2048, 512))
    assert single == (2 * weights + 10 * position_bytes, 2 * weights + 10 * pair_flops)
    prompt = work_of(model, timing.steps_of(model, timing.Test(4, 0), 2048, 2))
    assert prompt.bytes == 2 * (weights + 2 * qkv + rest) + (2 + 4) * position_bytes
    assert prompt.flops == 2 * (weights + 3 * (2 * qkv + rest)) + (1 + 2 + 3 + 4) * pair_flops
