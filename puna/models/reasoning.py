"""Tells a reply's reasoning from its answer, as the text arrives."""

from collections.abc import Sequence
from typing import NamedTuple

from puna.models.tokenizer import Tokenizer

TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
"""Most models', Mistral's and Gemma 4's. A tag opens reasoning only at the start of a reply."""

# gpt-oss writes a series of messages, each "<|channel|>NAME<|message|>TEXT<|end|>".
_CHANNEL, _BODY, _END = "<|channel|>", "<|message|>", "<|end|>"


class Parts(NamedTuple):
    reasoning: str
    answer: str


class ReasoningSplitter:
    """However a reply is cut up, the parts add up to the same. A reply with no reasoning passes unchanged."""

    def __init__(self, prompt: str = "") -> None:
        """Of the prompt, only the end matters: some templates open the tag themselves."""
        self._held = ""
        self._closer = _closer_for(prompt)
        """What ends the present section: None before the first, and "" if nothing does."""
        self._reasoning = self._closer is not None
        self._fresh = self._reasoning  # white space at the start of a section is layout

    @classmethod
    def after(cls, tokenizer: Tokenizer, prompt: Sequence[int]) -> "ReasoningSplitter":
        return cls(_ending(tokenizer, prompt))

    def add(self, text: str, last: bool = False) -> Parts:
        """What is now certain. `last` says that the reply has ended, and releases all that was held back."""
        self._held += text
        reasoning = answer = ""
        while self._closer is not None or self._open(last):
            body, closed = self._take(last)
            if self._closer != _BODY:
                body = body.lstrip() if self._fresh else body
                self._fresh &= not body
                if self._reasoning:
                    reasoning += body
                else:
                    answer += body
            if not closed:
                break
            self._reasoning = self._closer == _BODY and f"{_CHANNEL}analysis" in body
            self._closer = {_BODY: _END, _END: _BODY}.get(self._closer or "", "")
            self._fresh = True
        return Parts(reasoning, answer)

    def _open(self, last: bool) -> bool:
        """Settle how the reply begins, if that can be told yet."""
        start = self._held.lstrip()
        if tag := next((tag for tag in TAGS if start.startswith(tag)), None):
            self._held, self._closer, self._reasoning, self._fresh = start[len(tag) :], TAGS[tag], True, True
        elif start.startswith(_CHANNEL):
            self._closer = _BODY
        elif last or not any(tag.startswith(start) for tag in (*TAGS, _CHANNEL)):
            self._closer = ""
        return self._closer is not None

    def _take(self, last: bool) -> tuple[str, bool]:
        """The text that surely belongs to the present section, and whether the section has ended."""
        held, closer = self._held, self._closer
        if closer and closer in held:
            body, _, self._held = held.partition(closer)
            return body.rstrip() if self._reasoning else body, True
        end = len(held)
        if closer == _BODY:  # a header is read whole
            end = 0
        elif closer and not last:
            end = next(i for i in range(max(0, end - len(closer)), end + 1) if closer.startswith(held[i:]))
        body = held[:end].rstrip() if self._reasoning else held[:end]
        self._held = held[len(body) :]
        return body, False


def room_for_constraint(tokenizer: Tokenizer, prompt: list[int]) -> tuple[list[int], str]:
    """The prompt for a constrained answer, and the text after which the constraint holds.

    Reasoning that the template has opened runs its course first. Otherwise there is none, and the text is "".
    """
    ending = _ending(tokenizer, prompt)
    if ending.endswith("<|start|>assistant"):
        return prompt + tokenizer.encode(f"{_CHANNEL}final{_BODY}", add_bos=False, parse_special=True), ""
    return prompt, _closer_for(ending) or ""


def _ending(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    return b"".join(tokenizer.piece(token, special=True) for token in prompt[-32:]).decode(errors="replace")


def _closer_for(prompt: str) -> str | None:
    return next((closer for tag, closer in TAGS.items() if prompt.rstrip().endswith(tag)), None)
