"""A chat's file: a JSON list of messages, as OpenAI's API and transformers take them."""

import json
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from puna.errors import PunaError
from puna.models.chat import Message, is_message
from puna.storage import replacing
from puna.text_file import read_text


class ChatFile:
    """Where one chat is kept. It replaces no file but those that it read or wrote, and as it left them."""

    def __init__(self) -> None:
        self._latest: Path | None = None
        self._own: set[tuple[int, ...] | None] = {None}

    def read(self, path: Path) -> list[Message]:
        self._own.add(_stamp(path))
        messages = _read(path)
        self._latest = path
        return messages

    def write(self, path: Path | None, messages: Sequence[Message]) -> Path:
        path = path or self._latest or Path(datetime.now().strftime("chat-%Y%m%d-%H%M%S.json"))
        if _stamp(path) not in self._own:
            raise PunaError(f"{path} holds something else, so it is left alone; give another name")
        _write(path, messages)
        self._own.add(_stamp(path))
        self._latest = path
        return path


def _stamp(path: Path) -> tuple[int, ...] | None:
    if not os.path.exists(path):
        return None
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _read(path: Path) -> list[Message]:
    """Keys that puna does not know stay in their messages, and are saved again."""
    if not os.path.isfile(path):
        raise PunaError(f"{path}: {'not a file' if os.path.exists(path) else 'no such file'}")
    try:
        messages = json.loads(read_text(path.absolute()))
        json.dumps(messages, ensure_ascii=False).encode()  # JSON can spell half a surrogate pair
    except (ValueError, RecursionError) as error:
        raise PunaError(f"{path}: not a saved chat: {error}") from None
    if not isinstance(messages, list):
        raise PunaError(f"{path}: not a saved chat, which is a JSON list of messages")
    for number, message in enumerate(messages, 1):
        if not is_message(message):
            raise PunaError(f"{path}: message {number} needs a role and a content, both of them text")
    return messages


def _write(path: Path, messages: Sequence[Message]) -> None:
    """The file appears whole or not at all. A new one can be read only by its owner."""
    target = Path(os.path.realpath(path))
    try:
        with replacing(target) as temporary:
            temporary.touch(0o600, exist_ok=False)
            with temporary.open("w", encoding="utf-8", newline="\n") as file:
                print(json.dumps(list(messages), ensure_ascii=False, indent=2), file=file, flush=True)
                os.fsync(file.fileno())
            if target.exists():
                temporary.chmod(target.stat().st_mode & 0o777)
    except OSError as error:
        raise PunaError(f"{path}: not saved: {error.strerror}") from error
