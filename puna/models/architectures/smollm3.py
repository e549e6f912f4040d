"""SmolLM3, in which every fourth layer knows no positions."""

from puna.models.architectures import rotary
from puna.models.architectures.architecture import Architecture
from puna.models.architectures.family import Draft, Family, unconvertible
from puna.models.architectures.settings import all_but_every
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    return architecture.changed(lambda index, mixer: rotary.unturned(mixer) if index % 4 == 3 else mixer)


def convert(draft: Draft) -> None:
    config, count = draft.config, draft.config.integer("num_hidden_layers")
    key = "no_rope_layers"
    if config.has(key) and (config.numbers(key, count) != all_but_every(4, count)).any():
        raise unconvertible(config, key)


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
