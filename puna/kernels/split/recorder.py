"""Gives each operation to the device that has its matrix, and hands over the rows that it needs.

The two records are cut into parts that take turns. The main device copies rows to and from memory that both
can reach, as the last and the first thing in its parts. It never waits for the host, so an error or Ctrl-C
there leaves it idle. And each of its parts starts afresh: no kernel overlaps a hand-over.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from puna.kernels.backend import Backend, Record
from puna.kernels.draws import Sampled
from puna.kernels.operands import PLAIN, Epilogue, Experts, Matrix, Norm, Rows
from puna.kernels.rounding import round_up
from puna.kernels.split.link import Hosted, Link
from puna.kernels.step import Span, StepShape

MOST_HOST_ROWS = 32
"""With more rows, sending a matrix to the GPU is quicker than multiplying by it on the CPU."""
LEAST_EXPERT_ROWS = 8
"""Experts are sent only if each has this many rows on average, since the CPU reads just those in use."""

Operand = TypeVar("Operand", Norm, Epilogue, Experts)


class Unhurried:
    """Tokens with which no step should be run ahead: queueing it would keep the host busy until its end."""

    queued = False

    def __init__(self, sampled: Sampled) -> None:
        self._sampled = sampled

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampled, name)


class Handovers:
    """The devices, and the host's memory that all records share."""

    def __init__(self, main: Backend, host: Backend, link: Link) -> None:
        self.main, self.host, self.link = main, host, link
        self._mirrors: dict[tuple[int, int, int], tuple[Rows, Rows]] = {}
        self._constants: dict[int, tuple[Rows, Rows]] = {}

    def mirror(self, ordinal: int, count: int, width: int) -> tuple[Rows, Rows]:
        if (key := (ordinal, count, width)) not in self._mirrors:
            self._mirrors[key] = self.link.mirror(count, width)
        return self._mirrors[key]

    def hosted(self, operand: Operand) -> Operand:
        """With the host's copy of each matrix, and of each row of weights."""
        fields = vars(operand).items()
        changes: dict[str, Any] = {name: self._constant(v) for name, v in fields if isinstance(v, Rows)}
        return replace(operand, **changes, **{name: v.matrix for name, v in fields if isinstance(v, Hosted)})

    def clear(self) -> None:
        self._mirrors.clear()
        self._constants.clear()

    def _constant(self, rows: Rows) -> Rows:
        if id(rows) not in self._constants:
            copy = self.host.rows(rows.count, rows.width)
            self.host.write(copy, self.main.read(rows))
            self._constants[id(rows)] = rows, copy
        return self._constants[id(rows)][1]


@dataclass
class _Lent:
    """Rows that the host is working on."""

    rows: Rows
    shared: Rows
    on_host: Rows
    changed: bool = False


@dataclass(frozen=True)
class SplitRecord:
    main: Record
    host: Record
    link: Link
    wait: Callable[[], None]
    turns: Sequence[Sequence[Hosted] | None]
    """After each of the main device's parts but the last: matrices to stream, or None for a host's part."""

    def replay(self, step: Sequence[Span], feed: Sampled | None = None) -> None:
        main, host = self.main.parts(step, feed), self.host.parts(step, feed)
        arrivals = self.link.send([turn for turn in self.turns if turn])
        if any(self.turns):
            next(arrivals)
        next(main)
        for turn in self.turns:
            if turn:
                next(arrivals)
            else:
                self.wait()
                next(host)
            next(main)

    def parts(self, step: Sequence[Span], feed: Sampled | None = None) -> Iterator[None]:
        self.replay(step, feed)
        yield


