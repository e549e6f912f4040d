"""`puna completion`: a script that lists every flag, so that pressing Tab never waits for Python."""

import re
from shlex import quote
from typing import Annotated, Any, Literal, NamedTuple

import typer


class _Flag(NamedTuple):
    names: list[str]
    help: str
    value: str
    """Empty if it takes none."""

    @property
    def choices(self) -> str:
        return self.value.replace("|", " ") if "|" in self.value else ""

    @property
    def takes_file(self) -> bool:
        return self.value in ("FILE", "PATH")


class _Command(NamedTuple):
    name: str
    help: str
    flags: list[_Flag]


def completion(
    context: typer.Context,
    shell: Annotated[
        Literal["bash", "zsh", "fish"], typer.Argument(metavar="SHELL", help="bash, zsh or fish.")
    ],
) -> None:
    """Print a shell's completion script.

    Examples:
      puna completion bash > ~/.puna.bash; echo '. ~/.puna.bash' >> ~/.bashrc
      puna completion zsh > ~/.puna.zsh; echo '. ~/.puna.zsh' >> ~/.zshrc
      mkdir -p ~/.config/fish/completions; puna completion fish > ~/.config/fish/completions/puna.fish
    """
    group: Any = context.find_root().command
    commands = []
    for name, command in group.commands.items():
        flags = [
            _Flag(p.opts + p.secondary_opts, _gist(p.help), "" if p.is_flag else p.metavar or "VALUE")
            for p in command.get_params(context)
            if p.param_type_name == "option" and not p.hidden
        ]
        commands.append(_Command(name, _gist(command.help), flags))
    print("\n".join({"bash": _bash, "zsh": _zsh, "fish": _fish}[shell](commands)))


def _gist(help: str | None) -> str:
    """The first sentence, without the characters that zsh or fish would interpret."""
    return re.sub(r"[\\\[\]:]", "", re.split(r"\.(?:\s|$)", help or "")[0])


def _bash(commands: list[_Command]) -> list[str]:
    lines = [
        "_puna() {",
        "  local word=${COMP_WORDS[COMP_CWORD]} words=",
        '  case "$COMP_CWORD ${COMP_WORDS[1]} ${COMP_WORDS[COMP_CWORD-1]}" in',
        f"    '1 '*) words='{' '.join(command.name for command in commands)} --help --version' ;;",
    ]
    for name, _, flags in commands:
        lines += [
            f"    *' {name} {n}') words={quote(f.choices)} ;;" for f in flags if f.choices for n in f.names
        ]
        names = " ".join(n for flag in flags for n in flag.names)
        lines.append(f"    *' {name} '*) [[ $word == -* ]] && words={quote(names)} ;;")
    reply = '  COMPREPLY=($(compgen -W "$words" -- "$word"))'
    return [*lines, "  esac", reply, "}", "complete -o default -F _puna puna"]


def _zsh(commands: list[_Command]) -> list[str]:
    lines = [
        "_puna() {",
        f"  local name=$words[2] names=({' '.join(quote(f'{name}:{help}') for name, help, _ in commands)})",
        "  (( CURRENT == 2 )) && { _describe command names; return }",
        "  shift words; (( CURRENT-- ))",
        "  case $name in",
    ]
    for name, _, flags in commands:
        specs = []
        for flag in flags:
            action = f"({flag.choices})" if flag.choices else "_files" if flag.takes_file else " "
            value = f":{flag.value.replace(':', ' ')}:{action}" if flag.value else ""
            specs += [quote(f"*{n}[{flag.help}]{value}") for n in flag.names]
        lines.append(f"    {name}) _arguments : {' '.join(specs)} '*:file:_files' ;;")
    return [
        *lines,
        "  esac",
        "}",
        "(( $+functions[compdef] )) || { autoload -U compinit; compinit }",
        "compdef _puna puna",
    ]


def _fish(commands: list[_Command]) -> list[str]:
    lines = []
    for name, help, flags in commands:
        lines.append(f"complete -c puna -n __fish_use_subcommand -f -a {name} -d {quote(help)}")
        for flag in flags:
            names = " ".join(f"-l {n[2:]}" if n.startswith("--") else f"-o {n[1:]}" for n in flag.names)
            value = " -r" if flag.takes_file else f" -x -a {quote(flag.choices)}" if flag.value else ""
            when = f"-n '__fish_seen_subcommand_from {name}'"
            lines.append(f"complete -c puna {when} {names}{value} -d {quote(flag.help)}")
    return lines
