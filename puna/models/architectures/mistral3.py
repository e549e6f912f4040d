"""Ministral 3 and Mistral Small 3, whose queries grow with the position."""

from dataclasses import replace

from puna.models.architectures import rotary
from puna.models.architectures.architecture import Architecture
from puna.models.architectures.family import Family
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    sharpening, period = model.number("attention.temperature_scale", 0.0), rotary.original_context(model)
    return architecture.changed(
        lambda _, mixer: replace(mixer, sharpening=sharpening, sharpening_period=period)
    )


FAMILIES = [Family("mistral3", refine=refine)]
