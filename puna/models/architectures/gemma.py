"""Gemma 2 and 3."""

from dataclasses import replace

from puna.models.architectures.architecture import Architecture, Traits
from puna.models.architectures.family import Family
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    """Published files leave out the scale of the scores, which is different at 27B."""
    a = replace(architecture, embedding_scale=architecture.width**0.5)
    if (a.name, len(a.layers)) in (("gemma2", 46), ("gemma3", 62)) and not model.has("attention.scale"):
        return a.changed(lambda _, mixer: replace(mixer, scale=(a.width // mixer.heads) ** -0.5))
    return a


TRAITS = Traits(
    halves=True, activation="gelu", post_norms=True, head_norms=True, window_period=6, local_rotary=True
)
FAMILIES = [
    Family(
        "gemma2",
        replace(TRAITS, head_norms=False, window_period=2, local_rotary=False),
        {"attention.sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        refine,
    ),
    Family("gemma3", TRAITS, {"rope.freq_base_swa": 10000.0}, refine),
]
