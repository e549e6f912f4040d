"""GPT-2."""

from puna.models.architectures.architecture import Traits
from puna.models.architectures.family import Family

_TRAITS = Traits(
    activation="gelu",
    gated=False,
    layer_norm=True,
    positions=True,
    biases=("attn_qkv", "attn_output", "ffn_up", "ffn_down"),
    fused=("attn_qkv",),
)
FAMILIES = [Family("gpt2", _TRAITS)]
