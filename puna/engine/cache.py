"""The cache's memory: a group of layers for full attention, one for windows and one for recurrent state."""

from collections.abc import Callable, Sequence

from puna.engine.hold import Hold, window_pages_for
from puna.engine.pages import Pool, pages_for
from puna.engine.prefixes import Prefixes
from puna.errors import OutOfMemoryError
from puna.kernels.backend import Backend
from puna.kernels.operands import Memory
from puna.kernels.step import PAGE_TOKENS
from puna.models.architectures.architecture import Cache as LayerCache
from puna.models.loader import require_memory

SPARE_PAGES = 8
"""The least that a group of pages grows beyond the need, since growing means recording again."""


def cache_bytes(layers: Sequence[LayerCache], tokens: int, step_tokens: int = 512) -> int:
    """What one sequence of this length holds at most."""
    window = max((layer.window for layer in layers), default=0)
    units = {"full": pages_for(tokens), "windowed": window_pages_for([tokens], window, step_tokens)}
    return sum(layer.bytes * units.get(layer.kind, 1) for layer in layers)


class Group(Pool):
    """Layers that number their pages, or their slots, alike."""

    def __init__(self, layers: Sequence[LayerCache], kind: str) -> None:
        super().__init__()
        self.layers = {index: layer.bytes for index, layer in enumerate(layers) if layer.kind == kind}
        self.unit_bytes = sum(self.layers.values())


class Cache:
    """It starts empty and grows with the need. Sequences use it through a `Hold`."""

    def __init__(
        self, layers: Sequence[LayerCache], backend: Backend, before_growing: Callable[[], None]
    ) -> None:
        self._backend, self._before_growing = backend, before_growing
        self.full, self.windowed, self.recurrent = self._groups = [
            Group(layers, kind) for kind in ("full", "windowed", "recurrent")
        ]
        self.window = max((layer.window for layer in layers), default=0)
        self.memories: list[Memory] = [None] * len(layers)
        self._sizes = [0] * len(layers)
        self.holds: set[Hold] = set()
        self.prefixes = Prefixes()
        self.budget = backend.free_bytes() // (8 if backend.name == "CPU" else 2)
        """Below this many bytes, the cache grows rather than forget a prefix."""
        self.headroom = 0
        """Bytes that it leaves free."""
        self.most_tokens: int | None = None

    @property
    def held(self) -> int:
        """The pages of sequences in progress."""
        return len({page for hold in self.holds.difference(self.prefixes) for page in hold.pages})

    @property
    def byte_count(self) -> int:
        return sum(group.size * group.unit_bytes for group in self._groups)

    def hold(self) -> Hold:
        return Hold(self)

    def provide(self, lengths: Sequence[int], step_tokens: int, shared: int = 0) -> None:
        """Grow now for new sequences of these lengths, which fork from one of `shared` tokens."""
        common = shared // PAGE_TOKENS
        self.make_room(self.full, pages_for(shared) + sum(pages_for(length) - common for length in lengths))
        if self.window:
            self.make_room(self.windowed, window_pages_for([shared, *lengths], self.window, step_tokens))
        if self.recurrent.layers:
            self.make_room(self.recurrent, len(lengths) + bool(shared))

    def take(self, group: Group, count: int) -> list[int]:
        self.make_room(group, count)
        return group.take(count)

    def make_room(self, group: Group, count: int) -> None:
        while (shortage := count - len(group.free)) > 0:
            affordable = self.byte_count + shortage * group.unit_bytes <= self.budget
            if not affordable and self.prefixes.forget_oldest(sparing=True):
                continue
            try:
                self._grow(group, group.size + shortage)
            except OutOfMemoryError:
                if not (self.prefixes.forget_oldest(sparing=True) or self.prefixes.forget_oldest()):
                    raise

    def copy(self, group: Group, to: int, source: int) -> None:
        for index, size in group.layers.items():
            self._backend.copy(self.memories[index], to * size, source * size, size)

    def _grow(self, group: Group, need: int) -> None:
        spare = max(0 if group is self.recurrent else SPARE_PAGES, group.size * 3 // 2 - need)
        while True:
            try:
                return self._resize(group, need + spare, spare)
            except OutOfMemoryError:
                if not spare:
                    raise
                spare //= 2

    def _resize(self, group: Group, size: int, spare: int) -> None:
        """Spare units take at most half of the memory that the need leaves."""
        remedy = "use fewer tokens or a smaller model, or give -c so that room is left at load"
        purpose = f"a cache of {size * PAGE_TOKENS:,} tokens"
        if group is self.recurrent:
            purpose = f"{size} recurrent states"
        if group is self.full and self.most_tokens is not None and size > pages_for(self.most_tokens):
            raise OutOfMemoryError(f"the cache is limited to {self.most_tokens:,} tokens; use fewer")
        # An attempt that failed part of the way has left some layers larger.
        if short := {i: size * unit for i, unit in group.layers.items() if self._sizes[i] < size * unit}:
            more = sum(byte_count - self._sizes[index] for index, byte_count in short.items())
            copied = max(self._sizes[index] for index in short)  # a layer's old pages exist beside the new
            left = self.headroom + spare * group.unit_bytes
            require_memory(self._backend, more + copied + left, purpose, remedy)
            self._before_growing()
        for index, byte_count in short.items():
            self.memories[index] = self._backend.grow(self.memories[index], byte_count)
            self._sizes[index] = byte_count
        group.extend(size)
