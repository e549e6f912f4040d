"""Granite, which scales embeddings, scores, residuals and logits."""

from dataclasses import replace

from puna.models.architectures import rotary
from puna.models.architectures.architecture import Architecture
from puna.models.architectures.family import Draft, Family
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    if not model.flag("rope.scaling.finetuned", True):  # which serves as a switch for RoPE
        architecture = architecture.changed(lambda _, mixer: rotary.unturned(mixer))
    return replace(
        architecture,
        embedding_scale=model.factor("embedding_scale", 0.0) or 1,
        residual_scale=model.factor("residual_scale", 0.0) or 1,
        logit_scale=1 / (model.factor("logit_scale") or 1),
    )


def convert(draft: Draft) -> None:
    for key, name in {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }.items():
        draft.metadata[key] = draft.config.positive(name, 1)


FAMILIES = [Family("granite", ("granite",), refine=refine, convert=convert)]