class SplitRecorder:
    """Operations without a matrix are the main device's."""

    def __init__(self, devices: Handovers, room: StepShape) -> None:
        self._devices, self._room = devices, room
        self._main, self._host = devices.main.recorder(room), devices.host.recorder(room)
        self._lent: list[_Lent] = []
        self._turns: list[Sequence[Hosted] | None] = []
        self._selected = False

    def __getattr__(self, name: str) -> Callable[..., None]:
        def operation(*arguments: Any, **keywords: Any) -> None:
            self._take_back()
            getattr(self._main, name)(*arguments, **keywords)

        return operation

    def embed(self, out: Rows, table: Matrix, by_position: bool = False) -> None:
        if isinstance(table, Hosted):
            self._host.embed(self._lend(out, reads_out=False)[0], table.matrix, by_position)
        else:
            self._take_back()
            self._main.embed(out, table, by_position)

    def project(
        self, out: Rows, x: Rows, norm: Norm | None, matrix: Matrix, epilogue: Epilogue = PLAIN
    ) -> None:
        if ready := self._on_main([matrix], out.count > MOST_HOST_ROWS):
            self._main.project(out, x, norm, ready[0], epilogue)
        else:
            (out, x), hosted = self._lend(out, x, reads_out=False), self._devices.hosted
            self._host.project(out, x, hosted(norm) if norm else None, matrix.matrix, hosted(epilogue))

    def accumulate(self, out: Rows, x: Rows, matrix: Matrix, epilogue: Epilogue = PLAIN) -> None:
        if ready := self._on_main([matrix], out.count > MOST_HOST_ROWS):
            self._main.accumulate(out, x, ready[0], epilogue)
        else:
            out, x = self._lend(out, x)
            self._host.accumulate(out, x, matrix.matrix, self._devices.hosted(epilogue))

    def consult(self, out: Rows, x: Rows, norm: Norm, scores: Rows, experts: Experts) -> None:
        busy = out.count > MOST_HOST_ROWS and out.count * experts.used >= LEAST_EXPERT_ROWS * experts.count
        if ready := self._on_main([experts.gate_up, experts.down], busy):
            self._main.consult(out, x, norm, scores, replace(experts, gate_up=ready[0], down=ready[1]))
        else:
            (out, x, scores), hosted = self._lend(out, x, scores), self._devices.hosted
            self._host.consult(out, x, hosted(norm), scores, hosted(experts))

    def select(self, out: Rows, x: Rows) -> None:
        self._take_back()
        self._main.select(out, x)
        if not self._selected:  # the host too must know which rows count from here on
            rows = self._devices.host.rows
            self._host.select(rows(out.count, 16), rows(x.count, 16))
        self._selected = True

    def finish(self) -> SplitRecord:
        self._take_back()
        main, link = self._devices.main, self._devices.link
        return SplitRecord(self._main.finish(), self._host.finish(), link, main.synchronize, self._turns)

    def _on_main(self, matrices: list[Matrix], worth_streaming: bool) -> list[Matrix]:
        """The matrices as the main device will have them, or none if the host is to multiply by them."""
        if not isinstance(matrices[0], Hosted):
            self._take_back()
            return matrices
        streamed = [self._devices.link.streamed(matrix) for matrix in matrices if worth_streaming]
        if not streamed or any(matrix is None for matrix in streamed):
            return []
        self._take_back()
        self._main.pause()
        self._turns.append(matrices)
        return streamed

    def _lend(self, out: Rows, *inputs: Rows, reads_out: bool = True) -> list[Rows]:
        """The host's views of `out` and of the inputs."""
        wanted = [rows.first(out.count) for rows in (*inputs, out)]
        if any(_overlap(lent.rows, rows) for lent in self._lent for rows in wanted):
            self._take_back()
        found = []
        for rows in wanted:
            lent = next((lent for lent in self._lent if _same(lent.rows, rows)), None)
            if lent is None:
                lent = _Lent(rows, *self._devices.mirror(len(self._lent), rows.count, rows.width))
                self._lent.append(lent)
                if reads_out or rows is not wanted[-1]:
                    self._copy(lent.shared, rows)
            found.append(lent)
        found[-1].changed = True
        return [lent.on_host for lent in (found[-1], *found[:-1])]

    def _take_back(self) -> None:
        if self._lent:
            self._main.pause()
            self._host.pause()
            self._turns.append(None)
        for lent in self._lent:
            if lent.changed:
                self._copy(lent.rows, lent.shared)
        self._lent = []

    def _copy(self, to: Rows, source: Rows) -> None:
        width = round_up(source.width, 4)
        self._main.blend(replace(to, width=width), replace(source, width=width))


def _same(one: Rows, other: Rows) -> bool:
    return one.memory is other.memory and (one.count, one.width) == (other.count, other.width)


def _overlap(one: Rows, other: Rows) -> bool:
    """They may be different views of one buffer."""
    roots = [rows.memory if rows.memory.base is None else rows.memory.base for rows in (one, other)]
    return roots[0] is roots[1] and not _same(one, other)
