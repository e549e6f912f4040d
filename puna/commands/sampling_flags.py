"""The flags that say how tokens are picked, and what limits an answer."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from puna.commands.flags import flag
from puna.commands.options import read_prompt
from puna.engine.settings import DEFAULTS, Constraint, Sampling
from puna.errors import PunaError

RANDOM_SEEDS = (-1, 2**32 - 1)

Real = float | None
Whole = int | None
Words = list[str] | None


def _setting(name: str, spelling: str, help: str) -> Any:
    return flag(spelling, f"{help}  [{DEFAULTS[name]:g}]")


@dataclass(frozen=True)
class SamplingFlags:
    """Named as in `Sampling`. None, for a flag that is not given, leaves the choice to the model's file."""

    TITLE: ClassVar = "Sampling (a model's own defaults replace those in brackets)"

    temperature: Annotated[Real, _setting("temperature", "--temp --temperature X", "0 is greedy.")] = None
    seed: Annotated[Whole, flag("-s --seed N", "Repeats an answer; -1 picks one at random.")] = None
    top_k: Annotated[Whole, _setting("top_k", "--top-k N", "Keep the N likeliest; 0 is off.")] = None
    top_p: Annotated[Real, _setting("top_p", "--top-p X", "Keep this much probability.")] = None
    min_p: Annotated[Real, _setting("min_p", "--min-p X", "Drop those under X of the best.")] = None
    typical_p: Annotated[Real, _setting("typical_p", "--typical --typical-p X", "1 is off.")] = None
    top_n_sigma: Annotated[Real, _setting("top_n_sigma", "--top-nsigma --top-n-sigma X", "-1 is off.")] = None
    xtc_probability: Annotated[Real, _setting("xtc_probability", "--xtc-probability X", "0 is off.")] = None
    xtc_threshold: Annotated[Real, _setting("xtc_threshold", "--xtc-threshold X", "Up to 0.5.")] = None
    repeat_penalty: Annotated[Real, _setting("repeat_penalty", "--repeat-penalty X", "1 is off.")] = None
    presence_penalty: Annotated[Real, _setting("presence_penalty", "--presence-penalty X", "0 is off.")] = (
        None
    )
    frequency_penalty: Annotated[
        Real, _setting("frequency_penalty", "--frequency-penalty X", "0 is off.")
    ] = None
    repeat_last_n: Annotated[
        Whole, _setting("repeat_last_n", "--repeat-last-n N", "How far penalties look; -1 is all.")
    ] = None
    dry_multiplier: Annotated[Real, _setting("dry_multiplier", "--dry-multiplier X", "0 is off.")] = None
    dry_base: Annotated[Real, _setting("dry_base", "--dry-base X", "Growth with each token.")] = None
    dry_allowed_length: Annotated[
        Whole, _setting("dry_allowed_length", "--dry-allowed-length N", "Shorter repeats go free.")
    ] = None
    dry_penalty_last_n: Annotated[
        Whole, _setting("dry_penalty_last_n", "--dry-penalty-last-n N", "How far DRY looks; -1 is all.")
    ] = None
    dry_sequence_breakers: Annotated[Words, flag("--dry-sequence-breaker TEXT", "Repeatable, or none.")] = (
        None
    )
    logit_bias: Annotated[Words, flag("-l --logit-bias ID+X", "Such as 15043+1 or 2-inf. Repeatable.")] = None
    ignore_eos: Annotated[bool, flag("--ignore-eos", "Never draw an end token.")] = False

    def sampling(self) -> Sampling:
        values = asdict(self)
        if self.seed in RANDOM_SEEDS:
            values["seed"] = None
        breakers = self.dry_sequence_breakers
        values["dry_sequence_breakers"] = (
            _unescaped([b for b in breakers if b != "none"]) if breakers else None
        )
        values["logit_bias"] = _biases(self.logit_bias) if self.logit_bias else None
        return Sampling(**values)


@dataclass(frozen=True)
class AnswerFlags:
    TITLE: ClassVar = "Length and form of the answer"

    predict: Annotated[
        int, flag("-n --predict --n-predict N", "The most tokens; -1 is no limit.", min=-2)
    ] = -1
    size: Annotated[int, flag("-c --ctx-size N", "The most with the prompt; 0 is the model's.", min=0)] = 0
    reverse_prompts: Annotated[
        Words, flag("-r --reverse-prompt TEXT", "Stop before this text. Repeatable.")
    ] = None
    schema: Annotated[str | None, flag("-j --json-schema JSON", "A JSON schema; {} is any JSON.")] = None
    schema_file: Annotated[Path | None, flag("-jf --json-schema-file FILE", "The same, from a file.")] = None
    grammar: Annotated[str | None, flag("--grammar GBNF", "A grammar.")] = None
    grammar_file: Annotated[Path | None, flag("--grammar-file FILE", "The same, from a file.")] = None
    regex: Annotated[str | None, flag("--regex PATTERN", "A regular expression.")] = None

    @property
    def max_tokens(self) -> int | None:
        return self.predict if self.predict >= 0 else None

    @property
    def context(self) -> int | None:
        return self.size or None

    def stops(self, escape: bool = True) -> list[str]:
        return _unescaped(self.reverse_prompts or [], escape)

    def constraint(self) -> Constraint | None:
        ways = (
            (Constraint.json, self.schema, None),
            (Constraint.json, None, self.schema_file),
            (Constraint.gbnf, self.grammar, None),
            (Constraint.gbnf, None, self.grammar_file),
            (Constraint.regex, self.regex, None),
        )
        given = [(make, text, file) for make, text, file in ways if text is not None or file is not None]
        if len(given) > 1:
            raise PunaError("give only one of -j, -jf, --grammar, --grammar-file and --regex")
        for make, text, file in given:
            return make(read_prompt(text, file, escape=False) or "")
        return None


def _unescaped(texts: list[str], escape: bool = True) -> list[str]:
    return [read_prompt(text, None, escape=escape) or "" for text in texts]


def _biases(words: list[str]) -> dict[int, float]:
    biases: dict[int, float] = {}
    for word in words:
        if not (match := re.fullmatch(r"(\d{1,10})([+-](?:inf|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?))", word)):
            raise PunaError(
                f"-l takes a token id and a signed number, such as 15043+1 or 2-inf, not {word!r}"
            )
        biases[int(match[1])] = biases.get(int(match[1]), 0) + float(match[2])
    return biases
