"""The flags that say how tokens are picked."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

from puna.commands.flags import flag

if TYPE_CHECKING:
    from puna import Sampling

RANDOM_SEEDS = (-1, 2**32 - 1)


@dataclass(frozen=True)
class SamplingFlags:
    """Named as in `Sampling`. None, for a flag that is not given, leaves the choice to the model's file."""

    TITLE: ClassVar = "Sampling (a model's own defaults replace those in brackets)"

    temperature: Annotated[float | None, flag("--temp --temperature X", "0 is greedy. [0.8]")] = None
    top_k: Annotated[int | None, flag("--top-k N", "Keep the N likeliest; 0 is off. [40]")] = None
    top_p: Annotated[float | None, flag("--top-p X", "Keep this much probability; 1 is off. [0.95]")] = None
    min_p: Annotated[float | None, flag("--min-p X", "Drop those below X times the likeliest. [0.05]")] = None
    seed: Annotated[int | None, flag("-s --seed N", "Repeats an answer; -1 picks one at random.")] = None
    ignore_eos: Annotated[bool, flag("--ignore-eos", "Never draw an end token.")] = False

    def sampling(self) -> "Sampling":
        from puna import Sampling

        return Sampling(**asdict(self) | {"seed": None if self.seed in RANDOM_SEEDS else self.seed})
