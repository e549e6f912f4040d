import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from typing import Any, NamedTuple

import openai
import pytest

from puna import Model, load
from puna.server import app
from puna.server.responder import Defaults, Responder
from tests.commands.conftest import puna, refusal  # noqa: F401
from tests.tiny_model import write_tiny

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "<assistant>{{ mood }}{% if enable_thinking %}<think>{% endif %}"
)


class Running(NamedTuple):
    client: openai.OpenAI
    address: tuple[str, int]
    model: Model
    server: Any


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    metadata = {"tokenizer.chat_template": TEMPLATE, "llama.context_length": 1 << 20}
    return write_tiny(tmp_path_factory.mktemp("served") / "tiny.gguf", metadata=metadata)


@pytest.fixture(scope="session")
def alone(chatty):
    """The same model, for what a request gets when it has it to itself."""
    with load(chatty, device="none", threads=1) as model:
        yield model


@contextmanager
def serving(path, keys=(), max_bytes=1 << 20, max_sequences=256, **loading):
    with load(path, device="none", threads=1, **loading) as model, app.listen("127.0.0.1", 0) as listener:
        server = app.Server(Responder(model, Defaults("tiny")), keys, max_bytes, max_sequences)
        thread = threading.Thread(target=server.run, args=([listener],))
        url, address = f"{app.url_of(listener)}/v1", listener.getsockname()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)  # an idle reader soon fills it
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=120) as client:
                yield Running(client, address, model, server)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def served(chatty):
    with serving(chatty) as running:
        yield running


def start(*words, **settings):
    command = [sys.executable, "-m", "puna", *map(str, words)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **settings)


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def until_idle(model):
    until(lambda: not model.busy and not model.occupancy.held_pages)
