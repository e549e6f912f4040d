"""gpt-oss: experts with biases and a clamped activation, and attention with sinks."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from puna.kernels.formats import FORMATS, Tensor
from puna.models.architectures.architecture import Traits
from puna.models.architectures.family import Draft, Family
from puna.models.rearranging import transposed

_TRAITS = Traits(
    halves=True,
    activation="clamped",
    ffn_norm="post_attention_norm",
    sinks=True,
    experts=True,
    window_period=2,
    biases=(
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_output",
        "ffn_gate_inp",
        "ffn_gate_exps",
        "ffn_up_exps",
        "ffn_down_exps",
    ),
)


def convert(draft: Draft) -> None:
    """A checkpoint's experts are transposed floats, or MXFP4. The rows of their gate and up alternate."""
    draft.metadata["expert_feed_forward_length"] = draft.config.integer("intermediate_size")
    draft.change("_exps.weight", transposed)
    for name, codes in draft.take(".blocks"):
        scales = draft.tensors.pop(f"{name}.scales", None)
        if (
            not scales
            or codes.shape != (*scales.shape, 16)
            or {codes.format.name, scales.format.name} != {"U8"}
        ):
            raise draft.config.error(f"the blocks and the scales of {name} do not make an MXFP4 tensor")
        shape = (*scales.shape[:-1], 32 * scales.shape[-1])
        draft.tensors[f"{name}.weight"] = Tensor(FORMATS["MXFP4"], shape, partial(_blocks, codes, scales))
    draft.part_experts("weight", -2, alternating=True)
    draft.part_experts("bias", -1, alternating=True)


def _blocks(codes: Tensor, scales: Tensor) -> NDArray[np.uint8]:
    """A checkpoint's byte holds two neighbours, and a GGUF's holds weights i and i + 16."""
    first, second = codes.data.reshape(-1, 2, 8).swapaxes(0, 1)
    blocks = np.empty((len(first), 17), np.uint8)
    blocks[:, 0] = scales.data
    blocks[:, 1::2] = first & 15 | second << 4
    blocks[:, 2::2] = first >> 4 | second & 240
    return blocks.reshape(-1)


_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
FAMILIES = [
    Family(
        "gpt-oss",
        ("gpt_oss",),
        _TRAITS,
        # Its YaRN ramp does not begin and end on whole pairs, though published files do not say so.
        {"rope.scaling.yarn_truncate": False},
        config={
            "head_dim": 64,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150_000,
            "rope_parameters": _YARN,
        },
        fixed={"swiglu_limit": 7, "swiglu_alpha": 1.702},
        names={
            "post_attention_layernorm": "post_attention_norm",
            "self_attn.sinks": "attn_sinks.weight",
            "mlp.router": "ffn_gate_inp",
            **{
                f"mlp.experts.{part}_proj_{kind}": f"ffn_{part}_exps.{kind}"
                for part in ("gate_up", "down")
                for kind in ("bias", "blocks", "scales")
            },
        },
        convert=convert,
    )
]
