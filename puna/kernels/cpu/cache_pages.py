"""One KV head's keys and values in a page of the cache: their layout, and the products that read them.

Keys lie as [head_size][position] and values as [position][head_size], so that both products broadcast a
scalar against a contiguous vector. A scaled type's codes are followed by f16 scales as [group][position]. The
inner loops never see those: a key's scale multiplies its group's sum, and a value's multiplies its weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

from puna.kernels.cpu import cache_codes
from puna.kernels.cpu.builder import F32, I8, I16, Builder, Index, Pointer, Value
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import LINE_BYTES
from puna.kernels.formats.cache import CacheType, scale_group
from puna.kernels.step import PAGE_TOKENS


@dataclass(frozen=True)
class _Sheet:
    """What keys and values have in common."""

    b: Builder
    isa: Isa
    kind: CacheType
    size: int
    start: Pointer

    @property
    def _group(self) -> int:
        """Elements with one scale. Without scales, the head is one group."""
        return scale_group(self.size) if self.kind.peak else self.size

    @property
    def _per_cell(self) -> int:
        return cache_codes.codes_per_cell(self.kind)

    @property
    def _cells(self) -> Pointer:
        return self.start.view(cache_codes.cell(self.kind))

    def _scales(self, element: Value) -> Pointer:
        """By position, for the group of `element`."""
        scales = self.start.view(I8) + PAGE_TOKENS * self.size * self.kind.bits // 8
        return scales.view(I16) + element // self._group * PAGE_TOKENS

    def prefetch(self, first_line: Value, lines: int) -> None:
        for line in range(lines):
            (self.start.view(I8) + (first_line + line) * LINE_BYTES).prefetch()

    def write(self, slot: Value, read: Callable[[Value, int], Value]) -> None:
        """Fill one position with the floats that `read(first, count)` gives. No other shares its bytes."""
        count = self._group if self.kind.peak else self.isa.lanes
        with self.b.loop(0, self.size, count) as at:
            x, scale = read(at, count), None
            if self.kind.peak:
                self._scales(at)[slot] = scale = cache_codes.choose_scale(self.isa, self.kind, x)
            self._place(slot, at, cache_codes.encode(self.isa, self.kind, x, scale))

    def _place(self, slot: Value, element: Value, cells: Value) -> None:
        raise NotImplementedError


class _Tile:
    """Sums in registers, for some rows by `span` columns. Filling them prefetches as much of `upcoming`."""

    def __init__(self, rows: int, width: int, upcoming: _Sheet) -> None:
        b, isa = upcoming.b, upcoming.isa
        most = min(4, (isa.registers - 2) // (rows + 1))
        self.span = max(n for n in range(1, most + 1) if width % (n * isa.lanes) == 0) * isa.lanes
        self.starts = range(0, self.span, isa.lanes)
        self._zero = b.constant(F32[isa.lanes], 0.0)
        self._sums = [[b.variable(self._zero) for _ in self.starts] for _ in range(rows)]
        self._step_bytes = ceil(self.span * upcoming.kind.head_bytes(upcoming.size) / upcoming.size)
        self._upcoming, self._fetched = upcoming.start.view(I8), b.variable(b.index(0))

    def begin(self, rows: Sequence[Pointer] = ()) -> None:
        """From these sums, or else from zero."""
        for index, slots in enumerate(self._sums):
            for at, slot in zip(self.starts, slots, strict=True):
                slot.store((rows[index] + at).load(self.starts.step) if rows else self._zero)

    def add(self, factors: Sequence[Pointer], vectors: Sequence[Value]) -> None:
        """The outer product of a factor for each row and the span's vectors."""
        for at in range(0, self._step_bytes, LINE_BYTES):
            (self._upcoming + self._fetched.load() + at).prefetch()
        self._fetched.store(self._fetched.load() + self._step_bytes)
        for factor, slots in zip(factors, self._sums, strict=True):
            for vector, slot in zip(vectors, slots, strict=True):
                slot.store(vector.fma(factor.load(), slot.load()))

    def store(self, rows: Sequence[Pointer]) -> None:
        for row, slots in zip(rows, self._sums, strict=True):
            for at, slot in zip(self.starts, slots, strict=True):
                row[at] = slot.load()

    def add_scaled_to(self, rows: Sequence[Pointer], scales: Sequence[Value]) -> None:
        for row, slots in zip(rows, self._sums, strict=True):
            for at, slot, scale in zip(self.starts, slots, scales, strict=True):
                row[at] = slot.load().fma(scale, (row + at).load(self.starts.step))


