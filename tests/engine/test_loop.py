"""Generation from end to end, on each backend, with and without running ahead."""

import gc

import numpy as np
import pytest

from puna import OutOfMemoryError, PunaError, Sampling
from puna.engine.cache import SPARE_PAGES
from tests.engine.backends import Watched
from tests.tiny_model import model_for, random_tokens, reference_logits, tiny_source, vector

SOURCE = tiny_source()
GREEDY = Sampling(temperature=0, ignore_eos=True)
END = 514


@pytest.fixture(params=[True, False], ids=["in step", "ahead"])
def ready(request):
    return request.param


def finish(generation):
    "".join(generation)
    return generation.tokens


def assert_greedy(prompt, answer):
    """Each token is float64's best, or as near as an NMSE of 1e-4 allows. A wrong one is 1 away."""
    logits = reference_logits(SOURCE, prompt + answer[:-1])[len(prompt) - 1 :, :END]
    assert (logits.max(axis=1) - logits[np.arange(len(answer)), answer]).max() < 0.05


def scripted(backend, ready, text):
    """A model that writes these bytes, or lists of them as single tokens, and then its end token."""
    tokenizer = model_for(SOURCE, backend).tokenizer
    ids = {tokenizer.piece(token): token for token in range(END - 1)}
    return model_for(SOURCE, Watched(backend, ready, [*(ids[piece] for piece in text), END]))


def test_greedy_text_follows_the_model_across_chunks_and_pages(backend, ready):
    watched, prompt = Watched(backend, ready), random_tokens(100)
    generation = model_for(SOURCE, watched, step_tokens=48).generate(prompt, max_tokens=40, sampling=GREEDY)
    assert_greedy(prompt, finish(generation))
    assert (len(generation.tokens), generation.finish_reason) == (40, "length")
    assert [len(step[0].tokens) for step in watched.steps] == [48, 48, 4] + [1] * 39
    assert watched.fed == (0 if ready else 39)
    assert (generation.timing.prompt_tokens, generation.timing.generated_tokens) == (100, 39)


def test_the_seed_alone_decides_the_text(backend):
    def answer(ready, seed):
        model = model_for(SOURCE, Watched(backend, ready))
        sampling = Sampling(seed=seed, ignore_eos=True)
        first, again = (finish(model.generate("abc " * 40, max_tokens=30, sampling=sampling)) for _ in "12")
        assert first == again
        return first

    assert answer(True, 7) == answer(False, 7) != answer(True, 8)
    assert len(set(answer(True, 7))) > 15


def test_requests_that_come_and_go_share_steps_and_get_their_own_answers(backend, ready):
    watched = Watched(backend, ready)
    model = model_for(SOURCE, watched, step_tokens=32)
    prompts = [random_tokens(length, length) for length in (5, 70, 1, 63, 20)]
    limits = [40, 9, 25, 3, 12]
    generations = []
    for prompt, limit in zip(prompts, limits, strict=True):
        generations.append(model.generate(prompt, max_tokens=limit, sampling=GREEDY))
        next(generations[0])
    dropped = model.generate([1, 2, 3], sampling=GREEDY)
    next(dropped)
    del dropped
    for prompt, limit, generation in zip(prompts, limits, generations, strict=True):
        assert len(finish(generation)) == limit
        assert_greedy(prompt, generation.tokens)
    assert max(map(len, watched.steps)) >= 4
    assert max(sum(len(span.tokens) for span in step) for step in watched.steps) == 32
    assert model.runner.cache.held == 0


def test_a_shared_prefix_is_computed_once(backend, ready):
    watched, start = Watched(backend, ready), random_tokens(128)
    model = model_for(SOURCE, watched)
    for prompt, computed in ([*start, 1, 2], 130), ([*start, 3], 1), (start[:100], 1), ([9, *start[1:]], 128):
        watched.steps.clear()
        assert_greedy(
            prompt, finish(model.generate(prompt, max_tokens=4, sampling=GREEDY, share_prefix=True))
        )
        assert len(watched.steps[0][0].tokens) == computed


