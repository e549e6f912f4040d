import json
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from puna import Model
from puna.commands.run import RunFlags
from puna.engine.answer import Piece
from puna.engine.generation import Generation

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
FLAGS = ("--chat-template", TEMPLATE, "-s", 1, "--regex", "[a-z]{12}")


@pytest.fixture
def chat(puna, tiny, tmp_path, monkeypatch):
    """Holds a chat in which these lines are typed. One that is a function is called instead."""

    def hold(*lines, flags=FLAGS, model=tiny):
        left = [*lines, "/exit"]

        def read():
            while callable(line := left.pop(0)):
                line()
            return line

        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(RunFlags, "wants_chat", lambda *_: True)
        monkeypatch.setattr(sys, "stdin", None)
        monkeypatch.setattr("puna.commands.line_editor.line_editor", lambda _: read)
        outcome = puna("run", "-m", model, "-t", 1, *flags)
        assert (outcome.code, left) == (0, [])
        return outcome

    return hold


def saved(name):
    return [message["content"] for message in json.loads(Path(name).read_bytes())]


def test_a_turn_computes_only_what_is_new_and_a_saved_chat_goes_on_the_same(chat):
    _, out, err = chat("é" * 100, "/save 'a b.json'", " /two\nlines", "/save c", flags=(*FLAGS, "-sys", "s"))
    assert saved("c") == ["s", "é" * 100, out[:12], "/two\nlines", out[12:]]
    first, second = map(int, re.findall(r"prompt (\d+) new, .* t/s \| reply .* t/s", err))
    assert first > 200 and second < 50
    path = Path("a b.json")
    assert os.name != "posix" or path.stat().st_mode & 0o777 == 0o600
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert chat("/load a b.json", " /two\nlines").out == out[12:]


def test_retry_clear_and_undo(chat):
    lines = ("/undo", "/retry", "a", "/retry", "/save 1", "/clear", "/save 2", "/undo", "/undo", "/save 3")
    _, out, err = chat(*lines, flags=(*FLAGS, "-sys", "s"))
    assert out[:12] != out[12:]
    assert [saved(name) for name in "123"] == [["s", "a", out[12:]], ["s"], ["s", "a", out[:12]]]
    assert "nothing to take back" in err and "no message to answer again" in err


def test_saving_replaces_only_the_chats_own_file_as_it_left_it(chat, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "old").write_text('[{"role": "user", "content": "a", "tag": 1}]')
    lines = ("/save notes", "/save no/folder", "/load old", "/retry", "/save", "/save new")
    err = chat(*lines, lambda: Path("new").write_text("theirs"), "/save", "/clear", "/save old").err
    assert (Path("notes").read_text(), Path("new").read_text()) == ("mine", "theirs")
    assert (len(saved("old")), json.loads(Path("old").read_text())[0]["tag"]) == (2, 1)
    assert (err.count("left alone"), err.count("not saved")) == (3, 1)
    assert sorted(os.listdir()) == ["new", "notes", "old"]


def test_a_wrong_line_loses_nothing(chat, tmp_path):
    contents = [b"{", b"{}", b"[1]", b'[{"role": "user"}]', b'[{"role": "a", "content": "\\ud800"}]', b"\xff"]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    wrong = [*(f"/load {number}" for number in range(7)), "/load .", "/load", "/clear all", "/what", "\udce9"]
    _, out, err = chat("a", *wrong, " ", "/help", "/save s")
    assert (saved("s"), err.count("\npuna: "), "/load FILE " in err) == (["a", out], len(wrong), True)


def test_a_full_context_is_said_and_drops_nothing(chat):
    _, out, err = chat("a", "b", "/save 1", "c", "/save 2", flags=(*FLAGS, "-c", 26, "--regex", "[a-z]{99}"))
    assert "Stopped: the context of 26 is full" in err and "Not answered: the chat has" in err
    assert (saved("1"), saved("2")) == (["a", out, "b"], ["a", out, "c"])


def test_ctrl_c_stops_the_reply_and_not_the_chat(chat, monkeypatch):
    steps, step = iter(range(99)), Model.step

    def interrupted(model):
        if next(steps) == 4:
            signal.raise_signal(signal.SIGINT)
        return step(model)

    monkeypatch.setattr(Model, "step", interrupted)
    _, out, err = chat("a", "b", "/save s")
    _, cut, _, whole = saved("s")
    assert (0 < len(cut) < 12, len(whole), out, "Stopped." in err) == (True, 12, cut + whole, True)


def test_reasoning_is_saved_apart(chat, monkeypatch):
    pieces = iter(["<think>Hm.", "</think>Yes."])
    monkeypatch.setattr(Generation, "take", lambda _: Piece(next(pieces, ""), []))
    chat("a", "/save s", flags=(*FLAGS[:4], "-n", 4, "--ignore-eos"))
    reply = json.loads(Path("s").read_bytes())[1]
    assert reply == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_on_a_terminal(tiny, tmp_path):
    ours, theirs = os.openpty()
    screen = b""

    def type_after(sign, keys):
        nonlocal screen
        while not re.search(sign + rb".*\x1b\[\?2004h", screen, re.DOTALL):  # the editor is reading
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 4096)
        os.write(ours, keys)

    flags = [*map(str, FLAGS[:4]), "--regex", r"\x1bc", "-dev", "none", "-t", "1", "-cnv", "-p", "first"]
    environment = {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = [sys.executable, "-m", "puna", "run", "-m", tiny, *flags]
    process = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | environment
    )
    try:
        type_after(rb"\\x1bc", b"\x1b[200~one\r\n/clear\x1b[201~\\\rthre\x1b[De\r")
        type_after(rb"\\x1bc.*\\x1bc", b"/save %s\r" % bytes(tmp_path / "s"))
        type_after(b"Saved", b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    assert saved(tmp_path / "s") == ["first", "\x1bc", "one\n/clear\nthree", "\x1bc"]
    assert b"\x1bc" not in screen
    history = tmp_path / "puna" / "history"
    assert (history.stat().st_mode & 0o777, "+three" in history.read_text()) == (0o600, True)
