"""What `puna serve` and `puna batch` share: from their flags to something that answers requests."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from puna.commands import loading
from puna.commands.chat_flags import ChatFlags
from puna.commands.flags import flag
from puna.commands.sampling_flags import AnswerFlags, SamplingFlags
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna.models.source import ModelSource
    from puna.server.responder import Defaults, Responder

Alias = Annotated[str | None, flag("-a --alias NAME", "The model's name in requests. Default: its file's.")]


@dataclass(frozen=True)
class Setup:
    """It can be pickled, for Ray's workers."""

    load: loading.ParallelFlags
    chat: ChatFlags
    defaults: "Defaults"

    def open(self) -> "ModelSource":
        return self.chat.applied_to(self.load.open())

    def responder(self, source: "ModelSource") -> "Responder":
        from puna.engine.sampling import settings_for
        from puna.server.responder import Responder, shorten_turns

        settings_for(self.defaults.sampling, source)  # or every request would fail
        model = self.load.load(source, chat=True, context=self.defaults.context)
        loading.note_long_context(model, self.defaults.context or 0)
        shorten_turns()
        return Responder(model, self.defaults)


def set_up(
    load: loading.ParallelFlags,
    chat: ChatFlags,
    sampling: SamplingFlags,
    answer: AnswerFlags,
    alias: str | None,
) -> Setup:
    from puna.models.locate import STARTER
    from puna.server.responder import Defaults

    defaults = Defaults(
        alias or (load.path.absolute().name if load.path else load.repo or STARTER),
        sampling.sampling(),
        answer.max_tokens,
        answer.context,
        answer.stops(),
        answer.constraint(),
        chat.variables(),
        chat.splits_reasoning,
    )
    return Setup(load, chat, defaults)


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an extra's packages."""
    try:
        yield
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        raise PunaError(
            f"{cause}; install puna with its `{extra}` extra: pip install '.[{extra}]'"
        ) from error
