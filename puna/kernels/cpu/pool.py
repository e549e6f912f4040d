"""Persistent threads, and the programs that they run.

A program is a list of stages, a stage a few independent kernel calls, and a call a number of items.
Threads claim items one at a time, and whichever finishes a stage's last item opens the next stage. So nobody
waits for a thread that is slow, asleep or descheduled, unless it is in the middle of an item.
"""

import ctypes
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.kernels.cpu.builder import I32, I64, Builder, Integers, Pointer, Value
from puna.kernels.cpu.compiler import Argument, Compiler, Kernel
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import aligned

# The words of one call in a program's table.
_KERNEL, _ITEMS, _TIMES, _ENDS_STAGE, _ARGUMENTS = range(5)
_CALL_WORDS = 24

# The words of the pool's state. Those that different threads write lie 128 bytes apart.
_UNCLAIMED, _STAGE, _STAGE_ITEMS = 0, 1, 2
_UNFINISHED, _NEXT, _END = 16, 17, 18
_RUNNING, _TABLE, _YIELD, _LOOKS = 32, 33, 34, 35
_STATE_WORDS = 48

_SPINS = 4000
"""Looks for work, about 0.1 ms of them, before a thread starts to yield its core between looks."""
_PATIENCE = 8000
"""Looks before an idle worker sleeps: a millisecond or two, which outlasts the Python between two tokens."""
_LONG_PATIENCE = 100_000
"""The same where a GPU takes turns with the pool. It outlasts the GPU's share of a token."""

_ONCE = np.ones(1, np.int64)
_ONCE.flags.writeable = False


class Call(NamedTuple):
    kernel: Kernel
    items: int
    arguments: dict[str, Argument]
    times: NDArray[np.int64] = _ONCE
    """Holds a factor on `items`, which may change from one run to the next."""


class Program:
    def __init__(self, stages: Sequence[Sequence[Call]]) -> None:
        self._stages = stages  # keeps alive the arrays whose addresses are in the table
        self.starts = [0]
        """Where each stage starts in the table, in words, and where the last ends."""
        words: list[int] = []
        for stage in stages:
            for call in stage:
                row = [call.kernel.address, call.items, call.times.ctypes.data, call is stage[-1]]
                row += call.kernel.words(call.arguments)
                assert len(row) <= _CALL_WORDS
                words += row + [0] * (_CALL_WORDS - len(row))
            self.starts.append(len(words))
        self._table = np.array(words, np.int64)
        self.address = self._table.ctypes.data


def _acquire(word: Pointer) -> Value:
    return Value(word.b, I64, word.b.ir.load_atomic(word.llvm, "acquire", 8, typ=I64.llvm))


def _release(word: Pointer, value: Value) -> None:
    word.b.ir.atomic_rmw("xchg", word.llvm, value.llvm, "release")


def _count_down(word: Pointer) -> Value:
    """Subtract one, and give what was there before."""
    return Value(word.b, I64, word.b.ir.atomic_rmw("sub", word.llvm, I64.llvm(1), "acq_rel"))


def _items(call: Pointer) -> Value:
    return call[_ITEMS] * call.b.pointer(call[_TIMES], I64)[0]


def _open_next_stage(b: Builder, state: Pointer) -> None:
    table, items = b.pointer(state[_TABLE], I64), b.variable(b.index(0))
    with b.repeat(lambda: items.load().equals(0) & (state[_NEXT] < state[_END])):
        state[_STAGE] = state[_NEXT]
        ended = b.variable(b.index(0))
        with b.repeat(lambda: ended.load().equals(0)):
            call = table + state[_NEXT]
            items.store(items.load() + _items(call))
            ended.store(call[_ENDS_STAGE])
            state[_NEXT] += _CALL_WORDS
    state[_STAGE_ITEMS] = state[_UNFINISHED] = items.load()
    with b.when(items.load() > 0):
        _release(state + _UNCLAIMED, items.load())
        for word in range(0, 2 * _CALL_WORDS, 8):
            (table + state[_NEXT] + word).prefetch()
    with b.when(items.load().equals(0)):
        _release(state + _RUNNING, b.index(0))


def _run_item(b: Builder, state: Pointer, number: Value, thread: Value) -> None:
    table = b.pointer(state[_TABLE], I64)
    at, item = b.variable(state[_STAGE]), b.variable(number)
    with b.repeat(lambda: item.load() > _items(table + at.load()) - 1):
        item.store(item.load() - _items(table + at.load()))
        at.store(at.load() + _CALL_WORDS)
    call = table + at.load()
    b.call(call[_KERNEL], None, call + _ARGUMENTS, item.load(), thread)


def work(b: Builder, isa: Isa, *, state: Integers, thread: Value) -> None:
    """Run items. Thread 0 starts the program and returns at its end; the others return when long idle."""
    with b.when(thread.equals(0)):
        _release(state + _RUNNING, b.index(1))
        _open_next_stage(b, state)
    patience = (thread > 0).select(state[_LOOKS], 0)
    looks = b.variable(b.index(0))
    with b.repeat(lambda: (looks.load() < patience) | (_acquire(state + _RUNNING) > 0)):
        looks.store(looks.load() + 1)
        with b.repeat(lambda: _acquire(state + _UNCLAIMED) > 0):
            # Losers of a race take the count below zero, which the next stage overwrites.
            unclaimed = _count_down(state + _UNCLAIMED)
            with b.when(unclaimed > 0):
                _run_item(b, state, state[_STAGE_ITEMS] - unclaimed, thread)
                with b.when(_count_down(state + _UNFINISHED).equals(1)):
                    _open_next_stage(b, state)
            looks.store(b.index(0))
        if "avx2" in isa.features:
            b.call("llvm.x86.sse2.pause", None)
        with b.when(looks.load() > _SPINS):
            b.call(state[_YIELD], I32)


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Pool:
    """The caller of `run` is one of the threads."""

    def __init__(self, compiler: Compiler, threads: int, patient: bool = False) -> None:
        self.threads = threads
        self._compiler = compiler  # keeps the workers' code loaded
        self._state = aligned(8 * _STATE_WORDS).view(np.int64)
        self._state[:] = 0
        self._state[_YIELD] = _yield_address()
        self._state[_LOOKS] = _LONG_PATIENCE if patient else _PATIENCE
        self._arguments = ctypes.pointer(ctypes.c_int64(self._state.ctypes.data))
        self._work = compiler.kernel(work).function
        self._one_caller = threading.Lock()
        self._closed = False
        self._gates = [threading.Lock() for _ in range(1, threads)]
        self._workers = [
            threading.Thread(target=self._serve, args=(thread,), name=f"puna-cpu-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        for worker in self._workers:
            worker.start()

    def _serve(self, thread: int) -> None:
        while self._gates[thread - 1].acquire() and not self._closed:
            self._work(self._arguments, 0, thread)

    def _wake(self) -> None:
        """A worker that is awake already passes its gate once more, so no call is missed."""
        for gate in self._gates:
            if gate.locked():
                gate.release()

    def run(self, program: Program, stages_at_once: int = 1024) -> None:
        """Python regains control, and so can raise KeyboardInterrupt, after each `stages_at_once`."""
        state, starts = self._state, program.starts
        with self._one_caller:
            state[_TABLE] = program.address
            for first in range(0, len(starts) - 1, stages_at_once):
                state[_NEXT] = starts[first]
                state[_END] = starts[min(first + stages_at_once, len(starts) - 1)]
                self._wake()
                self._work(self._arguments, 0, 0)

    def close(self) -> None:
        with self._one_caller:
            self._closed = True
            self._wake()
        for worker in self._workers:
            worker.join()
