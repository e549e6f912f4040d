import os
import shutil
import signal
import subprocess
import sys

import pytest

from puna import __version__
from puna.cli import COMMANDS, assemble


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=" ".join)
def test_help(puna, command):
    code, out, err = puna(*command, "-h")
    assert (code, out.startswith(f"Usage: {' '.join(['puna', *command])} "), err) == (0, True, "")


def test_help_is_grouped_and_has_examples(puna):
    sections = {part.split()[0].rstrip(":"): part for part in puna("run", "-h").out.split("\n\n")}
    assert "--top-k" in sections["Sampling"] and "-ngl" in sections["Device"]
    assert "\n  puna run -m model.gguf\n" in sections["Examples"]


def test_no_command_has_a_flag_twice():
    for command in assemble().commands.values():
        names = [name for parameter in command.params for name in parameter.opts + parameter.secondary_opts]
        assert sorted(names) == sorted(set(names))


def test_help_imports_nothing_heavy():
    code = "import sys, puna.cli; puna.cli.main([]); puna.cli.main(['run', '-h']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    assert not {"numpy", "pydantic", "rich", "prompt_toolkit", "fastapi", "jinja2", "llguidance"} & set(
        modules
    )


def test_running_imports_only_what_it_uses(tiny):
    code = "import sys, puna.cli; assert not puna.cli.main(); print(); print(*sys.modules)"
    flags = ["-m", tiny, "-p", "a", "-n", "1", "-dev", "none", "-t", "1", "--temp", "0.5", "-rea", "off"]
    modules = subprocess.check_output([sys.executable, "-c", code, "run", *flags], text=True).splitlines()[-1]
    unused = {"pydantic", "rich", "gguf", "huggingface_hub", "jinja2", "llguidance", "prompt_toolkit"}
    assert "numpy" in modules and not unused & set(modules.split())


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("line", "expected"),
    [("pe", "perplexity"), ("run -p a -ct", "-ctk -ctv"), ("run -rea o", "on off"), ("run -m a", "")],
)
def test_completion_in_bash(puna, line, expected):
    press = f"COMP_WORDS=(puna {line}); COMP_CWORD={len(line.split())}; _puna; echo ${{COMPREPLY[*]}}"
    script = puna("completion", "bash").out + press
    assert subprocess.check_output(["bash"], input=script, text=True).strip() == expected


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_completion_in_other_shells(puna, shell):
    script = puna("completion", shell).out
    assert "Keep the N likeliest" in script
    if shutil.which(shell):
        subprocess.run([shell, "-n"], input=script, text=True, check=True)


def test_version(puna):
    assert puna("--version") == (0, f"puna {__version__}\n", "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "-m", "x.gguf", "-mli"], "does not support the flag -mli"),
        (["run", "-n5"], "does not support the flag -n5"),
        (["run", "--top-kk=5"], "did you mean --top-k?"),
        (["bench", "-mmp", "0"], "bench does not support the flag -mmp"),
        (["run", "-n", "many"], "-n"),
        (["run", "-p"], "-p"),
        (["run", "hello"], "hello"),
        (["chat"], "No such command 'chat'"),
        (["-m", "x.gguf"], "-m"),
    ],
)
def test_a_wrong_command_line_gets_one_line(refusal, words, message):
    assert message in refusal(*words)


def test_other_spellings(puna, tiny):
    common = ("run", "-m", tiny, "-n", 6, "-s", 1)
    plain = puna(*common, "-p", "-mli", "--top-k", 3).out
    assert plain == puna(*common, "--prompt=-mli", "--top_k=3", "-fa", "-st", "-ngl", 99, "-fa").out != ""


def test_a_file_name_cannot_drive_the_terminal(refusal):
    line = refusal("run", "-p", "a", "-m", "\x1b[2J[bold]\n\x9b.gguf")
    assert r"\x1b[2J[bold]\n\x9b.gguf" in line


def start(*words, **streams):
    command = [sys.executable, "-m", "puna", *map(str, words), "-dev", "none", "-t", "1"]
    return subprocess.Popen(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("code", [130, 141], ids=["Ctrl-C", "closed pipe"])
def test_it_ends_quietly(code):
    with start("run", "-m", "random:llama-tiny:Q8_0", "-p", "a", "--ignore-eos") as process:
        assert process.stdout.read(1)
        if code == 130:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert len(process.stderr.read().strip().splitlines()) == 1  # the device
    assert process.returncode == code


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_reported(tiny):
    with (
        open("/dev/full", "wb") as full,
        start("run", "-m", tiny, "-p", "a", "-s", 1, stdout=full) as process,
    ):
        assert process.stderr.read().splitlines()[-1] == b"puna: No space left on device"
    assert process.returncode == 1
