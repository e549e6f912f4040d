"""A loaded model: the API that the commands, and other programs, are built on."""

import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache, partial
from operator import index
from pathlib import Path
from typing import Self, cast
from weakref import WeakValueDictionary

from puna.engine.answer import Answer
from puna.engine.constraints import Guides
from puna.engine.devices import Wishes, gpu_index, open_backend, place
from puna.engine.draft_model import DraftModel, check_vocabularies
from puna.engine.generation import Generation
from puna.engine.loop import Engine, Occupancy
from puna.engine.placement import Fitter, Placement
from puna.engine.request import Request
from puna.engine.runner import Runner
from puna.engine.sampling import Sampler
from puna.engine.scheduler import MAX_SEQUENCES
from puna.engine.settings import Constraint, Sampling, check_number
from puna.engine.speculation import COSTS, Speculator
from puna.errors import PunaError
from puna.kernels.draws import MAX_ALTERNATIVES
from puna.kernels.formats.cache import cache_type
from puna.models.architectures import describe
from puna.models.chat import ChatTemplate, Message
from puna.models.loader import load_decoder
from puna.models.locate import open_model
from puna.models.lora import Lora, adapted
from puna.models.source import ModelSource
from puna.models.tokenizer import Tokenizer

_log = logging.getLogger("puna")


class Model:
    """Made by `load`. Any thread may start and close generations, while one at a time advances them."""

    def __init__(
        self,
        source: ModelSource,
        tokenizer: Tokenizer,
        runner: Runner,
        step_tokens: int,
        max_sequences: int = MAX_SEQUENCES,
        speculator: Speculator | None = None,
    ) -> None:
        self.source = source
        self.tokenizer = tokenizer
        self.runner = runner
        self.step_tokens = step_tokens
        self.context = runner.architecture.context
        """The length that the model was trained on."""
        self.placement: Placement | None = None
        self.device = f"{runner.backend.name} ({runner.backend.description})"
        self._engine = Engine(runner, step_tokens, max_sequences, speculator)
        self._drafter = speculator and speculator.model
        self._generations: WeakValueDictionary[int, Generation] = WeakValueDictionary()
        self._guides = Guides(tokenizer)
        self._spell = [lru_cache(1 << 16)(partial(tokenizer.piece, special=shown)) for shown in (False, True)]

    @cached_property
    def template(self) -> ChatTemplate | None:
        return ChatTemplate.of(self.source, self.tokenizer)

    def encode(
        self, prompt: str | Sequence[Message], variables: Mapping[str, object] | None = None
    ) -> list[int]:
        """Control tokens are recognized in raw text, but not within the messages of a conversation."""
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, parse_special=True)
            repeats_bos = self.tokenizer.add_bos and tokens[1:2] == [self.tokenizer.bos]
            return tokens[repeats_bos:]
        if self.template is None:
            raise self.source.error("the model has no chat template, so it can only continue raw text")
        return self.template.encode(prompt, variables)

    def generate(
        self,
        prompt: str | Sequence[Message] | Sequence[int],
        *,
        max_tokens: int | None = None,
        context: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] = (),
        special: bool = False,
        share_prefix: bool = False,
        constraint: Constraint | None = None,
        logprobs: int | None = None,
        variables: Mapping[str, object] | None = None,
    ) -> Generation:
        """Continue a text or a list of token ids, or answer a conversation.

        `context` limits prompt and answer together. `special` shows control tokens. `share_prefix` skips what
        other such requests have computed already, at the price of rounding that depends on them.
        `logprobs` asks for each token's log-probability, and that many alternatives. `variables` go to the
        chat template.
        """
        tokens = self._tokens(prompt, variables)
        context = self.context if context is None else context
        self.runner.architecture.check_context(context)
        if not tokens:
            raise PunaError("the prompt is empty")
        if len(tokens) >= context:
            raise PunaError(
                f"the prompt has {len(tokens)} tokens, which leaves no room in a context of {context}; "
                "shorten it or raise the context (-c)"
            )
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, 0, math.inf, whole=True)
        if not isinstance(sampling, Sampling | None):
            raise PunaError("sampling should be a puna.Sampling, such as Sampling(temperature=0)")
        if not isinstance(constraint, Constraint | None):
            raise PunaError("constraint should be a puna.Constraint, such as Constraint.json(schema)")
        if logprobs is not None:
            check_number("the number of alternatives", logprobs, 0, MAX_ALTERNATIVES, whole=True)
        guide = self._guides.start(constraint) if constraint else None
        request = Request(
            tokens,
            max_length=context if max_tokens is None else min(context, len(tokens) + max_tokens),
            shares_prefix=share_prefix,
            sampler=Sampler(sampling or Sampling(), self.source, self.tokenizer, guide, logprobs),
            end_tokens=self.tokenizer.end_tokens,
            answer=Answer([stop] if isinstance(stop, str) else list(stop), self._spell[bool(special)]),
        )
        generation = self._generations[id(request)] = Generation(self._engine, request)
        self._engine.submit(request)
        return generation

    def step(self) -> list[Generation]:
        """Advance all open generations once. Those that gained text or finished in this step are returned."""
        found = map(self._generations.get, map(id, self._engine.step()))
        return [generation for generation in found if generation is not None]

    @property
    def busy(self) -> bool:
        """`step` has something to do."""
        return self._engine.busy

    @property
    def occupancy(self) -> Occupancy:
        return self._engine.occupancy

    def close(self) -> None:
        """Give back the device's memory and threads."""
        if self._drafter:
            self._drafter.runner.close()
        self.runner.close()
        vars(self).pop("template", None)  # and with it, its process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tokens(
        self, prompt: str | Sequence[Message] | Sequence[int], variables: Mapping[str, object] | None
    ) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(prompt)
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return self.encode(cast(Sequence[Message], prompt), variables)
        if not isinstance(prompt, bytes | bytearray):  # they would pass for token ids
            with suppress(TypeError):
                return list(map(index, cast(Sequence[int], prompt)))
        raise PunaError("the prompt should be text, a list of messages or a list of token ids")


