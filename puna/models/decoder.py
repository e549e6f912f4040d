"""The transformer: its weights on a device, and the operations that take tokens to logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from puna.kernels.backend import Recorder
from puna.kernels.operands import Memory, Rows
from puna.kernels.step import StepShape
from puna.models.architectures import Architecture
from puna.models.blocks import Activations, Attending, Dense, Embedding, LayerInput, Linear, Recurring, Routed


class Block(NamedTuple):
    """One layer."""

    mixer: Attending | Recurring
    cache: int
    """Which of the architecture's caches it uses."""
    attn_output: Linear
    ffn: Dense | Routed
    own_input: LayerInput | None


@dataclass(frozen=True, eq=False)
class Decoder:
    architecture: Architecture
    embedding: Embedding
    layers: Sequence[Block]
    output: Linear
    widths: dict[str, int]
    """Of those `Activations` that the model uses."""

    def record(
        self, ops: Recorder, room: StepShape, buffers: Sequence[Rows], caches: Sequence[Memory]
    ) -> None:
        """Describe a step that fits `room`. `buffers` have its `activation_shapes`."""
        rows = Activations(zip(self.widths, buffers, strict=True))
        self.embedding.record(ops, rows)
        for layer in self.layers:
            width = layer.mixer.record(ops, rows, caches[layer.cache]).width
            if layer is self.layers[-1] and not room.generating:
                # The cache is now complete, so only the rows that need logits go on.
                if not room.logits:
                    return
                rows = rows.selected(ops)
            layer.attn_output.add(ops, rows, rows["x"], rows["mixed"].columns(0, width))
            layer.ffn.record(ops, rows)
            if layer.own_input:
                layer.own_input.record(ops, rows)
        self.output.project(ops, rows, rows["logits"], rows["x"])

    def activation_shapes(self, room: StepShape) -> list[tuple[int, int]]:
        """The count and width of each buffer. The last holds the logits."""
        late = ("selected", "logits")
        return [(room.logits if name.startswith(late) else room.tokens, w) for name, w in self.widths.items()]
