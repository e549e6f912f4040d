"""The flags that say where and how a model runs, and the loading of one by them."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from puna.commands import terminal
from puna.commands.flags import flag
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna.engine.model import Model
    from puna.models.source import ModelSource

AUTO_LAYERS, ALL_LAYERS = -1, -2
CACHE_HELP = "f16, bf16, q8_0, q4_0, e4m3 or e5m2."
LOOKUP_KINDS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
"""llama.cpp's ways to look up a draft. Each stands for puna's one."""


@dataclass(frozen=True)
class ModelFlags:
    TITLE: ClassVar = "Model"

    path: Annotated[Path | None, flag("-m --model PATH", "A GGUF file or a Hugging Face folder.")] = None
    repo: Annotated[str | None, flag("-hf -hfr --hf-repo REPO[:QUANT]", "A Hugging Face repository.")] = None
    offline: Annotated[bool, flag("--offline", "Use only models that are in the cache.")] = False

    def open(self) -> "ModelSource":
        """The model's header, after any download."""
        return open_named(self.path, self.repo, self.offline)


def _files(given: list[str] | None) -> list[str]:
    """Commas separate them, unless they are part of a file's name. They serve in any working directory."""
    names = []
    for word in given or ():
        names += (
            [word] if os.path.exists(word) or os.path.exists(word.rpartition(":")[0]) else word.split(",")
        )
    return [os.path.join(os.getcwd(), name) for name in names]


@dataclass(frozen=True)
class AdaptedFlags(ModelFlags):
    TITLE: ClassVar = ModelFlags.TITLE

    lora: Annotated[list[str] | None, flag("--lora FILE", "A LoRA adapter. Repeatable.", callback=_files)] = (
        None
    )
    scaled_lora: Annotated[
        list[str] | None, flag("--lora-scaled FILE:SCALE", "The same, with a weight.", callback=_files)
    ] = None

    @property
    def adapters(self) -> list[tuple[str, float]]:
        adapters = [(path, 1.0) for path in self.lora or ()]
        for word in self.scaled_lora or ():
            path, _, scale = word.rpartition(":")
            try:
                adapters.append((path, float(scale)))
            except ValueError:
                raise PunaError(f"--lora-scaled takes FILE:SCALE, not {os.path.basename(word)!r}") from None
        return adapters


@dataclass(frozen=True)
class LoadFlags(AdaptedFlags):
    TITLE: ClassVar = "Device and memory"

    device: Annotated[str, flag("-dev --device NAME", "auto, none for the CPU, or a GPU such as CUDA0.")] = (
        "auto"
    )
    gpu_layers: Annotated[
        str, flag("-ngl --gpu-layers --n-gpu-layers N", "Layers on the GPU, all, or auto for what fits.")
    ] = "auto"
    cpu_experts: Annotated[
        int | None, flag("-ncmoe --n-cpu-moe N", "Keep the experts of the first N layers on the CPU.", min=0)
    ] = None
    all_cpu_experts: Annotated[bool, flag("-cmoe --cpu-moe", "Keep all experts on the CPU.")] = False
    threads: Annotated[int, flag("-t --threads N", "CPU threads; -1 is one a core.")] = -1
    batch: Annotated[int, flag("-b --batch-size N", "An upper limit on -ub.", min=1)] = 2048
    micro_batch: Annotated[
        int | None,
        flag("-ub --ubatch-size N", "Tokens a step. Default: 512, or 2048 if split.", min=1),
    ] = None
    flash: Annotated[str, flag("-fa --flash-attn on|auto", "Flash attention, which is always on.")] = "auto"
    key_type: Annotated[str, flag("-ctk --cache-type-k TYPE", f"Of cached keys: {CACHE_HELP}")] = "f16"
    value_type: Annotated[str, flag("-ctv --cache-type-v TYPE", "Of cached values, likewise.")] = "f16"
    quantize: Annotated[
        str | None, flag("--quantize TYPE", "Quantize while loading: Q4_K_M, HQQ4 and so on.")
    ] = None
    _always_so: Annotated[bool, flag("--no-warmup --mmap --no-mmap -kvu --kv-unified")] = False

    def __post_init__(self) -> None:
        """A mistyped value is refused before anything is downloaded."""
        check_attention(self.flash, self.key_type, self.value_type)
        gpu_layers(self.gpu_layers)

    def load(
        self, source: "ModelSource | None" = None, *, chat: bool = False, **sizes: int | None
    ) -> "Model":
        """`source` is what `open` gave, if it has been called. `chat` gets the template ready meanwhile.

        `sizes` are `puna.load`'s `context` and `cache_tokens`.
        """
        from puna.engine.model import load

        source, given = source or self.open(), self.keywords() | sizes
        keywords: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        model = load(source, prepare_chat=chat, notify=terminal.note, **keywords)
        terminal.note(f"{source.path.name} on {model.device}")
        return model

    def keywords(self) -> dict[str, Any]:
        """For `puna.load`."""
        layers, chosen = gpu_layers(self.gpu_layers), self.micro_batch or self.batch < LoadFlags.batch
        return {
            "device": self.device,
            "gpu_layers": None if layers == AUTO_LAYERS else layers if layers >= 0 else sys.maxsize,
            "cpu_experts": sys.maxsize if self.all_cpu_experts else self.cpu_experts,
            "threads": thread_count(self.threads),
            "step_tokens": min(self.batch, self.micro_batch or 512) if chosen else None,
            "key_type": self.key_type,
            "value_type": self.value_type,
            "quantize": self.quantize,
            "lora": self.adapters,
        }