def open_source(path: str | os.PathLike[str] | None, repo: str | None, offline: bool = False) -> ModelSource:
    """A model's header, with its weights still on disk."""
    if path is not None and repo is None and os.fspath(path).startswith("random:"):
        from puna.models.random_weights import random_model

        return random_model(os.fspath(path))
    return open_model(None if path is None else Path(path), repo, offline=offline)


def load(
    model: str | os.PathLike[str] | ModelSource | None = None,
    *,
    repo: str | None = None,
    offline: bool = False,
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    cpu_experts: int | None = None,
    context: int | None = None,
    step_tokens: int | None = None,
    key_type: str = "f16",
    value_type: str = "f16",
    max_sequences: int = MAX_SEQUENCES,
    cache_tokens: int | None = None,
    quantize: str | None = None,
    lora: Sequence[Lora] = (),
    lookup: bool = False,
    draft: str | os.PathLike[str] | ModelSource | None = None,
    draft_tokens: int | None = None,
    prepare_chat: bool = False,
    notify: Callable[[str], None] = _log.warning,
) -> Model:
    """Load a GGUF file, a Hugging Face folder, random:SHAPE:TYPE or a `repo`; with none, the starter model.

    `device` is "auto", "none" for the CPU, or a GPU such as "CUDA0". `step_tokens` is the most that one step
    computes. `key_type` and `value_type` are what the cache holds. `prepare_chat` compiles the chat template
    while the weights load, rather than at its first use. `notify` hears of slow or unexpected things, such as
    a GPU that cannot be used. `max_sequences` generate at once, and the cache grows to `cache_tokens`.
    `quantize` names a type for float weights. `lookup` guesses tokens from the context, and a `draft` model
    by writing ahead, at most `draft_tokens` at a time. `gpu_layers` and `cpu_experts` split the model
    between GPU and CPU; by default the GPU gets what fits beside a cache of `context` tokens. `lora` lists
    GGUF adapters, each a path or a path and a scale.
    """
    positive = {"step_tokens": step_tokens, "max_sequences": max_sequences, "cache_tokens": cache_tokens}
    counts = {"gpu_layers": gpu_layers, "cpu_experts": cpu_experts, "context": context}
    for name, count in (positive | counts).items():
        if count is not None and count < (least := int(name in positive)):
            raise PunaError(f"{name} should be at least {least}, not {count}")
    if draft_tokens is not None:
        check_number("the number of draft tokens", draft_tokens, 0, 64, whole=True)
    source = model if isinstance(model, ModelSource) else open_source(model, repo, offline)
    if draft is not None:
        draft = draft if isinstance(draft, ModelSource) else open_source(draft, None)
        check_vocabularies(source, draft)
    source = adapted(source, lora)
    architecture = describe(source, context).with_cache_types(cache_type(key_type), cache_type(value_type))
    with ThreadPoolExecutor(1) as background, ExitStack() as on_failure:
        tokenizer = background.submit(Tokenizer, source)
        template = background.submit(
            lambda: _compiled_template(source, tokenizer.result()) if prepare_chat else None
        )
        on_cpu = gpu_index(device) is None or gpu_layers == 0
        backend = open_backend("none" if on_cpu else device, threads, notify)
        on_failure.callback(backend.close)
        tokenizer.result()  # a fault in it is reported before any weight is read
        if quantize:
            from puna.models.conversion.at_load import quantized

            gpu = None if backend.name == "CPU" else gpu_index(device)
            source = quantized(source, quantize, gpu, threads, notify)
        small = draft and describe(draft).with_cache_types(cache_type(key_type), cache_type(value_type))
        beside = Fitter(draft, small) if draft and small else None
        wishes = Wishes(
            gpu_layers, cpu_experts, cache_tokens or context, step_tokens, threads, device, beside
        )
        runner, placement = place(source, architecture, backend, wishes, notify, on_failure)
        backend, step_tokens = runner.backend, placement.step_tokens(step_tokens)
        runner.cache.most_tokens = cache_tokens
        drafter = speculator = None
        if draft and small:
            drafting = Runner(load_decoder(draft, small, backend), backend)
            drafter = DraftModel(
                drafting, step_tokens, draft.weight_bytes / source.weight_bytes, architecture.vocabulary
            )
        if lookup or drafter:
            speculator = Speculator(
                COSTS["CPU" if placement.streams else backend.name], lookup, drafter, draft_tokens
            )
        loaded = Model(source, tokenizer.result(), runner, step_tokens, max_sequences, speculator)
        loaded.placement = placement
        if template.result():
            loaded.template = template.result()
        on_failure.pop_all()
    return loaded


def _compiled_template(source: ModelSource, tokenizer: Tokenizer) -> ChatTemplate | None:
    with suppress(PunaError):  # a fault matters only once the template is used, and is reported then
        if template := ChatTemplate.of(source, tokenizer):
            template.render([Message(role="user", content="")])
            return template
    return None
