"""`puna run`: answer one prompt, or chat."""

import sys
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, ClassVar

from puna.commands import loading, options, terminal
from puna.commands.chat_flags import ChatFlags
from puna.commands.flags import flag
from puna.commands.replies import Replier
from puna.commands.sampling_flags import AnswerFlags, SamplingFlags
from puna.errors import PunaError
from puna.text_file import STDIN

if TYPE_CHECKING:
    from puna import Message


@dataclass(frozen=True)
class RunFlags(options.PromptFlags):
    TITLE: ClassVar = options.PromptFlags.TITLE

    system: Annotated[str | None, flag("-sys --system-prompt TEXT", "The system message.")] = None
    system_file: Annotated[Path | None, flag("-sysf --system-prompt-file FILE", "The same, from a file.")] = (
        None
    )
    conversation: Annotated[
        bool | None,
        flag("--conversation/--no-conversation -cnv/-no-cnv", "Chat after the prompt / Use no template."),
    ] = None
    single_turn: Annotated[bool, flag("-st --single-turn", "Answer once, even with -cnv.")] = False
    _always_so: Annotated[bool, flag("--no-display-prompt --no-context-shift")] = False

    def opening(self) -> list["Message"]:
        if self.system is not None and self.system_file is not None:
            raise PunaError("give the system message once: with -sys or -sysf")
        system = options.read_prompt(self.system, self.system_file, escape=self.escape)
        return [] if system is None else [{"role": "system", "content": system}]

    def wants_chat(self, text: str | None) -> bool:
        """Only where someone is there to type and to read: a script never waits for input."""
        if self.single_turn or not (terminal.is_terminal(sys.stdin) and terminal.is_terminal(sys.stderr)):
            return False
        return (
            self.conversation is not False
            if text is None
            else bool(self.conversation) and sys.stdout.isatty()
        )


def run(
    prompt: RunFlags,
    load: loading.DraftFlags,
    answer: AnswerFlags,
    chat: ChatFlags,
    sampling: SamplingFlags,
    special: Annotated[bool, flag("-sp --special", "Print control tokens.")] = False,
    logprobs: Annotated[
        int | None, flag("--logprobs --n-probs N", "Print a JSON line a token, with N alternatives.", min=0)
    ] = None,
) -> None:
    """Chat, or answer one prompt.

    Examples:
      puna run -m model.gguf
      puna run -hf OWNER/NAME:Q4_K_M -p "Why is the sky blue?"
      puna run -m model.gguf -no-cnv -p "Once upon a time" -n 64 > story.txt
      cat notes.txt | puna run -m model.gguf -sys "Summarize." --temp 0
      puna run -m model.gguf -p "Name a river, in JSON." -j '{"type": "object"}'
    """
    from puna.engine.sampling import settings_for

    text, opening = prompt.read(), prompt.opening()
    interactive = prompt.wants_chat(text)
    if text is None and sys.stdin is not None and not sys.stdin.isatty():
        text = options.read_prompt(None, STDIN) or None
    if text is None and not interactive:
        raise PunaError('give a prompt: puna run -p "Your question", or -f FILE, or on standard input')
    settings, stops, constraint = sampling.sampling(), answer.stops(prompt.escape), answer.constraint()
    source = chat.applied_to(load.open())
    settings_for(settings, source)  # to refuse them before the weights load
    has_template = bool(source.text("tokenizer.chat_template", "").strip())
    if not has_template and (interactive or prompt.conversation):
        raise source.error("the model has no chat template; use -no-cnv -p TEXT, or --chat-template-file")
    templated = has_template and prompt.conversation is not False
    if opening and not templated:
        raise PunaError("a system message needs a chat template, and cannot go with -no-cnv")

    started = perf_counter()
    with load.load(source, chat=templated, context=answer.context) as model:
        loading.note_long_context(model, answer.size)
        replier = Replier(
            model,
            splits_reasoning=templated and chat.splits_reasoning and not special,
            templated=templated,
            context=answer.context or model.context,
            max_tokens=answer.max_tokens,
            sampling=settings,
            stops=stops,
            constraint=constraint,
            special=special,
            logprobs=logprobs,
            share_prefix=interactive,
        )
        if interactive:
            from puna.commands.conversation import COMMANDS, Conversation
            from puna.commands.line_editor import line_editor

            read = line_editor(usage.split()[0] for usage in COMMANDS)
            Conversation(replier, chat.variables(), opening).run(read, text)
        else:
            assert text is not None
            messages: list[Message] = [*opening, {"role": "user", "content": text}]
            tokens = model.encode(messages if templated else text, chat.variables())
            _answer_once(replier, tokens, perf_counter() - started)


def _answer_once(replier: Replier, prompt: list[int], load_seconds: float) -> None:
    reply = replier.reply(prompt)
    generation = reply.generation
    if generation.error:
        raise generation.error
    if replier.filled_context(reply):
        terminal.note(f"Stopped: the context of {replier.context} tokens is full")
    elif generation.finish_reason == "length":
        terminal.note(f"Stopped: -n {replier.max_tokens} reached")
    load = f"load {load_seconds + replier.model.runner.setup_seconds:.2f} s"
    terminal.note(" | ".join([load, *reply.rates(), f"seed {generation.seed}"]))
