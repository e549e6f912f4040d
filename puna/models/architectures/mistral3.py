"""Ministral 3 and Mistral Small 3, whose queries grow with the position."""

from dataclasses import replace

from puna.models.architectures import llama, rotary
from puna.models.architectures.architecture import Architecture
from puna.models.architectures.family import Draft, Family
from puna.models.architectures.rotary_config import rope_settings
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    sharpening, period = model.factor("attention.temperature_scale", 0.0), rotary.original_context(model)
    return architecture.changed(
        lambda _, mixer: replace(mixer, sharpening=sharpening, sharpening_period=period)
    )


def convert(draft: Draft) -> None:
    llama.convert(draft)
    rope = rope_settings(draft.config)
    draft.metadata["attention.temperature_scale"] = rope.number("llama_4_scaling_beta")
    draft.metadata[rotary.ORIGINAL] = rope.integer("original_max_position_embeddings", low=1)


FAMILIES = [
    Family(
        "mistral3",
        ("ministral3", "mistral3"),
        refine=refine,
        config={"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        convert=convert,
    )
]
