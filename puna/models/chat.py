"""A conversation to tokens, through the model's own chat template."""

import json
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from puna.errors import PunaError
from puna.models.source import ModelSource
from puna.models.tokenizer import Spellings, Tokenizer, check_text

MAX_SECONDS = 5.0
RESERVED = frozenset({"messages", "add_generation_prompt", "bos_token", "eos_token"})
"""The template's variables that are not the caller's to set."""

# While the template runs, control tokens within messages are spelled as one lone surrogate a byte.
# No valid text holds those, so they neither match a token nor are mistaken for the user's own characters.
_DISGUISE = 0xD800
_DISGUISED = re.compile("[\ud800-\ud8ff]+")


class Message(TypedDict):
    role: str
    content: str
    reasoning_content: NotRequired[str]
    """What the assistant thought before it answered. Most templates leave out that of earlier turns."""
    name: NotRequired[str]


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in ("role", "content"))


class ChatTemplate:
    def __init__(self, source: ModelSource, tokenizer: Tokenizer) -> None:
        self._source = source
        self._tokenizer = tokenizer
        self._text = source.text("tokenizer.chat_template")
        self._tags = Spellings(set(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", self._text)))
        self._worker: _Worker | None = None
        self._lock = threading.Lock()

    @classmethod
    def of(cls, source: ModelSource, tokenizer: Tokenizer) -> "ChatTemplate | None":
        return cls(source, tokenizer) if source.text("tokenizer.chat_template", "").strip() else None

    def encode(self, messages: Sequence[Message], variables: Mapping[str, object] | None = None) -> list[int]:
        """The prompt for the assistant's next turn. Only the template's own text yields control tokens.

        `variables` are JSON values for the template, such as enable_thinking. Any thread may call this.
        """
        tokenizer = self._tokenizer
        if not all(map(is_message, messages)):
            raise PunaError("each message needs a role and a content, both of them text")
        text = self.render(self._hidden(list(messages)), self._hidden(variables or {}))
        parts = tokenizer.split_special(text, parse_special=True)
        tokens = tokenizer.encode_parts(
            part if isinstance(part, int) else self._reveal(part) for part in parts
        )
        start = next((index for index, token in enumerate(tokens) if token != tokenizer.bos), len(tokens))
        if tokenizer.bos is not None and (start or tokenizer.add_bos):
            return [tokenizer.bos, *tokens[start:]]
        return tokens

    def render(self, messages: Sequence[Message], variables: Mapping[str, object] | None = None) -> str:
        tokenizer = self._tokenizer
        if taken := RESERVED.intersection(variables or ()):
            raise PunaError(f"the template variable {min(taken)} is puna's to set")
        variables = {
            "messages": list(messages),
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **(variables or {}),
        }
        for name, token in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)):
            if token is not None:
                variables[name] = tokenizer.piece(token, special=True).decode(errors="replace")
        with self._lock:
            # A worker that is interrupted, or that fails, is dropped: it may still owe a reply.
            worker, self._worker = self._worker or _Worker(), None
            reply = worker.ask({"template": self._text, "variables": variables, "seconds": MAX_SECONDS})
            if reply is None:
                raise self._source.error(
                    f"the chat template was stopped at its limits ({MAX_SECONDS:g} s, or its share of memory)"
                )
            self._worker = worker
        if "error" in reply:
            reason = " ".join(reply["error"].split())
            raise self._source.error(f"the chat template failed: {reason}")
        return reply["text"]

    def _hidden(self, value: object, depth: int = 0) -> Any:
        """A JSON value, with the control tokens in all its text disguised."""
        if depth > 64:
            raise PunaError("the messages or the template's variables are nested too deeply")
        if isinstance(value, str):
            return self._hide(value)
        if isinstance(value, Mapping):
            return {self._hide(str(key)): self._hidden(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(item, depth + 1) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise PunaError(f"a chat template takes only JSON values, not {type(value).__name__}")

    def _hide(self, text: str) -> str:
        for spelling in self._tokenizer.controls.found_in(check_text(text)):
            text = text.replace(spelling, _disguise(spelling))
        # A template that joins messages, or deletes words from them, might complete a control token.
        # So no bracket stays open, but for the tags that are tokens anyway or that the template looks for.
        kept = [*self._tokenizer.user_defined.found_in(text), *self._tags.found_in(text)]
        text = _without_brackets(text)
        for tag in kept:
            text = text.replace(_without_brackets(tag), tag)
        return text

    def _reveal(self, text: str) -> str:
        def undo(match: re.Match[str]) -> str:
            return bytes(ord(character) - _DISGUISE for character in match[0]).decode(errors="replace")

        return check_text(_DISGUISED.sub(undo, text))


def _disguise(text: str) -> str:
    return "".join(chr(_DISGUISE + byte) for byte in text.encode())


def _without_brackets(text: str) -> str:
    return text.replace("<", _disguise("<")).replace("[", _disguise("["))


class _Worker:
    """A process that runs template_worker.py for as long as this object lives."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("template_worker.py"))]
        pipe = subprocess.PIPE
        # In a group of its own, it outlives the Ctrl-C that ends one answer of a chat.
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, process_group=0
        )
        weakref.finalize(self, _stop, self._process)

    def ask(self, request: Mapping[str, object]) -> dict[str, str] | None:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        return json.loads(line) if line.endswith(b"\n") else None


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()
