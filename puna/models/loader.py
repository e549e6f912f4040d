"""Puts a model's weights on a device, in the order and the stacks that the decoder's operations take."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from puna.errors import OutOfMemoryError
from puna.kernels.backend import Backend
from puna.kernels.operands import Attention, DeltaNet, Epilogue, Experts, Recurrence
from puna.kernels.rounding import round_up
from puna.models.architectures.architecture import Architecture, Layer, Mixture
from puna.models.blocks import (
    CARRIED,
    Attending,
    Dense,
    Embedding,
    LayerInput,
    LayerInputs,
    Linear,
    Recurring,
    Routed,
)
from puna.models.decoder import Block, Decoder
from puna.models.rearranging import paired
from puna.models.source import ModelSource
from puna.models.weights import RANK_STEP, Piece, Weights


class Part(NamedTuple):
    """Weights that stay together on one device."""

    layer: int | None
    role: Literal["embedding", "layer", "experts", "output"]


def require_memory(backend: Backend, byte_count: int, purpose: str, remedy: str) -> None:
    """Fail before allocating: a host would promise the memory and then kill the process."""
    if byte_count > (free := backend.free_bytes()):
        raise OutOfMemoryError(
            f"not enough memory for {purpose}: {byte_count / 2**20:,.0f} MiB needed, "
            f"{free / 2**20:,.0f} MiB free on {backend.description}; {remedy}"
        )


@np.errstate(all="ignore")  # damaged weights are reported once, when their logits turn out NaN
def load_decoder(
    source: ModelSource,
    architecture: Architecture,
    backend: Backend,
    place: Callable[[Part], Backend] | None = None,
) -> Decoder:
    """`place` gives the backend that loads each part, if that is not always `backend`."""
    if not place and backend.name != "CPU":  # which leaves in the file whatever does not fit
        remedy = "use a smaller model or type, or the CPU (-dev none)"
        require_memory(backend, source.weight_bytes, f"the weights of {source.path.name}", remedy)

    def weights(part: Part) -> Weights:
        prefix = "" if part.layer is None else f"blk.{part.layer}."
        return Weights(source, place(part) if place else backend, prefix, architecture.epsilon)

    first = weights(Part(None, "embedding"))
    embedding = _embedding(first, architecture)
    layers = [
        _block(weights(Part(index, "layer")), weights(Part(index, "experts")), architecture, index)
        for index in range(len(architecture.layers))
    ]
    last = weights(Part(None, "output"))
    norm = last.norm("output_norm")
    ending = Epilogue(scale=architecture.logit_scale, softcap=architecture.softcap)
    if architecture.tied:
        table = embedding.table if last.backend is first.backend else last.matrix("token_embd")
        output = Linear(norm, table, architecture.vocabulary, ending)
    else:
        output = last.linear(norm, "output", epilogue=ending)
    return Decoder(architecture, embedding, layers, output, activation_widths(architecture))


def activation_widths(a: Architecture) -> dict[str, int]:
    """Of the `Activations` that a model uses, with the logits last."""

    def taken(layer: Layer) -> int:
        if isinstance(layer.mixer, Recurrence):
            return layer.mixer.channels + layer.mixed_width + 2 * layer.mixer.value_heads
        return (
            layer.mixed_width * (1 + a.traits.gated_attention)
            + 2 * layer.mixer.kv_heads * layer.mixer.head_size
        )

    inputs = len(a.layers) * a.input_width
    scores = max(layer.mixture.count + 1 if layer.mixture else 0 for layer in a.layers)
    needs_spare = a.traits.layer_norm or a.traits.positions or (a.traits.post_norms and scores)
    widths = {
        "x": a.width,
        "qkv": max(map(taken, a.layers)),
        "mixed": max(layer.mixed_width for layer in a.layers),
        "hidden": max(inputs, *(layer.ffn_width * (2 if a.rank else 1) for layer in a.layers)),
        "scores": scores,
        "branch": a.width * a.traits.post_norms,
        "spare": a.width if needs_spare else 0,
        "inputs": inputs,
        "low": round_up(4 * a.rank, RANK_STEP),  # a stack has up to four terms
    }
    widths |= {f"selected_{name}": widths[name] for name in CARRIED} | {"logits": a.vocabulary}
    return {name: width for name, width in widths.items() if width}


def _embedding(w: Weights, a: Architecture) -> Embedding:
    inputs = None
    if a.input_width:
        # The table's rows count sqrt(input_width) times, which the norm's weight makes up for.
        projection = w.linear(None, "per_layer_model_proj", epilogue=Epilogue(scale=a.width**-0.5))
        norm = w.norm("per_layer_proj_norm", factor=a.input_width**-0.5)
        inputs = LayerInputs(w.matrix("per_layer_token_embd"), projection, norm, (a.input_width / 2) ** 0.5)
    positions = w.matrix("position_embd") if a.traits.positions else None
    return Embedding(
        w.matrix("token_embd"), a.embedding_scale, positions, inputs, w.table_adapter("token_embd")
    )


def _block(w: Weights, for_experts: Weights, a: Architecture, index: int) -> Block:
    layer = a.layers[index]
    carry = float(w.values("layer_output_scale.weight")[0]) if w.has("layer_output_scale.weight") else 1

    def closing(name: str, post_norm: str, carry: float = 1) -> Linear:
        linear = w.linear(None, name, epilogue=Epilogue(scale=a.residual_scale))
        return linear._replace(post_norm=w.norm(post_norm), carry=carry) if a.traits.post_norms else linear

    mixer: Attending | Recurring
    if isinstance(layer.mixer, Recurrence):
        mixer, output = _recurring(w, layer.mixer), "ssm_out"
    else:
        mixer, output = _attending(w, a, layer.mixer, layer.rotated * a.traits.halves), "attn_output"
    attn_output = closing(output, "post_attention_norm")

    dense = own_input = None
    if layer.ffn_width:
        kind = "_shexp" if w.has("ffn_up_shexp.weight") else ""
        down = closing(f"ffn_down{kind}", "post_ffw_norm", 1 if a.input_width else carry)
        dense = _dense(w, a, kind, layer.ffn_width, down)
    if a.input_width:
        own_input = LayerInput(index, w.linear(None, "inp_gate"), closing("proj", "post_norm", carry))
    ffn = _routed(w, for_experts, a, layer.mixture, dense) if layer.mixture else dense
    assert ffn
    return Block(mixer, [cache.layer for cache in a.caches].index(layer.owner), attn_output, ffn, own_input)


def _attending(w: Weights, a: Architecture, attention: Attention, halves: int) -> Attending:
    """`halves` is how many elements of a head the file pairs by halves. Kernels turn only neighbours."""
    size, gated = attention.head_size, a.traits.gated_attention
    queries = paired(attention.heads, size, halves, stride=size * (1 + gated))
    if gated:
        queries = np.append(np.sort(queries) + size, queries)
    keys = paired(attention.kv_heads, size, halves)
    if w.has("attn_qkv.weight"):
        orders = (queries, len(queries) + keys, slice(len(queries) + len(keys), None))
        pieces = [Piece("attn_qkv", order) for order in orders]
    else:
        values = Piece("attn_v" if w.has("attn_v.weight") else "attn_k")
        pieces = [Piece("attn_q", queries), Piece("attn_k", keys), values]
    head_norms = None
    if a.traits.head_norms:
        query_norm = w.norm("attn_q_norm", keys[:size])
        head_norms = query_norm, w.norm("attn_k_norm", keys[:size]) if attention.appends else query_norm
    if a.traits.sinks:
        attention = replace(attention, sinks=tuple(w.values("attn_sinks.weight").tolist()))
    value_norm = w.norm_of(np.ones(size)) if a.traits.value_norm and attention.appends else None
    qkv = w.linear(w.norm("attn_norm"), *pieces[: 3 if attention.appends else 1])
    return Attending(qkv, attention, head_norms, value_norm, gated)


def _recurring(w: Weights, sizes: Recurrence) -> Recurring:
    taps = w.rows(w.values("ssm_conv1d.weight").reshape(-1, 4).T)
    net = DeltaNet(sizes, taps, w.rows(w.values("ssm_a")), w.rows(w.values("ssm_dt.bias")))
    qkv = w.linear(w.norm("attn_norm"), "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")
    return Recurring(qkv, net, w.norm("ssm_norm"))


def _dense(w: Weights, a: Architecture, kind: str, width: int, down: Linear) -> Dense:
    norm, activation = w.norm(a.traits.ffn_norm), a.traits.activation
    if not a.traits.gated:
        return Dense(w.linear(norm, "ffn_up", epilogue=Epilogue(activation=activation)), down)
    gate, up = Piece(f"ffn_gate{kind}"), Piece(f"ffn_up{kind}")
    if "ffn_up" in a.traits.fused:
        gate, up = Piece("ffn_up", slice(width)), Piece("ffn_up", slice(width, None))
    if w.term(gate.name) or w.term(up.name):
        return Dense(w.linear(norm, up, gate), down, late_gate=activation)
    epilogue = Epilogue(activation=None if activation == "silu" else activation)
    return Dense(w.linear(norm, gate, up, epilogue=epilogue, gated=True), down)


def _routed(w: Weights, e: Weights, a: Architecture, sizes: Mixture, dense: Dense | None) -> Routed:
    """`e` loads what `consult` reads."""
    gate, up = Piece("ffn_gate_exps"), Piece("ffn_up_exps")
    if e.has("ffn_gate_up_exps.weight"):
        halves = np.arange(2 * sizes.count * sizes.width).reshape(sizes.count, 2, -1)
        gate, up = (Piece("ffn_gate_up_exps", halves[:, half].reshape(-1)) for half in (0, 1))
    gate_up, down = e.linear(None, gate, up, gated=True), e.linear(None, "ffn_down_exps")
    scales = e.rows(e.values("ffn_down_exps.scale")) if e.has("ffn_down_exps.scale") else None
    biases = gate_up.epilogue.bias, down.epilogue.bias
    experts = Experts(
        sizes.count, sizes.used, gate_up.matrix, down.matrix, a.traits.activation, *biases, scales
    )
    if a.traits.post_norms:
        router = w.linear(w.norm_of(w.values("ffn_gate_inp.scale") * a.width**-0.5), "ffn_gate_inp")
        post_norms = w.norm("post_ffw_norm_1"), w.norm("post_ffw_norm_2")
        return Routed(router, e.norm("pre_ffw_norm_2"), experts, dense, post_norms)
    router = w.linear(w.norm(a.traits.ffn_norm), "ffn_gate_inp", *["ffn_gate_inp_shexp"] * bool(dense))
    return Routed(router, e.norm(a.traits.ffn_norm), experts, dense, None)
