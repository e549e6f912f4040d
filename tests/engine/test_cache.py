"""Windows and recurrent state under real kernels."""

import numpy as np
import pytest

from puna import Sampling
from puna.engine import timing
from puna.engine.hold import Feed, chunked, window_pages_for
from puna.engine.perplexity import score_chunks
from puna.engine.scheduler import REPLY_MARGIN
from puna.engine.work import work_of
from tests.engine.backends import Watched
from tests.engine.small_models import WINDOW, small_source
from tests.kernels.harness import same_bits
from tests.kernels.oracle import nmse
from tests.tiny_model import all_logits, model_for, random_tokens, read_logits, runner_for

both = pytest.mark.parametrize("name", ["gemma2-9b", "qwen35-9b"])


def feed(runner, hold, tokens):
    return np.vstack([read_logits(runner, step) for step in chunked([Feed(hold, tokens, 1)], 64)])


@both
def test_forks_go_their_own_ways_from_the_middle_of_a_page(backend, name):
    runner, start = runner_for(small_source(name), backend), random_tokens(300)
    endings = [random_tokens(70, seed) for seed in (1, 2, 3)]
    feed(runner, first := runner.cache.hold(), start)
    holds = [first, first.fork(300), first.fork(300)]
    for hold, ending in zip(holds, endings, strict=True):
        feed(runner, alone := runner.cache.hold(), start)
        assert same_bits(feed(runner, hold, ending), feed(runner, alone, ending))


@both
@pytest.mark.parametrize("ready", [True, False], ids=["in step", "ahead"])
def test_a_later_turn_computes_what_is_new_and_equals_a_fresh_run(backend, name, ready):
    watched = Watched(backend, ready)
    model, greedy = model_for(small_source(name), watched, 64), Sampling(temperature=0, ignore_eos=True)
    sample, drawn = watched.sample, []
    watched.sample = lambda logits, draws: (
        drawn.append(backend.read(logits.first(1))),
        sample(logits, draws),
    )[1]

    def turn(prompt, reply):
        watched.steps.clear(), drawn.clear()
        generation = model.generate(prompt, max_tokens=reply, sampling=greedy, share_prefix=True)
        "".join(generation)
        start = watched.steps[0][0].start
        assert nmse(drawn[0], all_logits(model.runner, prompt, 64)[-1:]) < 1e-5
        return start, prompt + generation.tokens

    _, text = turn(random_tokens(300), 3)
    start, longer = turn(text + random_tokens(20, 1), 150)
    assert start == 301 + ready  # running ahead, a request leaves before its last token is known
    start, _ = turn(longer[:319] + random_tokens(20, 2), 1)  # without the reply and the prompt's end
    assert start == 323 - REPLY_MARGIN


def test_benchmarks_and_perplexity_hold_only_their_windows(backend):
    model = model_for(small_source("gemma2-9b"), backend, 64)
    cache, bound = model.runner.cache, window_pages_for([9999], WINDOW, 64)
    take, most = cache.take, []
    cache.take = lambda *what: (take(*what), most.append(sum(map(bool, cache.windowed.holders))))[0]
    for run, sequences in (
        (lambda: timing.time_test(model, timing.Test(900, 2), 2048, 64, 1, warmup=False), 1),
        (lambda: list(score_chunks(model, np.array([random_tokens(900)], np.int32))), 1),
        (lambda: timing.time_batched_test(model, timing.BatchedTest(900, 2, 2, shared_prompt=True)), 1),
    ):
        most.clear()
        run()
        assert (max(most) <= sequences * bound < 900 // 64, cache.held) == (True, 0)


@both
def test_a_benchmark_goes_back_to_its_depth_without_recording(backend, name):
    model = model_for(small_source(name), watched := Watched(backend), 64)
    timing.time_test(model, timing.Test(0, 2, depth=200), 2048, 64, 2)
    recordings, sizes = watched.recordings, model.runner.cache.byte_count
    watched.steps.clear()
    timing.time_test(model, timing.Test(0, 2, depth=200), 2048, 64, 3, warmup=False)
    assert [step[0].start for step in watched.steps] == [0, 64, 128, 192] + [200, 201] * 3
    assert (watched.recordings, model.runner.cache.byte_count) == (recordings, sizes)


def test_work_counts_windows_states_and_the_experts_in_use(backend):
    def work(name, prompt, depth):
        model = model_for(small_source(name), backend)
        return work_of(model, timing.steps_of(model, timing.Test(prompt, 0, depth), 2048, 512))

    deep, deeper = work("gemma2-9b", 1, 200), work("gemma2-9b", 1, 300)
    assert (deeper.bytes - deep.bytes, deeper.flops - deep.flops) == (100 * 2 * 128 * 2, 100 * 4 * 256)
    attention, ffn, output, position = 768 * 256, 3 * 256 * 256, 515 * 256, 2 * 128 * 2
    routed = work("qwen3-30b-a3b", 1, 0)
    assert routed.bytes == 2 * (2 * (attention + 2 * ffn) + output) + 2 * (4 * 8 * 256 + position)
    assert routed.flops == 2 * (2 * (attention + 2 * ffn + 8 * 256) + output) + 2 * 4 * 256
    many = work("qwen3-30b-a3b", 100, 0)  # the first layer reads all its experts, the last still two
    assert many.bytes - routed.bytes == 2 * 6 * ffn + 2 * 99 * position
    delta_net, state = (256 + 128 + 8 + 128) * 256, 4 * (4 * 32 * 32 + 3 * 256)
    weights = delta_net + attention + 256 * 256 + 2 * ffn + output
    assert work("qwen35-9b", 1, 0).bytes == 2 * weights + 4 * 4 * 256 + 2 * state + position
