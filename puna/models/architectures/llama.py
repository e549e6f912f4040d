"""Llama 2 and 3, Mistral, Mixtral and SmolLM2."""

from puna.models.architectures.architecture import Traits
from puna.models.architectures.family import Draft, Family


def convert(draft: Draft) -> None:
    """GGUF's llama has no window. Up to the length of its own, a Mistral attends as Llama does."""
    config, length = draft.config, draft.config.integer("max_position_embeddings")
    if (model_type := config.text("model_type")) != "llama":
        default = 4096 if model_type == "mistral" and "sliding_window" not in config.metadata else length
        draft.metadata["context_length"] = min(length, config.integer("sliding_window", default, low=1))


FAMILIES = [Family("llama", ("llama", "mistral", "mixtral"), Traits(experts=True), convert=convert)]