def test_a_step_run_past_a_stop_leaves_no_trace(backend):
    """The step ahead fills the last slot of a page, which must not be offered to others."""
    model, prompt = scripted(backend, False, [b"a", b"b"]), random_tokens(62)
    stopped = model.generate(prompt, stop="b", share_prefix=True)
    assert ("".join(stopped), model.runner.backend.fed, model.runner.cache.held) == ("a", 2, 0)
    assert [kept.length for kept in model.runner.cache.prefixes] == [63]
    finish(model.generate(prompt))  # uses up the script
    longer = [*prompt, *stopped.tokens, 5]
    assert_greedy(longer, finish(model.generate(longer, max_tokens=5, sampling=GREEDY, share_prefix=True)))


def test_the_cache_starts_small_and_keeps_its_contents_as_it_grows(backend, ready):
    model = model_for(SOURCE, Watched(backend, ready))
    pages, prompt = model.runner.cache.full, random_tokens(60)
    generation = model.generate(prompt, max_tokens=20, sampling=GREEDY)
    next(generation)
    assert pages.size == 1 + SPARE_PAGES
    pages.take(len(pages.free))
    assert_greedy(prompt, finish(generation))
    assert pages.size > 1 + SPARE_PAGES


def cramped(backend, ready, pages):
    watched = Watched(backend, ready)
    model = model_for(SOURCE, watched)

    def grow(cache, byte_count):
        if byte_count > pages * model.runner.architecture.caches[0].bytes:
            raise OutOfMemoryError("no room for the cache")
        return backend.grow(cache, byte_count)

    watched.grow = grow
    return model


def test_requests_wait_or_start_again_when_pages_run_out(backend, ready):
    model, prompts = cramped(backend, ready, 3), [random_tokens(58, seed) for seed in range(4)]
    generations = [model.generate(prompt, max_tokens=12, sampling=GREEDY) for prompt in prompts]
    for prompt, generation in zip(prompts, generations, strict=True):
        assert len(finish(generation)) == 12
        assert_greedy(prompt, generation.tokens)
    assert any(
        span.start == 0 and len(span.tokens) > 58 for step in model.runner.backend.steps for span in step
    )


def test_a_request_too_large_for_memory_fails_alone(backend, ready):
    model = cramped(backend, ready, 1)
    large, small = (model.generate(random_tokens(60), max_tokens=n, sampling=GREEDY) for n in (9, 2))
    assert len(finish(small)) == 2
    with pytest.raises(OutOfMemoryError, match="no room"):
        finish(large)
    assert (len(large.tokens), model.runner.cache.held) == (5, 0)


@pytest.mark.parametrize(
    ("written", "stop", "pieces", "reason"),
    [
        ([b"\xe4", b"\xb8", b"\xad", b"!"], [], ["\u4e2d", "!"], "end"),
        ([b"x", b"ab", b"c"], ["b"], ["x", "a"], "stop"),
        ([b"x", b"a"], ["ab"], ["x", "a"], "end"),
    ],
)
def test_text_and_stops(backend, ready, written, stop, pieces, reason):
    generation = scripted(backend, ready, written).generate("hi", stop=stop)
    assert (list(generation), generation.finish_reason) == (pieces, reason)


def test_control_tokens_show_only_on_request(backend):
    assert list(scripted(backend, True, []).generate("hi", special=True)) == ["<|end_of_text|>"]


@pytest.mark.parametrize("given", [{"prompt": [10**6]}, {"prompt": "hi", "stop": [b"x"]}])
def test_a_refused_request_leaves_nothing_to_do(backend, given):
    model = scripted(backend, True, [])
    with pytest.raises(PunaError):
        model.generate(**given)
    gc.collect()
    assert not model.busy


def test_nothing_is_drawn_from_nan(backend, ready):
    damaged = tiny_source(tensors={"blk.1.ffn_norm.weight": vector([np.nan] * 256)})
    model = model_for(damaged, Watched(backend, ready))
    generation = model.generate([1, 2, 3])
    with pytest.raises(PunaError, match="logits at position 2 are NaN"):
        next(generation)
    assert (generation.tokens, model.runner.cache.held) == ([], 0)
