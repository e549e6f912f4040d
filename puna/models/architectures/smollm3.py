"""SmolLM3, in which every fourth layer knows no positions."""

import numpy as np

from puna.models.architectures import rotary
from puna.models.architectures.architecture import Architecture
from puna.models.architectures.family import Draft, Family
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    return architecture.changed(lambda index, mixer: rotary.unturned(mixer) if index % 4 == 3 else mixer)


def convert(draft: Draft) -> None:
    config, count = draft.config, draft.config.integer("num_hidden_layers")
    if (
        config.has("no_rope_layers")
        and (config.numbers("no_rope_layers", count) != (np.arange(count) % 4 != 3)).any()
    ):
        raise config.error("a checkpoint with this no_rope_layers cannot be converted")


FAMILIES = [
    Family(
        "smollm3",
        ("smollm3",),
        refine=refine,
        config={"rope_theta": 2e6, "tie_word_embeddings": True},
        fixed={"no_rope_layer_interval": 4},
        convert=convert,
    )
]
