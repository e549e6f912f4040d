import io

import pytest

from puna.commands.options import read_prompt
from puna.errors import PunaError
from puna.text_file import STDIN

TEXT = "Hé\n\nC:\\new\\table"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("ending", ["", "\n"])
def test_files_as_people_save_them(tmp_path, monkeypatch, encoding, newline, ending):
    path = tmp_path / "my prompt.txt"
    path.write_text(TEXT + ending, encoding, newline=newline)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    assert read_prompt(None, path) == read_prompt(None, STDIN) == TEXT
    assert read_prompt(None, None, path).encode() == path.read_bytes()


def test_only_one_newline_is_dropped(tmp_path):
    (tmp_path / "p").write_bytes(b"a\n\n")
    assert read_prompt(None, tmp_path / "p") == "a\n"


def test_escapes():
    assert read_prompt(r"é\n\t\"\\n\xc3\xa9\q\x", None) == 'é\n\t"\\né\\q\\x'
    assert read_prompt(r"a\n", None, escape=False) == r"a\n"
    assert (read_prompt("", None), read_prompt(None, None)) == ("", None)


def test_bad_prompts_name_the_cause(tmp_path):
    (tmp_path / "latin").write_bytes(b"one\ncaf\xe9")
    for encoding in "utf-16", "utf-16-le":
        (tmp_path / encoding).write_text("one", encoding)
    for prompt, file, cause in [
        (None, tmp_path / "utf-16", "utf-16 is UTF-16 text"),
        (None, tmp_path / "utf-16-le", "has zero bytes, as UTF-16"),
        (None, tmp_path / "latin", r"latin: line 2 is not UTF-8 text \(byte 0xE9\)"),
        (None, tmp_path / "absent", "absent: No such file"),
        ("a\udcff", None, "the prompt: line 1 is not UTF-8"),
        ("a", tmp_path / "latin", "give the prompt once"),
    ]:
        with pytest.raises(PunaError, match=cause):
            read_prompt(prompt, file)
