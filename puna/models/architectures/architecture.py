"""All that the decoder needs to know about a model, apart from its weights."""

from collections.abc import Iterator
from dataclasses import dataclass

from puna.kernels.operands import Attention


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: int
    width: int
    ffn_width: int
    vocabulary: int
    context: int
    """The positions that the model was trained on."""
    epsilon: float
    attention: Attention
    tied: bool
    """The embedding table is the output matrix too."""
    absorbed: frozenset[str] = frozenset()
    """Tensors whose values are already part of this description."""

    @property
    def query_width(self) -> int:
        return self.attention.heads * self.attention.head_size

    @property
    def key_width(self) -> int:
        return self.attention.kv_heads * self.attention.head_size

    def tensor_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The GGUF name and the shape of each weight."""
        yield "token_embd.weight", (self.vocabulary, self.width)
        yield "output_norm.weight", (self.width,)
        if not self.tied:
            yield "output.weight", (self.vocabulary, self.width)
        layer = {
            "attn_norm": (self.width,),
            "attn_q": (self.query_width, self.width),
            "attn_k": (self.key_width, self.width),
            "attn_v": (self.key_width, self.width),
            "attn_output": (self.width, self.query_width),
            "ffn_norm": (self.width,),
            "ffn_gate": (self.ffn_width, self.width),
            "ffn_up": (self.ffn_width, self.width),
            "ffn_down": (self.width, self.ffn_width),
        }
        for index in range(self.layers):
            for name, shape in layer.items():
                yield f"blk.{index}.{name}.weight", shape