@dataclass(frozen=True)
class DraftFlags(LoadFlags):
    """For commands that generate."""

    TITLE: ClassVar = "Speculation"

    kinds: Annotated[str | None, flag("--spec-type TYPES", "none, draft, or ngram-simple for lookup.")] = None
    lookup: Annotated[bool, flag("--spec-default", "Draft by lookup in the context.")] = False
    draft: Annotated[
        Path | None, flag("-md --model-draft --spec-draft-model PATH", "A small model that drafts.")
    ] = None
    draft_repo: Annotated[
        str | None, flag("-hfd -hfrd --hf-repo-draft --spec-draft-hf REPO", "The same, from Hugging Face.")
    ] = None
    draft_tokens: Annotated[
        int | None,
        flag("--draft --draft-n --draft-max --spec-draft-n-max N", "The most tokens in a draft.", min=0),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draft and self.draft_repo:
            raise PunaError("give the draft model once: with -md or -hfd")
        for kind in self._kinds():
            if kind not in ("none", "draft", "draft-simple", *LOOKUP_KINDS):
                raise PunaError(f"--spec-type {kind} is not supported; give none, draft or ngram-simple")
            if kind.startswith("draft") and not (self.draft or self.draft_repo):
                raise PunaError(f"--spec-type {kind} needs a draft model: give -md or -hfd")

    def keywords(self) -> dict[str, Any]:
        if "none" in self._kinds() or self.draft_tokens == 0:
            return super().keywords()
        named = self.draft or self.draft_repo
        return super().keywords() | {
            "lookup": self.lookup or any(kind in LOOKUP_KINDS for kind in self._kinds()) or None,
            "draft": open_named(self.draft, self.draft_repo, self.offline) if named else None,
            "draft_tokens": self.draft_tokens,
        }

    def _kinds(self) -> list[str]:
        return [] if self.kinds is None else self.kinds.split(",")


@dataclass(frozen=True)
class ParallelFlags(DraftFlags):
    """For commands that answer many requests."""

    TITLE: ClassVar = "Requests at once"

    parallel: Annotated[
        int, flag("-np --parallel N", "The most that generate together; -1 is 64.", min=-1)
    ] = -1
    cache_tokens: Annotated[
        int | None, flag("--cache-tokens N", "The most tokens in the cache. Default: what fits.", min=1)
    ] = None

    def keywords(self) -> dict[str, Any]:
        sequences = None if self.parallel < 0 else self.parallel
        return super().keywords() | {"max_sequences": sequences, "cache_tokens": self.cache_tokens}


def flash_attention(word: str) -> int:
    """The value as llama-bench reports it."""
    if word.lower() in ("auto", "-1"):
        return -1
    if word.lower() in ("on", "1", "true", "enabled"):
        return 1
    raise PunaError(f"-fa {word} is not supported: flash attention is always on, so give on or auto")


def check_attention(flash: str, key_type: str, value_type: str) -> None:
    from puna.kernels.formats.cache import cache_type

    flash_attention(flash)
    cache_type(key_type)
    cache_type(value_type)


def gpu_layers(word: str) -> int:
    """As llama.cpp counts."""
    try:
        return {"auto": AUTO_LAYERS, "all": ALL_LAYERS}.get(word.lower()) or int(word)
    except ValueError:
        raise PunaError(f"-ngl takes a number, auto or all, not {word!r}") from None


def thread_count(threads: int) -> int:
    from puna.kernels.cpu.host import usable_cores

    return threads if threads > 0 else usable_cores()


def note_long_context(model: "Model", context: int) -> None:
    if context > model.context:
        terminal.note(f"-c {context} is more than the {model.context} tokens that the model was trained on")


def open_named(path: Path | None, repo: str | None, offline: bool) -> "ModelSource":
    from puna.engine.model import open_source
    from puna.models.locate import STARTER

    if path is None and repo is None:
        terminal.note(f"No model given: using {STARTER}")
    return open_source(path, repo, offline)
