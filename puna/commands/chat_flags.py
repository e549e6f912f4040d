"""The flags that say how a conversation becomes a prompt."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from puna.commands import options, terminal
from puna.commands.flags import flag
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna.models.source import ModelSource


@dataclass(frozen=True)
class ChatFlags:
    TITLE: ClassVar = "Chat template"

    reasoning: Annotated[
        Literal["on", "off", "auto"], flag("-rea --reasoning on|off|auto", "Whether the model thinks first.")
    ] = "auto"
    effort: Annotated[str | None, flag("--reasoning-effort LEVEL", "For gpt-oss: low, medium or high.")] = (
        None
    )
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "none"],
        flag("--reasoning-format auto|none", "Set reasoning apart, or leave it in the answer."),
    ] = "auto"
    kwargs: Annotated[str | None, flag("--chat-template-kwargs JSON", "An object of template variables.")] = (
        None
    )
    text: Annotated[str | None, flag("--chat-template JINJA", "A template to use, not the model's.")] = None
    file: Annotated[Path | None, flag("--chat-template-file FILE", "The same, from a file.")] = None
    _always_so: Annotated[bool, flag("--jinja")] = False

    def __post_init__(self) -> None:
        """A mistyped value is refused before anything is downloaded."""
        self.variables()
        if self.text is not None and self.file is not None:
            raise PunaError("give the template once: with --chat-template or --chat-template-file")

    @property
    def splits_reasoning(self) -> bool:
        return self.reasoning_format != "none"

    def variables(self) -> dict[str, object]:
        """For `ChatTemplate.encode`."""
        try:
            variables = json.loads(self.kwargs or "{}")
        except (ValueError, RecursionError) as error:
            raise PunaError(f"--chat-template-kwargs is not JSON: {error}") from None
        if not isinstance(variables, dict):
            raise PunaError('--chat-template-kwargs takes a JSON object, such as {"name": "value"}')
        if self.reasoning != "auto":
            variables["enable_thinking"] = self.reasoning == "on"
        if self.effort not in (None, "default"):
            variables["reasoning_effort"] = self.effort
        return variables

    def applied_to(self, source: "ModelSource") -> "ModelSource":
        """The model, with the template that the flags name."""
        if (text := options.read_prompt(self.text, self.file, escape=False)) is not None:
            if "messages" not in text:
                given = self.file or f"--chat-template {text[:30]}"
                raise PunaError(f"{given}: not a Jinja chat template, since it never uses `messages`")
            # Jinja drops one final newline, as the reading of a file has done already.
            text += "\n" if self.file else ""
            source = replace(source, metadata={**source.metadata, "tokenizer.chat_template": text})
        for name in self.variables():
            if name not in source.text("tokenizer.chat_template", ""):
                terminal.note(f"The chat template has no {name}, so setting it changes nothing")
        return source