def _each(rows: Sequence[Pointer], offset: Index) -> list[Pointer]:
    return [row + offset for row in rows]


class Keys(_Sheet):
    def _row(self, row: Value) -> Pointer:
        return self._cells + row * PAGE_TOKENS

    def _place(self, slot: Value, element: Value, cells: Value) -> None:
        for lane in range(cells.type.lanes):
            self._row(element // self._per_cell + lane)[slot] = cells.lane(lane)

    def score(
        self, out: Sequence[Pointer], queries: Sequence[Pointer], first: Value, end: Value, upcoming: "Values"
    ) -> None:
        """out[row][p] = queries[row] . key p, for at least the positions from `first` up to `end`."""
        b, isa, kind = self.b, self.isa, self.kind
        tile = _Tile(len(out), PAGE_TOKENS, upcoming)

        def sum_group(slot: Value, group: Value) -> None:
            tile.begin()
            with b.loop(group // self._per_cell, (group + self._group) // self._per_cell) as row:
                for index in range(self._per_cell):
                    vectors = cache_codes.decode(isa, kind, self._row(row) + slot, tile.span, index)
                    tile.add(_each(queries, row * self._per_cell + index), vectors)

        with b.loop(first // tile.span * tile.span, end, tile.span) as slot:
            if kind.peak:
                tile.begin()
                tile.store(_each(out, slot))
                with b.loop(0, self.size, self._group) as group:
                    sum_group(slot, group)
                    halves = [self._scales(group) + slot + at for at in tile.starts]
                    scales = [cache_codes.load_scales(isa, kind, start) for start in halves]
                    tile.add_scaled_to(_each(out, slot), scales)
            else:
                sum_group(slot, b.index(0))
                tile.store(_each(out, slot))


class Values(_Sheet):
    def _at(self, slot: Value, element: Value) -> Pointer:
        return self._cells + slot * (self.size // self._per_cell) + element // self._per_cell

    def _place(self, slot: Value, element: Value, cells: Value) -> None:
        self._at(slot, element).store(cells)

    def weigh(
        self, out: Sequence[Pointer], weights: Sequence[Pointer], first: Value, end: Value, upcoming: Keys
    ) -> None:
        """out[row] += weights[row][p] * value p, over the positions from `first` up to `end`."""
        b, tile = self.b, _Tile(len(out), self._group, upcoming)
        with b.loop(0, self.size, self._group) as group:
            factors = self._scaled(weights, group) if self.kind.peak else weights
            with b.loop(group, group + self._group, tile.span) as element:
                tile.begin(_each(out, element))
                with b.loop(first, end) as slot:
                    vectors = cache_codes.decode_run(self.isa, self.kind, self._at(slot, element), tile.span)
                    tile.add(_each(factors, slot), vectors)
                tile.store(_each(out, element))

    def _scaled(self, weights: Sequence[Pointer], group: Value) -> list[Pointer]:
        room = self.b.array(F32, len(weights) * PAGE_TOKENS)
        scaled = [room + row * PAGE_TOKENS for row in range(len(weights))]
        with self.b.loop(0, PAGE_TOKENS, self.isa.lanes) as slot:
            scales = cache_codes.load_scales(self.isa, self.kind, self._scales(group) + slot)
            for target, source in zip(scaled, weights, strict=True):
                target[slot] = (source + slot).load(self.isa.lanes) * scales
        return scaled
