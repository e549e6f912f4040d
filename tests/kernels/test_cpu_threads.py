import _thread
import threading
import time
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from puna.errors import PunaError
from puna.kernels.cpu.attention_plan import MOST_PARTS, most_tasks, plan
from puna.kernels.cpu.backend import CpuBackend
from puna.kernels.cpu.builder import Integers, Value
from puna.kernels.cpu.compiler import Compiler
from puna.kernels.cpu.isa import ISAS
from puna.kernels.cpu.pool import Call, Pool, Program
from puna.kernels.step import PAGE_TOKENS, Span, StepShape
from tests.kernels.harness import Stage, same_bits
from tests.kernels.oracle import random_rows, random_tensor
from tests.kernels.test_attention import Layer, geometry
from tests.kernels.test_matmul import make


def follow(b, isa, *, item: Value, out: Integers, x: Integers, size: Value):
    """Adds, so that an item run twice shows; reads another item's cell, so that a stage begun early does."""
    out[item] += x[(item * 7 + 3) % size] + 1


@pytest.fixture
def compiler():
    return Compiler(ISAS["generic"])


@pytest.fixture(params=[1, 2, 16])
def pool(request, compiler):
    pool = Pool(compiler, request.param)
    yield pool
    pool.close()


def chain(compiler, cells):
    """Each row of `cells` becomes the row before plus one. Every stage has two calls, and an empty sequel."""
    kernel, size, stages = compiler.kernel(follow), cells.shape[1], []
    for x, out in pairwise(cells):
        first, second = ({"out": part, "x": x, "size": size} for part in (out, out[5:]))
        stages += [[Call(kernel, 5, first), Call(kernel, size - 5, second)]]
        stages += [[Call(kernel, 9, first, times=np.zeros(1, np.int64))]]
    return Program(stages)


@pytest.mark.parametrize("stages_at_once", [1, 7, 1024])
def test_each_item_runs_once_and_after_the_stage_before(compiler, pool, stages_at_once):
    cells = np.zeros((200, 37), np.int64)
    program = chain(compiler, cells)
    for _ in range(30):
        cells[:] = 0
        pool.run(program, stages_at_once)
        assert (cells == np.arange(200)[:, None]).all()


def test_the_calls_of_a_stage_agree_on_each_threads_scratch():
    with closing(CpuBackend(threads=3)) as backend:
        stage = Stage(backend, 17)
        matrix = backend.load_matrix([random_tensor(name, 16, 512) for name in ("Q4_K", "Q8_0", "F16")])
        stage.ops.project(stage.empty(48), stage.empty(512), None, matrix)
        calls = stage.ops._stages[-1]
    assert len({call.kernel for call in calls}) == 3
    assert len({call.arguments["scratch"].strides for call in calls}) == 1


def cpu_seconds_in_a_nap():
    before = time.process_time()
    time.sleep(0.05)
    return time.process_time() - before


def test_idle_workers_sleep_and_wake(compiler, pool):
    cells = np.zeros((50, 37), np.int64)
    program = chain(compiler, cells)
    for _ in range(2):
        cells[:] = 0
        pool.run(program)
        assert (cells[-1] == 49).all()
        assert any(cpu_seconds_in_a_nap() < 0.002 for _ in range(1000))


def test_an_interrupt_leaves_the_pool_usable(compiler, pool):
    cells = np.zeros((200, 37), np.int64)
    program = chain(compiler, cells)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.02, _thread.interrupt_main).start()
        while True:
            pool.run(program, stages_at_once=1)
    cells[:] = 0
    pool.run(program)
    assert (cells == np.arange(200)[:, None]).all()


def test_closing_ends_the_threads():
    before = set(threading.enumerate())
    backend = CpuBackend(threads=4)
    workers = set(threading.enumerate()) - before
    backend.close()
    backend.close()
    assert len(workers) == 3
    assert not any(worker.is_alive() for worker in workers)


def test_no_threads_is_refused():
    with pytest.raises(PunaError, match="at least 1, not 0"):
        CpuBackend(threads=0)


def test_the_number_of_threads_changes_no_bit():
    results = []
    for threads in 1, 5:
        backend = CpuBackend(threads, poison=True)
        layer = Layer(backend, geometry(9, 3, 64))
        outputs = [layer.check(a=1100), layer.check(a=1)]
        outputs += [make(backend, "gated", "Q4_K", 400, 512, n).run(random_rows(n, 512)) for n in (1, 300)]
        results.append(outputs)
        backend.close()
    assert all(map(same_bits, *results))


@pytest.mark.parametrize("share", [1, 3, 8, 128])
def test_a_plan_covers_each_query_and_page_once(share):
    rng = np.random.default_rng(share)
    for _ in range(40):
        step = []
        for _ in range(rng.integers(1, 40)):
            count, start = rng.choice([1, 1, 1, 5, 70]), int(rng.choice([0, 63, 700, 9000]))
            step.append(Span([0] * count, start, range((start + count) // PAGE_TOKENS + 1), 1))
        tasks, merges = plan(step, share)
        assert len(tasks) <= most_tasks(StepShape.of(step), share)
        slots = [task.part for task in tasks if task.parts > 1]
        assert sorted(slots) == [merge.part + i for merge in merges for i in range(merge.parts)]
        assert len(set(slots)) == len(slots) and max(slots, default=0) < MOST_PARTS
        positions = [span.start + i for span in step for i in range(len(span.tokens))]
        seen = [[] for _ in positions]
        for task in tasks:
            for token in range(task.token, task.token + task.tokens):
                seen[token] += range(task.first_page, min(task.end_page, positions[token] // PAGE_TOKENS + 1))
        assert [sorted(pages) for pages in seen] == [list(range(p // PAGE_TOKENS + 1)) for p in positions]


def test_one_long_sequence_is_split_evenly():
    tasks, [merge] = plan([Span([0], 32767, range(512), 1), Span([0], 9, [512], 1)], share=4)
    lengths = [task.end_page - task.first_page for task in tasks if task.token == 0]
    assert merge.parts == len(lengths) >= 16
    assert max(lengths) - min(lengths) <= 1
