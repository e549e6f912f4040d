"""All that the decoder needs to know about a model, apart from its weights."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from puna.errors import PunaError
from puna.kernels.formats.cache import CacheType
from puna.kernels.operands import Activation, Attention, Recurrence

Shapes = dict[str, tuple[int, ...]]

_BIASED = re.compile(r"output|attn_(q|k|v|qkv|output)|ffn_(gate|up|down)")
"""The matrices whose bias is added if a file has one."""


@dataclass(frozen=True)
class Traits:
    """How a family's layers differ from Llama's, whatever the model's size."""

    halves: bool = False
    """Its files turn element i of a head with the one half the rotary dimensions on, not 2i with 2i + 1."""
    activation: Activation = "silu"
    gated: bool = True
    """Otherwise a feed-forward block has no gate, and the activation follows ffn_up."""
    layer_norm: bool = False
    """Norms take away the mean, and have a bias."""
    head_norms: bool = False
    """On each head's query and key."""
    value_norm: bool = False
    """On each head's value, with no weight. A layer that lacks attn_v takes its values from attn_k."""
    post_norms: bool = False
    """On each block's result, before it joins the residual. Experts then stand beside a dense block."""
    ffn_norm: str = "ffn_norm"
    """What the norm before the feed-forward block is called."""
    gated_attention: bool = False
    """After each head's query, attn_q has a gate for that head's result."""
    sinks: bool = False
    positions: bool = False
    """They have learned embeddings, and nothing turns."""
    experts: bool = False
    """A model of the family may have them."""
    window_period: int | None = None
    """Every so many layers, the last sees everything and the others a window. With 0, all see a window."""
    local_rotary: bool = False
    """RoPE is not scaled in layers with a window."""
    biases: tuple[str, ...] = ()
    """The matrices that must have one."""
    fused: tuple[Literal["attn_qkv", "ffn_up", "ffn_gate_up_exps"], ...] = ()
    """Its files stack Q, K and V, or the gate and up of a dense block or of each expert."""

    @property
    def epsilon_key(self) -> str:
        return f"attention.layer_norm{'' if self.layer_norm else '_rms'}_epsilon"


@dataclass(frozen=True)
class Mixture:
    """The sizes of `Experts`."""

    count: int
    used: int
    width: int


@dataclass(frozen=True)
class Layer:
    mixer: Attention | Recurrence
    ffn_width: int
    """Of the dense block, which may be a shared expert, or 0."""
    mixture: Mixture | None
    rotated: int
    """How many of a head's elements RoPE pairs."""
    owner: int
    """The layer whose cache this one uses: itself, unless it does not append."""

    @property
    def mixed_width(self) -> int:
        """Of the mixer's result."""
        if isinstance(self.mixer, Recurrence):
            return self.mixer.value_heads * self.mixer.value_size
        return self.mixer.heads * self.mixer.head_size


class Cache(NamedTuple):
    """One allocation, which holds a layer's pages or states."""

    layer: int
    kind: Literal["full", "windowed", "recurrent"]
    window: int
    bytes: int
    """Of a page, or of a slot."""


