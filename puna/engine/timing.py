"""Speed tests, timed as llama-bench and llama-batched-bench time theirs."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from time import perf_counter_ns
from typing import NamedTuple

from puna.engine.model import Model
from puna.engine.pages import pages_for
from puna.engine.runner import Runner, chunked
from puna.engine.sampling import Sampling
from puna.kernels.step import PAGE_TOKENS, Span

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


def _prompt_steps(
    test: Test, tokens: list[int], pages: list[int], batch: int, micro_batch: int
) -> Iterator[Step]:
    """As in llama-bench, the last token of each logical batch gets logits."""
    end = test.depth + test.prompt
    for start in range(test.depth, end, batch):
        yield from chunked([Span(tokens[start : min(start + batch, end)], start, pages, 1)], micro_batch)


def _generation_steps(test: Test, tokens: list[int], pages: list[int]) -> Iterator[Step]:
    for position in range(test.depth + test.prompt, test.length):
        yield [Span(tokens[position : position + 1], position, pages[: position // PAGE_TOKENS + 1], 1)]


def steps_of(test: Test, batch: int, micro_batch: int) -> Iterator[Step]:
    """The shapes of the steps that are timed, with blanks for tokens and pages."""
    tokens, pages = [0] * test.length, [0] * pages_for(test.length)
    yield from _prompt_steps(test, tokens, pages, batch, micro_batch)
    yield from _generation_steps(test, tokens, pages)


def time_test(
    model: Model, test: Test, batch: int, micro_batch: int, repetitions: int, warmup: bool = True
) -> list[int]:
    """The nanoseconds that each repetition took."""
    if test.sampled:
        return [_time_answer(model, test) for _ in range(warmup + repetitions)][warmup:]
    runner = model.runner
    with runner.pages.leased(pages_for(test.length)) as pages:
        tokens = _random_tokens(model, test.length)
        # No test writes below its depth, so that part of the cache serves every repetition.
        _run_together(runner, _prompt_steps(Test(test.depth, 0), tokens, pages, batch, micro_batch))
        runner.prepare(steps_of(test, batch, micro_batch))
        if warmup:
            prompt = _prompt_steps(test, tokens, pages, batch, micro_batch)
            _run_together(runner, chain(prompt, islice(_generation_steps(test, tokens, pages), 1)))
        samples = []
        for _ in range(repetitions):
            tokens[test.depth :] = _random_tokens(model, test.length)[test.depth :]
            prompt_ns = _run_together(runner, _prompt_steps(test, tokens, pages, batch, micro_batch))
            samples.append(prompt_ns + _run_singly(runner, _generation_steps(test, tokens, pages)))
        return samples


def time_batched_test(model: Model, test: BatchedTest) -> tuple[int, int]:
    """The nanoseconds for all the prompts, and for all the generation."""
    runner, step_tokens, length = model.runner, model.step_tokens, test.prompt + test.generated
    # Only full pages can be shared. Each sequence computes the rest of a shared prompt again, off the clock.
    common = test.prompt // PAGE_TOKENS if test.shared_prompt else 0
    own = pages_for(length) - common
    with runner.pages.leased(common + own * test.sequences) as pages:
        tables = [pages[:common] + pages[common + i * own :][:own] for i in range(test.sequences)]
        texts = [_random_tokens(model, length) for _ in tables]
        prompts = [Span(text[: test.prompt], 0, table, 1) for text, table in zip(texts, tables, strict=True)]
        tails = []
        if test.shared_prompt:
            start = common * PAGE_TOKENS
            tails = [Span(prompts[0].tokens[start:], start, table, 0) for table in tables[1:]]
            del prompts[1:]

        def generation() -> Iterator[Step]:
            size = 1 if test.separate else min(test.sequences, step_tokens)
            for first in range(0, test.sequences, size):
                group = list(zip(texts, tables, strict=True))[first : first + size]
                for at in range(test.prompt, length):
                    yield [
                        Span(text[at : at + 1], at, table[: pages_for(at + 1)], 1) for text, table in group
                    ]

        runner.prepare(chain(chunked(prompts, step_tokens), chunked(tails, step_tokens), generation()))
        prompt_ns = _run_together(runner, chunked(prompts, step_tokens))
        _run_together(runner, chunked(tails, step_tokens))
        return prompt_ns, _run_singly(runner, generation())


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
