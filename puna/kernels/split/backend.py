"""Two devices as one `Backend`. The main one has the activations and the cache, the host some matrices."""

from collections.abc import Sequence
from typing import Any

from puna.kernels.backend import Backend
from puna.kernels.draws import Draw, Sampled
from puna.kernels.formats import Tensor
from puna.kernels.operands import Rows
from puna.kernels.split.link import Hosted, Link
from puna.kernels.split.recorder import Handovers, SplitRecorder, Unhurried
from puna.kernels.step import StepShape


class SplitBackend:
    """Whatever is not defined here is the main device's."""

    def __init__(self, main: Backend, host: Backend, link: Link) -> None:
        self.main, self.host, self._link = main, host, link
        self._handovers = Handovers(main, host, link)
        self._streamable: list[Hosted] = []
        self.hosting: Backend = _Hosting(self, self._streamable)
        """Loads matrices for the host."""
        self.hosting_tables: Backend = _Hosting(self, [])
        """Likewise those that are never streamed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.main, name)

    def prepare_streaming(self) -> bool:
        """Once all weights are loaded. False if the main device has no room for it."""
        return not self._streamable or self._link.reserve(self._streamable)

    def recorder(self, room: StepShape) -> SplitRecorder:
        return SplitRecorder(self._handovers, room)

    def sample(self, logits: Rows, draws: Sequence[Draw]) -> Sampled:
        return Unhurried(self.main.sample(logits, draws))

    def close(self) -> None:
        self.main.synchronize()
        self._link.close()
        self._streamable.clear()
        self._handovers.clear()
        self.host.close()
        self.main.close()


class _Hosting:
    def __init__(self, split: SplitBackend, loaded: list[Hosted]) -> None:
        self._main, self._host, self._loaded = split.main, split.host, loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._main, name)

    def load_matrix(self, parts: Sequence[Tensor], gated: bool = False) -> Hosted:
        geometry = tuple((part.format, part.shape) for part in parts)
        self._loaded.append(matrix := Hosted(self._host.load_matrix(parts, gated), geometry, gated))
        return matrix