@dataclass(frozen=True)
class Architecture:
    name: str
    traits: Traits
    layers: tuple[Layer, ...]
    width: int
    vocabulary: int
    context: int
    """The positions that the model was trained on."""
    epsilon: float
    present: frozenset[str]
    """The file's tensors. They decide among the layouts that a family may have."""
    absorbed: frozenset[str] = frozenset()
    """Tensors whose values are already part of this description, or that rightly play no part."""
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    softcap: float = 0
    """Of the logits."""
    input_width: int = 0
    """Of the embedding that each layer has of its own."""
    rank: int = 0
    """The highest among the adapters' terms."""

    @property
    def tied(self) -> bool:
        """The embedding table is the output matrix too."""
        return "output.weight" not in self.present

    @cached_property
    def caches(self) -> tuple[Cache, ...]:
        def cache(index: int, mixer: Attention | Recurrence) -> Cache:
            if isinstance(mixer, Attention):
                return Cache(index, "windowed" if mixer.window else "full", mixer.window, mixer.page_bytes)
            return Cache(index, "recurrent", 0, mixer.state_bytes)

        return tuple(cache(i, layer.mixer) for i, layer in enumerate(self.layers) if layer.owner == i)

    def check_context(self, context: int) -> None:
        if self.traits.positions and context > self.context:
            raise PunaError(f"this model knows {self.context} positions, so the context cannot be {context}")

    def with_cache_types(self, key_type: CacheType, value_type: CacheType) -> "Architecture":
        return self.changed(lambda _, mixer: replace(mixer, key_type=key_type, value_type=value_type))

    def changed(self, change: Callable[[int, Attention], Attention]) -> "Architecture":
        """With each attention replaced by what `change` makes of its layer's index and itself."""
        layers = (
            replace(layer, mixer=change(index, layer.mixer)) if isinstance(layer.mixer, Attention) else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))

    def tensor_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The GGUF name and the shape of each weight."""
        table, inputs = (self.vocabulary, self.width), len(self.layers) * self.input_width
        shapes: Shapes = {"token_embd": table, "output_norm": (self.width,)}
        if not self.tied:
            shapes["output"] = table
        if self.traits.positions:
            shapes["position_embd"] = (self.context, self.width)
        if inputs:
            shapes["per_layer_token_embd"] = (self.vocabulary, inputs)
            shapes["per_layer_model_proj"] = (inputs, self.width)
            shapes["per_layer_proj_norm"] = (self.input_width,)
        yield from self._named("", shapes)
        for index, layer in enumerate(self.layers):
            block = f"blk.{index}."
            yield from self._named(block, self._mixer_shapes(block, layer) | self._ffn_shapes(block, layer))

    def _named(self, block: str, shapes: Shapes) -> Iterator[tuple[str, tuple[int, ...]]]:
        for stem, shape in shapes.items():
            yield block + (stem if "." in stem or stem == "ssm_a" else f"{stem}.weight"), shape
            if stem.endswith("_norm") and self.traits.layer_norm:
                yield f"{block}{stem}.bias", shape
            elif stem in self.traits.biases or (
                _BIASED.fullmatch(stem) and f"{block}{stem}.bias" in self.present
            ):
                yield f"{block}{stem}.bias", shape[:-1]

    def _fuses(self, block: str, whole: str, part: str) -> bool:
        usual = whole in self.traits.fused and f"{block}{part}.weight" not in self.present
        return usual or f"{block}{whole}.weight" in self.present

    def _mixer_shapes(self, block: str, layer: Layer) -> Shapes:
        traits, mixer, width, mixed = self.traits, layer.mixer, self.width, layer.mixed_width
        shapes: Shapes = {"attn_norm": (width,)}
        if isinstance(mixer, Recurrence):
            return shapes | {
                "attn_qkv": (mixer.channels, width),
                "attn_gate": (mixed, width),
                "ssm_beta": (mixer.value_heads, width),
                "ssm_alpha": (mixer.value_heads, width),
                "ssm_conv1d": (mixer.channels, 4),
                "ssm_a": (mixer.value_heads,),
                "ssm_dt.bias": (mixer.value_heads,),
                "ssm_norm": (mixer.value_size,),
                "ssm_out": (width, mixed),
            }
        queries, keys = 2 * mixed if traits.gated_attention else mixed, mixer.kv_heads * mixer.head_size
        if self._fuses(block, "attn_qkv", "attn_q"):
            shapes["attn_qkv"] = (queries + 2 * keys, width)
        else:
            shapes["attn_q"] = (queries, width)
            if mixer.appends:
                shapes["attn_k"] = (keys, width)
                has = {part for part in "qkv" if f"{block}attn_{part}.weight" in self.present}
                if not (traits.value_norm and has == {"q", "k"}):
                    shapes["attn_v"] = (keys, width)
        if traits.head_norms:
            shapes["attn_q_norm"] = (mixer.head_size,)
            if mixer.appends:
                shapes["attn_k_norm"] = (mixer.head_size,)
        if traits.sinks:
            shapes["attn_sinks"] = (mixer.heads,)
        return shapes | {"attn_output": (width, mixed)}

    def _ffn_shapes(self, block: str, layer: Layer) -> Shapes:
        traits, width, hidden = self.traits, self.width, layer.ffn_width
        norms = [traits.ffn_norm]
        if traits.post_norms:
            norms += ["post_attention_norm", "post_ffw_norm"]
        shapes: Shapes = {}
        if hidden:
            kind = "_shexp" if layer.mixture and not traits.post_norms else ""
            fused = "ffn_up" in traits.fused
            if traits.gated and not fused:
                shapes[f"ffn_gate{kind}"] = (hidden, width)
            shapes[f"ffn_up{kind}"] = (2 * hidden if fused else hidden, width)
            shapes[f"ffn_down{kind}"] = (width, hidden)
            if kind:
                shapes["ffn_gate_inp_shexp"] = (width,)
        if layer.mixture:
            count, hidden = layer.mixture.count, layer.mixture.width
            shapes |= {"ffn_gate_inp": (count, width), "ffn_down_exps": (count, width, hidden)}
            if self._fuses(block, "ffn_gate_up_exps", "ffn_up_exps"):
                shapes["ffn_gate_up_exps"] = (count, 2 * hidden, width)
            else:
                shapes |= dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (count, hidden, width))
            if f"{block}ffn_down_exps.scale" in self.present:
                shapes["ffn_down_exps.scale"] = (count,)
            if traits.post_norms:
                norms += ["ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
        if self.input_width:
            shapes |= {"inp_gate": (self.input_width, width), "proj": (width, self.input_width)}
            norms.append("post_norm")
        if traits.post_norms and f"{block}layer_output_scale.weight" in self.present:
            shapes["layer_output_scale"] = (1,)
        return dict.fromkeys(norms, (width,)) | shapes
