"""Speed tests, timed as llama-bench and llama-batched-bench time theirs."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from time import perf_counter_ns
from typing import NamedTuple

from puna.engine.hold import Feed, Hold, Outline, chunked
from puna.engine.model import Model
from puna.engine.runner import Runner
from puna.engine.settings import Sampling
from puna.kernels.step import Span

Step = Sequence[Span]


class Test(NamedTuple):
    """After `depth` tokens, off the clock: a prompt, then tokens one at a time."""

    prompt: int
    generated: int
    depth: int = 0
    sampled: bool = False
    """Draw each token and turn it into text, as a real answer does, rather than feed random ones."""

    @property
    def length(self) -> int:
        return self.depth + self.prompt + self.generated


class BatchedTest(NamedTuple):
    prompt: int
    generated: int
    sequences: int
    shared_prompt: bool = False
    separate: bool = False
    """The sequences generate one after another, not together."""

    @property
    def prompt_tokens(self) -> int:
        return self.prompt * (1 if self.shared_prompt else self.sequences)

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.sequences * self.generated


def _prompt_steps(hold: Hold | Outline, tokens: list[int], batch: int, micro_batch: int) -> Iterator[Step]:
    """As in llama-bench, the last token of each logical batch gets logits."""
    for start in range(0, len(tokens), batch):
        yield from chunked([Feed(hold, tokens[start : start + batch], 1)], micro_batch)


def _generation_steps(holds: Sequence[Hold | Outline], texts: Sequence[list[int]]) -> Iterator[Step]:
    for tokens in zip(*texts, strict=True):
        step = [hold.span((token,), 1) for hold, token in zip(holds, tokens, strict=True)]
        for hold, span in zip(holds, step, strict=True):
            hold.advance(span)
        yield step


def steps_of(model: Model, test: Test, batch: int, micro_batch: int) -> Iterator[Step]:
    """The shapes of the steps that are timed, with blanks for tokens and pages."""
    outline = Outline(model.runner.cache, test.depth)
    yield from _prompt_steps(outline, [0] * test.prompt, batch, micro_batch)
    yield from _generation_steps([outline], [[0] * test.generated])


def time_test(
    model: Model, test: Test, batch: int, micro_batch: int, repetitions: int, warmup: bool = True
) -> list[int]:
    """The nanoseconds that each repetition took."""
    if test.sampled:
        return [_time_answer(model, test) for _ in range(warmup + repetitions)][warmup:]
    runner = model.runner
    runner.cache.provide([test.length], min(batch, micro_batch), shared=test.depth)
    with runner.cache.hold() as depth:
        _run_together(runner, _prompt_steps(depth, _random_tokens(model, test.depth), batch, micro_batch))
        runner.prepare(steps_of(model, test, batch, micro_batch))

        def repeat(generated: int) -> int:
            tokens = _random_tokens(model, test.length)[test.depth :]
            with depth.fork(test.depth) as hold:
                hold.move_out()
                runner.backend.synchronize()
                prompt = _prompt_steps(hold, tokens[: test.prompt], batch, micro_batch)
                generation = _generation_steps([hold], [tokens[test.prompt :][:generated]])
                return _run_together(runner, prompt) + _run_singly(runner, generation)

        if warmup:
            repeat(1)
        return [repeat(test.generated) for _ in range(repetitions)]


def time_batched_test(model: Model, test: BatchedTest) -> tuple[int, int]:
    """The nanoseconds for all the prompts, and for all the generation."""
    runner, step_tokens, length = model.runner, model.step_tokens, test.prompt + test.generated
    texts = [_random_tokens(model, length) for _ in range(test.sequences)]
    answers, prompted = [text[test.prompt :] for text in texts], 1 if test.shared_prompt else test.sequences

    def prompts(holds: Sequence[Hold | Outline]) -> Iterator[Step]:
        return chunked([Feed(holds[i], texts[i][: test.prompt], 1) for i in range(prompted)], step_tokens)

    def generation(holds: Sequence[Hold | Outline]) -> Iterator[Step]:
        size = 1 if test.separate else step_tokens
        for first in range(0, test.sequences, size):
            yield from _generation_steps(holds[first : first + size], answers[first : first + size])

    runner.cache.provide([length] * test.sequences, step_tokens, shared=test.prompt * test.shared_prompt)
    before, after = ([Outline(runner.cache, start) for _ in texts] for start in (0, test.prompt))
    runner.prepare(chain(prompts(before), generation(after)))
    with ExitStack() as stack:
        holds = [stack.enter_context(runner.cache.hold()) for _ in range(prompted)]
        prompt_ns = _run_together(runner, prompts(holds))
        holds += [stack.enter_context(holds[0].fork(test.prompt)) for _ in texts[prompted:]]
        for hold in holds:
            hold.move_out()
        runner.backend.synchronize()
        return prompt_ns, _run_singly(runner, generation(holds))


def _run_together(runner: Runner, steps: Iterable[Step]) -> int:
    started = perf_counter_ns()
    for step in steps:
        runner.forward(step)
    runner.backend.synchronize()
    return perf_counter_ns() - started


def _run_singly(runner: Runner, steps: Iterable[Step]) -> int:
    """Wait for each step, as a caller that needs its logits would."""
    started = perf_counter_ns()
    for step in steps:
        runner.forward(step)
        runner.backend.synchronize()
    return perf_counter_ns() - started


def _time_answer(model: Model, test: Test) -> int:
    """From the first token, which comes from the prompt, to the last."""
    generation = model.generate(
        _random_tokens(model, test.depth + 1),
        max_tokens=test.generated + 1,
        context=test.length + 2,
        sampling=Sampling(ignore_eos=True),
    )
    for _ in generation:
        pass
    return round(generation.timing.generation_seconds * 1e9)


def _random_tokens(model: Model, count: int) -> list[int]:
    bos = model.tokenizer.encode("")
    return (bos + random.choices(range(model.tokenizer.size), k=count))[:count]
