"""The chat that `puna run` holds on a terminal."""

import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from puna.commands import terminal
from puna.commands.replies import Replier
from puna.commands.saved_chats import ChatFile
from puna.engine.settings import reseeded
from puna.errors import PunaError
from puna.models.chat import Message
from puna.models.tokenizer import check_text

COMMANDS = {
    "/retry": "Answer the last message again.",
    "/undo": "Take back the last message, /retry, /clear or /load.",
    "/clear": "Start afresh.",
    "/save [FILE]": "Save the chat as JSON.",
    "/load FILE": "Go on with a saved chat.",
    "/help": "Show this.",
    "/exit": "Leave, as Ctrl-D does.",
}
KEYS = """
Alt-Enter, or \\ and Enter, starts a new line. Pasted lines stay one message.
Ctrl-C stops a reply. Up and Ctrl-R bring back what you typed before.
To send a message that looks like a command, put a space first."""

_COMMAND = re.compile(r"(/[a-z]+|/\?)(?: +(.*?))?\s*")


class _State(NamedTuple):
    messages: tuple[Message, ...]
    """The last is the user's if it got no answer."""
    file: ChatFile
    """Shared by all the states of one chat."""


class Conversation:
    def __init__(self, replier: Replier, variables: dict[str, object], opening: list[Message]) -> None:
        self._replier = replier
        self._variables = variables
        self._states = [_State(tuple(opening), ChatFile())]  # the last is the present one, and /undo drops it
        self._retries = 0

    @property
    def messages(self) -> tuple[Message, ...]:
        return self._states[-1].messages

    def run(self, read: Callable[[], str], first: str | None = None) -> None:
        """Until /exit or the end of input. Nothing that a line causes to fail ends the chat."""
        terminal.note("Type a message, or /help. Ctrl-C stops a reply, and Ctrl-D leaves.")
        while True:
            try:
                terminal.note("")
                if first is not None:
                    text, first = first, None
                    self._send(text)
                else:
                    self._obey(read())
            except EOFError:
                return
            except KeyboardInterrupt:
                terminal.note("To leave, press Ctrl-D or type /exit.")
            except PunaError as error:
                terminal.note(f"puna: {error}")

    def _obey(self, line: str) -> None:
        match found.groups("") if (found := _COMMAND.fullmatch(check_text(line))) else None:
            case None if line.strip():
                self._send(line[1:] if line.startswith(" /") else line)
            case "/retry" | "/regen", "":
                self._retry()
            case "/undo", "":
                self._undo()
            case "/clear", "":
                self._states.append(self._states[0]._replace(file=ChatFile()))
                terminal.note("The chat is cleared. /undo brings it back.")
            case "/save", name:
                self._save(name)
            case "/load", name if name:
                self._load(_path(name))
            case "/help" | "/?", _:
                for text in [f"{name:14}{help}" for name, help in COMMANDS.items()] + KEYS.splitlines():
                    terminal.note(text)
            case "/exit" | "/quit", "":
                raise EOFError
            case name, _:
                usage = next((usage for usage in COMMANDS if usage.split()[0] == name), None)
                raise PunaError(f"write {usage}" if usage else f"{name} is not a command; see /help")

    def _send(self, text: str) -> None:
        """A message that got no answer gives way, since many templates insist on taking turns."""
        self._retries = 0
        self._answer((*_without_last(self.messages, "user"), Message(role="user", content=text)))

    def _retry(self) -> None:
        messages = _without_last(self.messages, "assistant")
        if not messages or messages[-1]["role"] != "user":
            raise PunaError("there is no message to answer again")
        self._retries += 1
        self._answer(messages)

    def _answer(self, messages: tuple[Message, ...]) -> None:
        self._states.append(self._states[-1]._replace(messages=messages))
        replier = replace(self._replier, sampling=reseeded(self._replier.sampling, self._retries))
        with _noting_interrupts() as interrupted, terminal.without_echo():
            prompt = replier.model.encode(messages, self._variables)
            if len(prompt) >= replier.context:
                self._say_full(f"Not answered: the chat has {len(prompt)} tokens, and the context")
                return
            reply = replier.reply(prompt, interrupted)
            if reply.answer or reply.reasoning:
                message = Message(role="assistant", content=reply.answer)
                if reply.reasoning:
                    message["reasoning_content"] = reply.reasoning
                self._states[-1] = self._states[-1]._replace(messages=(*messages, message))
        generation = reply.generation
        if generation.error:
            raise generation.error
        used = f"context {len(prompt) + len(generation.tokens)} of {replier.context}"
        terminal.aside(" | ".join([*reply.rates(brief=True), used]) + "\n")
        if replier.filled_context(reply):
            self._say_full("Stopped: the context")
        elif generation.finish_reason == "length":
            terminal.note(f"Stopped: -n {replier.max_tokens} reached.")
        elif not (reply.answer or reply.reasoning):
            terminal.note("There was no answer. /retry asks again; a new message replaces that one.")
        elif generation.finish_reason == "cancelled":
            terminal.note("Stopped. The reply so far stays in the chat.")

    def _say_full(self, opening: str) -> None:
        context, most = self._replier.context, self._replier.model.context
        terminal.note(f"{opening} of {context} is full.")
        terminal.note("Nothing has been dropped. /undo takes back a message, and /clear starts afresh.")
        if context < most:
            terminal.note(f"To go on, /save the chat and /load it with a larger -c, up to {most}.")

    def _undo(self) -> None:
        if len(self._states) == 1:
            raise PunaError("there is nothing to take back")
        self._states.pop()
        self._recall("Taken back")

    def _save(self, name: str) -> None:
        path = self._states[-1].file.write(_path(name) if name else None, self.messages)
        terminal.note(f"Saved {_count(self.messages)} to {path}.")

    def _load(self, path: Path) -> None:
        file = ChatFile()
        self._states.append(_State(tuple(file.read(path)), file))
        self._recall(f"Loaded {path}")

    def _recall(self, event: str) -> None:
        terminal.note(f"{event}. The chat has {_count(self.messages)}.")
        for message in self.messages[-2:]:
            text = " ".join(message["content"].split())
            terminal.aside(f"  {message['role']}: {text[:60]}{'...' if text[60:] else ''}\n")
        if self.messages and self.messages[-1]["role"] == "user":
            terminal.note("The last has no answer yet: /retry asks for one.")


def _without_last(messages: tuple[Message, ...], role: str) -> tuple[Message, ...]:
    return messages[:-1] if messages and messages[-1]["role"] == role else messages


def _count(messages: tuple[Message, ...]) -> str:
    return f"{len(messages)} message{'' if len(messages) == 1 else 's'}"


def _path(name: str) -> Path:
    if "\0" in name:
        raise PunaError("a file's name cannot hold a zero byte")
    quoted = name[0] == name[-1] in "'\""
    return Path(os.path.expanduser(name[1:-1] if quoted else name))


@contextmanager
def _noting_interrupts() -> Iterator[Callable[[], bool]]:
    """Ctrl-C is only noted, so that a reply ends between two steps, with all its text accounted for."""
    signals: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: signals.append(number))
    try:
        yield lambda: bool(signals)
    finally:
        signal.signal(signal.SIGINT, before)
