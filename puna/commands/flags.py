"""Declaring flags: singly, or in groups that several commands share and that `--help` shows together."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial, wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

import typer
from typer._click import Context, HelpFormatter
from typer.core import TyperCommand

Function = Callable[..., None]


def flag(spelling: str, help: str = "", **settings: Any) -> Any:
    """An option, spelled as in a usage line: "-n --predict N". One without help is hidden."""
    *names, last = spelling.split()
    names, metavar = ([*names, last], None) if last.startswith("-") else (names, last)
    return typer.Option(*names, metavar=metavar, help=help, hidden=not help, **settings)


def expanded(command: Function) -> Function:
    """`command` as typer should see it: a parameter that is a dataclass becomes a flag for each field."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    parameters = []
    for name, parameter in own.items():
        parameter = parameter.replace(kind=parameter.KEYWORD_ONLY)
        if name not in groups:
            parameters.append(parameter)
            continue
        for field in fields(groups[name]):
            key = f"{name}__{field.name}"
            parameters.append(parameter.replace(name=key, default=field.default, annotation=field.type))
            # The class that declares a field gives it its heading.
            home = next(c for c in groups[name].__mro__ if field.name in inspect.get_annotations(c))
            field.type.__metadata__[0].rich_help_panel = home.TITLE  # type: ignore[union-attr]

    @wraps(command, assigned=("__name__", "__doc__"))
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f"{name}__{f.name}") for f in fields(group)})
        command(**values)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


class Command(TyperCommand):
    """Help in groups, without rich, which is slow to import. A docstring's "Examples:" come last."""

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        annotations = inspect.get_annotations(self.callback) if self.callback else {}
        for parameter in self.get_params(ctx):
            if annotation := annotations.get(parameter.name or ""):
                parameter.process_value = partial(_value, parameter, *get_args(annotation))  # type: ignore[method-assign]
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Context, formatter: HelpFormatter) -> None:
        summary, _, examples = inspect.cleandoc(self.help or "").partition("\nExamples:\n")
        self.format_usage(ctx, formatter)
        formatter.write_paragraph()
        formatter.write_text(summary)
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                ungrouped = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or ungrouped].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl([(spelling.ljust(30), _brief(help)) for spelling, help in records])
        if examples:
            formatter.write("\nExamples:\n" + "".join(f"  {e.strip()}\n" for e in examples.splitlines()))


def _value(parameter: Any, kind: Any, info: Any, ctx: Context, given: Any) -> Any:
    """Typer converts with pydantic, which takes a fifth of the start-up. So it gets only the wrong values."""
    if isinstance(kind, UnionType):
        [kind] = set(get_args(kind)) - {NoneType}
    with suppress(ValueError):
        if given is not None or not parameter.required:
            value = given if given is None else _converted(kind, given, info.min, info.max)
            return parameter.callback(ctx, parameter, value) if parameter.callback else value
    return type(parameter).process_value(parameter, ctx, given)


def _converted(kind: Any, given: Any, low: float | None, high: float | None) -> Any:
    if get_origin(kind) is Literal and given in get_args(kind):
        return given
    if kind in (bool, str, list[str], Path, int, float):
        value = kind(given)
        if (low is None or value >= low) and (high is None or value <= high):
            return value
    raise ValueError(given)


def _brief(help: str) -> str:
    """Shortens [default: 5; x>=1] to [5]: a value out of range is told so when it is given."""
    return re.sub(r"(; )?[-\d<=]*x[<>]=?-?\d+(?=\]$)|(?<=\[)default: ", "", help).removesuffix("  []")
