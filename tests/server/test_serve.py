"""The command: its keys, its socket and its signals."""

import json
import os
import re
import signal
import socket

import pytest

from puna.commands.serve import KEY_VARIABLE, _keys
from puna.server import app
from tests.server.conftest import start
from tests.server.test_load import ENDLESS, fetch, send


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_by_its_flags_until_a_signal(chatty, stop):
    flags = ("-m", chatty, "-dev", "none", "-t", 1, "--port", 0, "--alias", "mine", "--regex", "[ab]*")
    key = {"Authorization": "Bearer secret"}
    with start("serve", *flags, env=os.environ | {KEY_VARIABLE: "secret"}) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving"))
            address = "127.0.0.1", int(re.fullmatch(r"Serving mine at http://127.0.0.1:(\d+)/v1\n", line)[1])
            assert fetch(address, ENDLESS)[0] == 401
            reply = json.loads(fetch(address, ENDLESS | {"max_tokens": 5}, **key)[1])
            assert reply["model"] == "mine" and re.fullmatch("[ab]{5,}", reply["choices"][0]["text"])
            with (
                send(address, ENDLESS | {"stream": True}, **key) as endless,
                send(address, ENDLESS | {"stream": True, "max_tokens": 300}, **key) as short,
            ):
                responses = endless.getresponse(), short.getresponse()
                process.send_signal(stop)
                assert responses[1].read().endswith(b"data: [DONE]\n\n")
                process.send_signal(stop)
                assert b"the server is shutting down" in responses[0].read()
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_a_port_in_use_is_one_line(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = refusal("serve", "-m", "absent.gguf", "--port", taken.getsockname()[1])
    assert "already in use; change --host or --port" in line


def test_an_exposed_server_without_a_key_is_warned_of(puna, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    command = ("serve", "-m", "absent.gguf", "--port", 0)
    assert "no API key" not in puna(*command).err
    monkeypatch.setattr(app, "is_loopback", lambda _: False)
    assert "no API key" in puna(*command).err and "no API key" not in puna(*command, "--api-key", "k").err


def test_keys_come_from_the_flag_a_file_or_the_environment(refusal, tmp_path, monkeypatch):
    file = tmp_path / "keys"
    file.write_text("one\r\n\r\n# for the laptop\r\n two \r\n", "utf-8-sig")
    monkeypatch.setenv(KEY_VARIABLE, "five")
    assert (_keys("three, four", file), _keys(None, None)) == (["three", "four", "one", "two"], ["five"])
    file.write_text("\n")
    monkeypatch.setenv(KEY_VARIABLE, "")
    for words in (["--api-key", ""], ["--api-key-file", file], []):
        assert "holds no API key" in refusal("serve", *words)
