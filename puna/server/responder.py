"""Turns a request into generations."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

from puna.engine.model import Model
from puna.engine.settings import Constraint, Sampling, reseeded
from puna.models.chat import Message
from puna.models.reasoning import ReasoningSplitter, room_for_constraint
from puna.server.replies import Choice, Reply
from puna.server.requests import ChatRequest, Request, RequestError, TextRequest


@dataclass(frozen=True)
class Defaults:
    """What holds for a request that does not say otherwise."""

    name: str
    """The model's, as requests give it."""
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    context: int | None = None
    stops: Sequence[str] = ()
    constraint: Constraint | None = None
    variables: Mapping[str, object] = field(default_factory=dict)
    splits_reasoning: bool = True


class Prepared(NamedTuple):
    """A request with its slow work done."""

    request: Request
    prompts: list[list[int]]
    sampling: Sampling
    constraint: Constraint | None


@dataclass(frozen=True)
class Responder:
    """Any thread may use it while another steps the model."""

    model: Model
    defaults: Defaults

    def check_name(self, name: str | None) -> None:
        if name and name != self.defaults.name:
            problem = f"the model is {self.defaults.name!r}, not {name[:100]!r}; --alias renames it"
            raise RequestError(problem, 404, "model")

    def prepare(self, request: Request) -> Prepared:
        defaults = self.defaults
        self.check_name(request.model)
        sampling = replace(defaults.sampling, **request.sampling)
        constraint = request.constraint() or defaults.constraint
        if isinstance(request, TextRequest):
            prompts = [self.model.encode(p) if isinstance(p, str) else p for p in request.prompt]
        else:
            assert isinstance(request, ChatRequest)
            messages = [message.model_dump(exclude_none=True) for message in request.messages]
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
            # Reasoning cannot come first if the constraint binds from the first token.
            variables: dict[str, object] = {"enable_thinking": False} if constraint else {}
            variables |= {**defaults.variables, **request.chat_template_kwargs}
            prompts = [self.model.encode(cast(list[Message], messages), variables)]
        return Prepared(request, prompts, sampling, constraint)

    def start(self, prepared: Prepared) -> Reply:
        (request, prompts, sampling, constraint), defaults = prepared, self.defaults
        limit = defaults.max_tokens if request.max_tokens in (None, -1) else request.max_tokens
        reply = Reply(request, [], self.model.tokenizer)
        splits = isinstance(request, ChatRequest)
        if splits and constraint:
            prompts[0], after = room_for_constraint(self.model.tokenizer, prompts[0])
            constraint, splits = replace(constraint, after=after), bool(after)
        try:
            for index in range(request.choices):
                prompt = prompts[index // request.n]
                generation = self.model.generate(
                    prompt,
                    max_tokens=limit,
                    context=defaults.context,
                    sampling=reseeded(sampling, index),
                    stop=request.stop or defaults.stops,
                    share_prefix=request.cache_prompt,
                    constraint=constraint,
                    logprobs=request.alternatives,
                )
                splitter = None
                if splits and defaults.splits_reasoning:
                    splitter = ReasoningSplitter.after(self.model.tokenizer, prompt)
                reply.choices.append(Choice(index, generation, len(prompt), splitter))
        except BaseException:
            reply.close()
            raise
        return reply


def shorten_turns() -> None:
    """A step lets go of the GIL a dozen times, and a tokenizing thread would keep it for 5 ms each time."""
    sys.setswitchinterval(1e-4)
