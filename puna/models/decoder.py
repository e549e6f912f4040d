"""The transformer: its weights on a device, and the operations that take tokens to logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from puna.errors import OutOfMemoryError
from puna.kernels.backend import Backend, Recorder
from puna.kernels.operands import Matrix, Memory, Norm, Rows
from puna.kernels.step import StepShape
from puna.models.architectures import Architecture
from puna.models.source import ModelSource
from puna.models.vectors import floats


class Layer(NamedTuple):
    attn_norm: Norm
    attn_qkv: Matrix
    attn_output: Matrix
    ffn_norm: Norm
    ffn_gate_up: Matrix
    ffn_down: Matrix


class Activations(NamedTuple):
    """The buffers that all layers and all records share."""

    x: Rows
    qkv: Rows
    attended: Rows
    hidden: Rows
    selected_x: Rows
    selected_attended: Rows
    logits: Rows


@dataclass(frozen=True, eq=False)
class Decoder:
    architecture: Architecture
    token_embd: Matrix
    layers: Sequence[Layer]
    output_norm: Norm
    output: Matrix

    def record(self, ops: Recorder, room: StepShape, rows: Activations, caches: Sequence[Memory]) -> None:
        """Describe a step that fits `room`. `rows` have the shapes that `activation_shapes` gives for it."""
        x, qkv, attended, hidden, selected_x, selected_attended, logits = rows
        ops.embed(x, self.token_embd)
        for layer, cache in zip(self.layers, caches, strict=True):
            ops.project(qkv, x, layer.attn_norm, layer.attn_qkv)
            ops.attend(attended, qkv, self.architecture.attention, cache)
            if layer is self.layers[-1] and not room.generating:
                # The cache is now complete, so only the rows that need logits go on.
                if not room.logits:
                    return
                ops.select(selected_x, x)
                ops.select(selected_attended, attended)
                x, attended, hidden = selected_x, selected_attended, hidden.first(room.logits)
            ops.accumulate(x, attended, layer.attn_output)
            ops.project(hidden, x, layer.ffn_norm, layer.ffn_gate_up)
            ops.accumulate(x, hidden, layer.ffn_down)
        ops.project(logits, x, self.output_norm, self.output)

    def activation_shapes(self, room: StepShape) -> list[tuple[int, int]]:
        """The count and width of each of the `Activations`."""
        a = self.architecture
        per_token = (a.width, a.query_width + 2 * a.key_width, a.query_width, a.ffn_width)
        per_logit_row = (a.width, a.query_width, a.vocabulary)
        return [(room.tokens, width) for width in per_token] + [
            (room.logits, width) for width in per_logit_row
        ]


def require_memory(backend: Backend, byte_count: int, purpose: str, remedy: str) -> None:
    """Fail before allocating: a host would promise the memory and then kill the process."""
    if byte_count > (free := backend.free_bytes()):
        raise OutOfMemoryError(
            f"not enough memory for {purpose}: {byte_count / 2**20:,.0f} MiB needed, "
            f"{free / 2**20:,.0f} MiB free on {backend.description}; {remedy}"
        )


def load_decoder(source: ModelSource, architecture: Architecture, backend: Backend) -> Decoder:
    def matrix(*names: str, gated: bool = False) -> Matrix:
        return backend.load_matrix([source.tensors[f"{name}.weight"] for name in names], gated)

    def norm(name: str) -> Norm:
        weight = backend.rows(1, architecture.width)
        backend.write(weight, floats(source.tensors[f"{name}.weight"]).reshape(1, -1))
        return Norm(weight, architecture.epsilon)

    def layer(block: str) -> Layer:
        return Layer(
            attn_norm=norm(f"{block}.attn_norm"),
            attn_qkv=matrix(f"{block}.attn_q", f"{block}.attn_k", f"{block}.attn_v"),
            attn_output=matrix(f"{block}.attn_output"),
            ffn_norm=norm(f"{block}.ffn_norm"),
            ffn_gate_up=matrix(f"{block}.ffn_gate", f"{block}.ffn_up", gated=True),
            ffn_down=matrix(f"{block}.ffn_down"),
        )

    if backend.name != "CPU":  # which leaves in the file whatever does not fit
        remedy = "use a smaller model or type, or the CPU (-dev none)"
        require_memory(backend, source.weight_bytes, f"the weights of {source.path.name}", remedy)
    token_embd = matrix("token_embd")
    layers = [layer(f"blk.{index}") for index in range(architecture.layers)]
    output = token_embd if architecture.tied else matrix("output")
    return Decoder(architecture, token_embd, layers, norm("output_norm"), output)
