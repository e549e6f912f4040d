"""One reply: generating it, showing it as it comes, and saying how it went."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from io import StringIO
from typing import TYPE_CHECKING, Any

from puna.commands import terminal
from puna.engine.settings import Constraint, Sampling

if TYPE_CHECKING:
    from puna import Generation, Model
    from puna.engine.answer import Alternative, TokenLogprob


@dataclass(frozen=True)
class Reply:
    reasoning: str
    answer: str
    generation: "Generation"

    def rates(self, brief: bool = False) -> list[str]:
        timing, parts = self.generation.timing, []
        if new := timing.prompt_tokens - timing.cached_tokens:
            parts.append(
                f"prompt {new} {'new' if brief else 'tokens'}, {new / timing.prompt_seconds:,.1f} t/s"
            )
        if timing.generated_tokens and timing.generation_seconds:
            rate = timing.generated_tokens / timing.generation_seconds
            parts.append(
                f"{'reply' if brief else 'generation'} {len(self.generation.tokens)} tokens, {rate:,.1f} t/s"
            )
        if timing.drafted:
            parts.append(f"{timing.accepted} of {timing.drafted} drafted tokens accepted")
        return parts


@dataclass(frozen=True)
class Replier:
    """A model, with what the command line asks of all its replies."""

    model: "Model"
    splits_reasoning: bool
    templated: bool
    context: int
    max_tokens: int | None
    sampling: Sampling
    stops: Sequence[str]
    constraint: Constraint | None
    special: bool
    logprobs: int | None
    share_prefix: bool

    def reply(self, prompt: list[int], interrupted: Callable[[], bool] = lambda: False) -> Reply:
        """The answer goes to standard output, and any reasoning to standard error."""
        from puna.models.reasoning import ReasoningSplitter, room_for_constraint

        model, constraint, splits = self.model, self.constraint, self.splits_reasoning
        if constraint and self.templated:
            prompt, after = room_for_constraint(model.tokenizer, prompt)
            constraint, splits = replace(constraint, after=after), splits and bool(after)
        splitter = ReasoningSplitter.after(model.tokenizer, prompt) if splits else None
        generation = model.generate(
            prompt,
            max_tokens=self.max_tokens,
            context=self.context,
            sampling=self.sampling,
            stop=self.stops,
            special=self.special,
            share_prefix=self.share_prefix,
            constraint=constraint,
            logprobs=self.logprobs,
        )
        screen, reasoning, answer, last = _Screen(), StringIO(), StringIO(), False
        try:
            while not last:
                model.step()
                if interrupted():
                    generation.close()
                last = generation.finish_reason is not None
                text, records = generation.take()
                thought, said = splitter.add(text, last) if splitter else ("", text)
                reasoning.write(thought)
                answer.write(said)
                if self.logprobs is None:
                    screen.show(thought, said)
                else:
                    screen.show("", "".join(map(_json_line, records)))
        finally:
            generation.close()
            screen.end_line()
        return Reply(reasoning.getvalue(), answer.getvalue(), generation)

    def filled_context(self, reply: Reply) -> bool:
        generation = reply.generation
        return generation.finish_reason == "length" and len(generation.tokens) != self.max_tokens


class _Screen:
    def __init__(self) -> None:
        self._reasoning = False
        self._line_open = False

    def show(self, reasoning: str, answer: str) -> None:
        if reasoning:
            if not self._reasoning:
                self.end_line()
                terminal.aside("[Thinking]\n")
            terminal.aside(reasoning)
            self._reasoning, self._line_open = True, not reasoning.endswith("\n")
        if answer:
            if self._reasoning:
                terminal.aside("\n[Answer]\n")
            terminal.show(answer)
            self._reasoning, self._line_open = False, not answer.endswith("\n")

    def end_line(self) -> None:
        """On standard error, so that standard output gets the answer and nothing else."""
        if self._line_open:
            terminal.note("")
        self._line_open = False


def _json_line(record: "TokenLogprob") -> str:
    def entry(token: "TokenLogprob | Alternative") -> dict[str, Any]:
        return {"id": token.id, "token": token.bytes.decode(errors="replace"), "logprob": token.logprob}

    return json.dumps(entry(record) | {"top_logprobs": [entry(token) for token in record.top]}) + "\n"
