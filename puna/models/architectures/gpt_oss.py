"""gpt-oss: experts with biases and a clamped activation, and attention with sinks."""

from puna.models.architectures.architecture import Traits
from puna.models.architectures.family import Family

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
# Its YaRN ramp does not begin and end on whole pairs, though published files do not say so.
FAMILIES = [Family("gpt-oss", _TRAITS, {"rope.scaling.yarn_truncate": False})]
