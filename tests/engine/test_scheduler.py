"""The scheduler and the cache, on a make-believe device whose pages and states hold hashes of their text."""

import random
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from puna.engine.cache import Cache, cache_bytes
from puna.engine.hold import Feed, chunked, window_pages_for
from puna.engine.scheduler import REPLY_MARGIN, Job, NoRoomError, Scheduler
from puna.errors import OutOfMemoryError
from puna.kernels.step import PAGE_TOKENS, first_page_read
from puna.models.architectures.architecture import Cache as Layer

WINDOW, PAGE_BYTES = 70, 8 * PAGE_TOKENS
FULL, WINDOWED = Layer(0, "full", 0, PAGE_BYTES), Layer(1, "windowed", WINDOW, PAGE_BYTES)
RECURRENT = Layer(2, "recurrent", 0, 8)
KINDS = {
    "full": [FULL],
    "windowed": [FULL, WINDOWED],
    "recurrent": [FULL, RECURRENT],
    "all": [FULL, WINDOWED, RECURRENT],
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def hashes(tokens):
    return list(accumulate(tokens, lambda before, token: hash((before, token)), initial=0))[1:]


class Device:
    name = "CPU"

    def __init__(self, kind, step_tokens=100, most_pages=10**6, most_slots=10**6, budget=2**40):
        self._layers, self._most = KINDS[kind], (most_pages, most_slots)
        self.cache, self.computed = Cache(self._layers, self, lambda: None), 0
        self.cache.budget = budget
        self.scheduler = Scheduler(self.cache, step_tokens)

    def free_bytes(self):
        return 2**40

    def grow(self, memory, byte_count):
        if byte_count > self._most[0] * PAGE_BYTES or PAGE_BYTES > byte_count > self._most[1] * 8:
            raise OutOfMemoryError("full")
        grown = np.full(byte_count // 8, -1)
        grown[: 0 if memory is None else len(memory)] = 0 if memory is None else memory
        return grown

    def copy(self, memory, to, source, byte_count):
        memory[to // 8 :][: byte_count // 8] = memory[source // 8 :][: byte_count // 8]

    def run(self, texts, step):
        """Each span must find its own text, after all have written, and with free units spoiled."""
        self.computed += sum(len(span.tokens) for span in step)
        for layer, memory in zip(self._layers, self.cache.memories, strict=True):
            group, contents = getattr(self.cache, layer.kind), [np.array(hashes(text)) for text in texts]
            memory.reshape(-1, layer.bytes // 8)[group.free] = -1
            if layer.kind == "recurrent":
                sources, targets = zip(*(span.slots for span in step), strict=True)
                assert len(set(targets)) == len(step)
                for span, content in zip(step, contents, strict=True):
                    assert not span.start or memory[span.slots[0]] == content[span.start - 1]
                    assert sources.count(span.slots[1]) <= (span.slots[0] == span.slots[1])
                memory[list(targets)] = [content[-1] for content in contents]
                continue
            places = []
            for span, content in zip(step, contents, strict=True):
                table, positions = span.window_pages if layer.window else span.pages, np.arange(len(content))
                places.append(
                    np.array(table)[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
                )
                memory[places[-1][span.start :]] = content[span.start :]
            for span, content, at in zip(step, contents, places, strict=True):
                first = first_page_read(span.start, layer.window) * PAGE_TOKENS if layer.window else 0
                assert np.array_equal(memory[at[first:]], content[first:])

    def check(self):
        """Nothing is lost or doubled."""
        held = [hold._units() for hold in self.cache.holds]
        for index, group in enumerate((self.cache.full, self.cache.windowed, self.cache.recurrent)):
            counts = Counter(unit for units in held for unit in units[index][1])
            assert group.holders == [counts[unit] for unit in range(group.size)]
            assert sorted(group.free) == [unit for unit in range(group.size) if not counts[unit]]
        assert self.cache.holds == {*self.cache.prefixes, *(j.hold for j in self.scheduler.running if j.hold)}

    def step(self, draw=lambda: 1, advance=lambda job: True):
        plan = self.scheduler.plan()
        if plan:
            texts = [(j.tokens + j.draft)[: s.start] + list(s.tokens) for j, s in plan.items()]
            self.run(texts, list(plan.values()))
        for job, span in plan.items():
            if not advance(job):
                continue
            self.scheduler.advance(job, span)
            if span.logits:
                guesses, job.draft = job.draft[: span.logits - 1], []
                job.tokens.append(draw())
                while guesses and guesses.pop(0) == job.tokens[-1]:
                    job.tokens.append(draw())
                if len(job.tokens) >= job.max_length:
                    self.scheduler.remove(job)
                else:
                    self.scheduler.rewind(job, len(job.tokens) - 1)
        return plan

    def answer(self, *prompts, generated=3):
        """The jobs, and how many tokens were computed for them."""
        jobs, before = [Job(list(prompt), len(prompt) + generated, True) for prompt in prompts], self.computed
        for job in jobs:
            self.scheduler.add(job)
        while self.step():
            self.check()
        assert all(len(job.tokens) == job.max_length for job in jobs)
        return jobs, self.computed - before


def text(count, seed):
    return random.Random(seed).choices(range(2, 1000), k=count)


@each_kind
@settings(
    max_examples=15, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    seed=st.integers(0, 2**32),
    step_tokens=st.sampled_from([7, 64, 150, 600]),
    most_pages=st.sampled_from([7, 12, 1000]),
    most_slots=st.sampled_from([1, 3, 1000]),
    budget=st.sampled_from([0, 2**40]),
)
def test_every_span_reads_its_own_text(kind, seed, step_tokens, most_pages, most_slots, budget):
    device, rng, texts = Device(kind, step_tokens, most_pages, most_slots, budget), random.Random(seed), [[]]
    scheduler = device.scheduler
    for turn in range(2000):
        jobs = [*scheduler.running, *scheduler.waiting]
        if turn >= 60 and not jobs:
            break
        while turn < 60 and rng.random() < 0.2:
            earlier = rng.choice(texts)
            start = earlier[: rng.choice([len(earlier), max(0, len(earlier) - 5), rng.randrange(300)])]
            texts.append((start + text(rng.choice([1, 9, 70, 200]), rng.random()))[:400])
            scheduler.add(Job(texts[-1], len(texts[-1]) + rng.randrange(1, 30), rng.random() < 0.8))
        if jobs and rng.random() < 0.03:
            scheduler.remove(rng.choice(jobs))
        if rng.random() < 0.01:
            scheduler.restart()
        for job in scheduler.running:
            job.draft = rng.choices([0, 1], k=rng.randrange(5)) if rng.random() < 0.5 else []
        device.step(
            lambda: rng.randrange(2), advance=lambda job, early=turn < 60: rng.random() > 0.05 * early
        )
        device.check()
    assert (scheduler.running, len(scheduler.waiting), device.cache.held) == ([], 0, 0)


@each_kind
def test_a_draft_model_goes_back_over_several_steps(kind):
    device, job = Device(kind), Job(text(150, 0), 999, False)
    device.scheduler.add(job)
    for _ in range(30):
        before, known = device.computed, len(job.tokens)
        while len(job.draft) < 5:
            [span] = device.scheduler.plan().values()
            device.run([(job.tokens + job.draft)[: span.start + len(span.tokens)]], [span])
            device.scheduler.advance(job, span)
            job.draft += [7] * span.logits
        assert device.computed - before == (5 if known > 150 else 154)
        job.tokens, job.draft = [*job.tokens, 7, 7, 8], []
        device.scheduler.rewind(job, known + 2)
        device.check()


@each_kind
def test_a_chats_next_turn_computes_only_what_is_new(kind):
    device, history = Device(kind, budget=0), text(300, 0)
    [job], _ = device.answer(history, generated=200)
    [job], computed = device.answer(job.tokens + text(20, 1), generated=200)
    assert computed == 1 + 20 + 199
    for turn in range(2, 6):  # the template takes back four tokens of the prompt, and the reply's reasoning
        history = job.tokens[:-204] + text(50, turn)
        [job], computed = device.answer(history, generated=200)
        assert computed - 199 == 50 + (0 if kind == "full" else REPLY_MARGIN - 4)


@each_kind
@pytest.mark.parametrize("step_tokens", [100, 5000])
def test_requests_that_arrive_together_compute_a_common_prefix_once(kind, step_tokens):
    device = Device(kind, step_tokens)
    prompts = [text(500, index % 2) + text(30, 2 + index) for index in range(10)]
    jobs, computed = device.answer(*prompts)
    assert (computed, [job.reused for job in jobs]) == (2 * 500 + 10 * 32, [0, 0] + [500] * 8)


@each_kind
def test_a_prefix_that_comes_again_is_computed_at_most_twice(kind):
    device = Device(kind)
    counts = [device.answer(text(300, 0) + text(400, turn), generated=1)[1] for turn in range(1, 5)]
    assert counts == [700, 400 if kind == "full" else 700, 400, 400]


@each_kind
def test_a_batch_keeps_its_common_prefix_on_the_smallest_budget(kind):
    device = Device(kind, step_tokens=300, budget=0)
    device.scheduler = Scheduler(device.cache, 300, max_sequences=8)
    _, computed = device.answer(*([*text(200, 0), index, *text(19, 1)] for index in range(40)))
    assert computed == 200 + 40 * 22


def test_old_prefixes_are_forgotten_once_the_budget_is_spent():
    device = Device("full", budget=40 * PAGE_BYTES)
    for seed in range(30):
        device.answer(text(300, seed))
    assert device.cache.full.size <= 60
    assert [device.answer(text(300, seed))[1] for seed in (25, 0)] == [3, 302]


@pytest.mark.parametrize("shares", [True, False])
def test_a_window_holds_a_bounded_number_of_pages(shares):
    device, job = Device("windowed"), Job(text(1500, 0), 1900, shares)
    device.scheduler.add(job)
    bound = window_pages_for([1900], WINDOW, 100)
    while plan := device.scheduler.plan():
        assert sum(map(bool, device.cache.windowed.holders)) <= bound * (1 + shares)
        device.scheduler.advance(job, plan[job])
        job.tokens += [1] * (plan[job].logits and len(job.tokens) < 1900)
    assert cache_bytes(KINDS["windowed"], 1900, 100) == (30 + bound) * PAGE_BYTES < 40 * PAGE_BYTES


def test_jobs_go_on_after_a_restart_with_a_full_cache():
    device = Device("full", most_pages=3)
    for seed in range(2):
        device.scheduler.add(Job(text(70, seed), 75, False))
    device.step()
    assert len(device.scheduler.waiting) == 1
    device.scheduler.restart()
    assert device.step()


def test_a_job_that_cannot_fit_alone_is_named():
    device = Device("full")
    device.cache.most_tokens = 128
    device.scheduler.add(job := Job(text(129, 0), 200, False))
    with pytest.raises(NoRoomError) as refusal:
        device.step()
    assert refusal.value.job is job and "limited to 128 tokens" in str(refusal.value.cause)


def test_feeds_are_cut_to_fill_steps():
    cache = Device("full").cache
    feeds = [Feed(cache.hold(), [1, 2, 3], 2), Feed(cache.hold(), [], 0), Feed(cache.hold(), [6, 7], 1)]
    assert [[span[:4] for span in step] for step in chunked(feeds, 2)] == [
        [([1, 2], 0, [0], 1)],
        [([3], 2, [0], 1), ([6], 0, [1], 0)],
        [([7], 1, [1], 1)],
    ]
