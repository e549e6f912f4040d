"""Reads what the user types in a chat, with editing and a history."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from puna.commands import terminal
from puna.errors import one_line


def line_editor(commands: Iterable[str]) -> Callable[[], str]:
    """A function that waits for one message. Ctrl-D raises EOFError, and Ctrl-C KeyboardInterrupt."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter", filter=Condition(lambda: session.default_buffer.document.char_before_cursor == "\\"))
    def _continued(event: KeyPressEvent) -> None:
        event.current_buffer.delete_before_cursor()
        event.current_buffer.insert_text("\n")

    session: PromptSession[str] = PromptSession(
        [("bold", "> ")],
        history=_history(),
        key_bindings=keys,
        completer=_Commands(commands),
        complete_style=CompleteStyle.READLINE_LIKE,
        complete_while_typing=False,
        enable_suspend=True,
        output=None if sys.stdout.isatty() else create_output(sys.stderr),
    )
    return session.prompt


class _Commands(Completer):
    """Completes a command, and then a file's name."""

    def __init__(self, commands: Iterable[str]) -> None:
        self._commands = list(commands)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if space and word in ("/save", "/load"):
            for found in PathCompleter(expanduser=True).get_completions(Document(rest), complete_event):
                yield Completion(found.text, found.start_position, one_line(found.display_text))
        elif word and not space:
            yield from (Completion(name, -len(word)) for name in self._commands if name.startswith(word))


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # neither a full disk nor a bad byte must end the chat
            _make_private(Path(os.fsdecode(self.filename)))
            super().store_string(string)


def _history() -> History:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    if name := os.environ.get("PUNA_HISTORY", str(state / "puna" / "history")):
        try:
            _make_private(Path(name))
            return _History(name)
        except OSError as error:
            terminal.note(f"{name}: {error.strerror}, so what you type will not be remembered")
    return InMemoryHistory()


def _make_private(path: Path) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    if path.is_file():  # as /dev/null is not
        path.chmod(0o600)
