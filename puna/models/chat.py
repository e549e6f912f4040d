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
from typing import TypedDict

from puna.models.source import ModelSource
from puna.models.tokenizer import Tokenizer, check_text

MAX_SECONDS = 5.0

# While the template runs, control tokens within messages are spelled as one lone surrogate a byte.
# No valid text holds those, so they neither match a token nor are mistaken for the user's own characters.
_DISGUISE = 0xD800
_DISGUISED = re.compile("[\ud800-\ud8ff]+")


class Message(TypedDict):
    role: str
    content: str


class ChatTemplate:
    def __init__(self, source: ModelSource, tokenizer: Tokenizer) -> None:
        self._source = source
        self._tokenizer = tokenizer
        self._worker: _Worker | None = None
        self._lock = threading.Lock()

    @classmethod
    def of(cls, source: ModelSource, tokenizer: Tokenizer) -> "ChatTemplate | None":
        return cls(source, tokenizer) if source.text("tokenizer.chat_template", "").strip() else None

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The prompt for the assistant's next turn. Only the template's own text yields control tokens."""
        tokenizer = self._tokenizer
        text = self.render(
            [Message(role=self._hide(m["role"]), content=self._hide(m["content"])) for m in messages]
        )
        parts = tokenizer.split_special(text, parse_special=True)
        tokens = tokenizer.encode_parts(
            part if isinstance(part, int) else self._reveal(part) for part in parts
        )
        start = next((index for index, token in enumerate(tokens) if token != tokenizer.bos), len(tokens))
        return (
            [tokenizer.bos, *tokens[start:]]
            if tokenizer.bos is not None and (start or tokenizer.add_bos)
            else tokens
        )

    def render(self, messages: Sequence[Message]) -> str:
        tokenizer = self._tokenizer
        variables = {
            "messages": list(messages),
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        for name, token in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)):
            if token is not None:
                variables[name] = tokenizer.piece(token, special=True).decode(errors="replace")
        template = self._source.text("tokenizer.chat_template")
        with self._lock:
            # A worker that is interrupted, or that fails, is dropped: it may still owe a reply.
            worker, self._worker = self._worker or _Worker(), None
            reply = worker.ask({"template": template, "variables": variables, "seconds": MAX_SECONDS})
            if reply is None:
                raise self._source.error(
                    f"the chat template was stopped at its limits ({MAX_SECONDS:g} s, or its share of memory)"
                )
            self._worker = worker
        if "error" in reply:
            reason = "".join(c if c.isprintable() else " " for c in reply["error"])
            raise self._source.error(f"the chat template failed: {reason}")
        return reply["text"]

    def _hide(self, text: str) -> str:
        controls = self._tokenizer.controls
        check_text(text)
        for spelling in controls:
            if spelling in text:
                text = text.replace(spelling, _disguise(spelling))
        # The start of a control token, at the very end, might be completed by the next message.
        body = text.rstrip()
        for start in range(max(0, len(body) - len(controls[0])), len(body)) if controls else ():
            if body[start] in "<[" and any(spelling.startswith(body[start:]) for spelling in controls):
                return text[:start] + _disguise(text[start]) + text[start + 1 :]
        return text

    def _reveal(self, text: str) -> str:
        def undo(match: re.Match[str]) -> str:
            return bytes(ord(character) - _DISGUISE for character in match[0]).decode(errors="replace")

        return check_text(_DISGUISED.sub(undo, text))


def _disguise(text: str) -> str:
    return "".join(chr(_DISGUISE + byte) for byte in text.encode())


class _Worker:
    """A process that runs template_worker.py for as long as this object lives."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("template_worker.py"))]
        pipe = subprocess.PIPE
        # In a session of its own, it outlives the Ctrl-C that ends one answer of a chat.
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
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
