"""One thread drives many generations, and takes their text and log-probabilities."""

import threading

import numpy as np
import pytest

from puna import OutOfMemoryError, Sampling
from puna.engine.model import Model
from puna.models.tokenizer import Tokenizer
from tests.engine.backends import Watched
from tests.engine.test_loop import GREEDY, SOURCE, assert_greedy, finish, scripted
from tests.kernels.sampling_oracle import softmax
from tests.tiny_model import model_for, random_tokens, reference_logits, runner_for


def test_steps_run_ahead_while_requests_finish_and_others_take_their_places(backend):
    watched = Watched(backend, ready=False)
    model = Model(SOURCE, Tokenizer(SOURCE), runner_for(SOURCE, watched), 24, max_sequences=4)
    prompts = {}
    for seed in range(12):
        prompt = random_tokens(3 + 4 * seed, seed)
        prompts[model.generate(prompt, max_tokens=seed * 5 % 12 + 8, sampling=GREEDY)] = prompt
    empty = model.generate([1], max_tokens=0)
    assert model.occupancy.waiting == 13
    finished = []
    while model.busy:
        for generation in model.step():
            if len(prompts.get(generation, ())) == 11 and len(generation.tokens) > 2:
                generation.close()
            elif generation.finish_reason:
                finished.append(generation)
        assert model.occupancy.running <= 4
    assert len(finished) == len(set(finished)) == 12 and empty in finished
    assert model.occupancy[:3] == (0, 0, 0) and watched.fed == len(watched.steps) - 1
    for generation, prompt in prompts.items():
        assert_greedy(prompt, generation.tokens)


def test_log_probabilities_are_the_models_own(backend):
    prompt, sampling = (
        random_tokens(9),
        Sampling(seed=1, repeat_penalty=2, logit_bias={70: 9, 514: -99, 513: -99}),
    )
    generation = model_for(SOURCE, backend).generate(prompt, max_tokens=12, sampling=sampling, logprobs=3)
    text = "".join(generation)
    assert [record.id for record in generation.logprobs] == generation.tokens
    assert b"".join(record.bytes for record in generation.logprobs).decode(errors="replace") == text
    for record, row in zip(
        generation.logprobs, reference_logits(SOURCE, prompt + generation.tokens[:-1])[8:], strict=True
    ):
        expected = np.log(softmax(row))
        assert abs(record.logprob - expected[record.id]) < 0.05
        assert np.allclose([other.logprob for other in record.top], np.sort(expected)[:-4:-1], atol=0.05)


@pytest.mark.parametrize(
    ("written", "stop", "taken"),
    [
        ([b"\xe4", b"\xb8", b"\xad", b"!"], [], [("\u4e2d", [0, 0, 0]), ("!", [1])]),
        ([b"x", b"a", b"c", b"a", b"b"], ["ab"], [("x", [0]), ("ac", [1, 2])]),
        ([b"ab", b"c"], ["bc"], [("a", [0])]),
    ],
)
def test_a_record_comes_with_its_tokens_first_character(backend, written, stop, taken):
    model = scripted(backend, True, written)
    generation, pieces = model.generate("hi", stop=stop, logprobs=0), []
    while model.busy:
        pieces += [generation.take() for _ in model.step()]
    assert [(text, [record.offset for record in records]) for text, records in pieces if text] == taken
    assert len(generation.logprobs) == sum(len(offsets) for _, offsets in taken)


@pytest.mark.parametrize("where", ["sample", "recorder"])
def test_an_interrupted_step_harms_no_other_generation(backend, where):
    def interrupt(*_):
        del vars(watched)[where]
        raise KeyboardInterrupt

    model, prompt = model_for(SOURCE, watched := Watched(backend, ready=False)), random_tokens(20)
    read, short, long = (model.generate(prompt, max_tokens=n, sampling=GREEDY) for n in (9, 3, 9))
    model.step()
    setattr(watched, where, interrupt)
    with pytest.raises(KeyboardInterrupt):
        finish(read)
    assert (len(finish(short)), len(finish(long)), read.finish_reason) == (3, 9, "cancelled")
    assert_greedy(prompt, long.tokens)


def test_a_step_that_finds_no_memory_fails_its_requests_and_not_the_caller(backend):
    def refuse(*_):
        del watched.rows
        raise OutOfMemoryError("no room")

    model = model_for(SOURCE, watched := Watched(backend))
    watched.rows, generation = refuse, model.generate("hi")
    assert model.step() == [generation] and isinstance(generation.error, OutOfMemoryError)
    assert len(finish(model.generate("hi", max_tokens=2, sampling=GREEDY))) == 2


def test_other_threads_may_start_and_close_generations(backend):
    model, started = model_for(SOURCE, Watched(backend, ready=False)), []

    def client():
        for seed in range(30):
            started.append(model.generate(random_tokens(5, seed), max_tokens=6, sampling=GREEDY))
            started[seed // 3 * 3].close()

    thread = threading.Thread(target=client)
    thread.start()
    while thread.is_alive() or model.busy:
        model.step()
    assert [len(g.tokens) for seed, g in enumerate(started) if seed % 3] == [6] * 20
    assert model.occupancy[:3] == (0, 0, 0)
