"""What a caller may ask of the sampler. Commands build their flags from this, so it imports little."""

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Self

from puna.errors import PunaError


class Setting(NamedTuple):
    default: float
    """llama.cpp's. If it is an int, so must the value be."""
    low: float
    high: float
    key: str = ""
    """Under general.sampling, where a model may name its own default."""


SETTINGS = {
    "temperature": Setting(0.8, -1e6, 1e6, "temp"),
    "top_k": Setting(40, -math.inf, math.inf, "top_k"),
    "top_p": Setting(0.95, 0, 1, "top_p"),
    "min_p": Setting(0.05, 0, 1, "min_p"),
    "typical_p": Setting(1.0, 0, 1),
    "top_n_sigma": Setting(-1.0, -1e6, 1e6),
    "xtc_probability": Setting(0.0, 0, 1, "xtc_probability"),
    "xtc_threshold": Setting(0.1, 0, 1, "xtc_threshold"),
    "repeat_penalty": Setting(1.0, 1e-6, 1e6, "penalty_repeat"),
    "repeat_last_n": Setting(64, -1, math.inf, "penalty_last_n"),
    "presence_penalty": Setting(0.0, -1e6, 1e6),
    "frequency_penalty": Setting(0.0, -1e6, 1e6),
    "dry_multiplier": Setting(0.0, 0, 1e6),
    "dry_base": Setting(1.75, 0, 1e6),
    "dry_allowed_length": Setting(2, 0, math.inf),
    "dry_penalty_last_n": Setting(64, -1, math.inf),
}
DEFAULTS: dict[str, Any] = {name: setting.default for name, setting in SETTINGS.items()}
DEFAULTS["dry_sequence_breakers"] = ("\n", ":", '"', "*")


def check_number(name: str, value: Any, low: float, high: float, whole: bool = False) -> None:
    if isinstance(value, bool) or not issubclass(type(value), Integral if whole else Real):
        raise PunaError(f"{name} should be a {'whole ' * whole}number, not {reprlib.repr(value)}")
    if not low <= value <= high:
        span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise PunaError(f"{name} should be {span}, not {reprlib.repr(value)}")


@dataclass(frozen=True)
class Sampling:
    """A field left as None takes the model's own default if it has one, and otherwise llama.cpp's."""

    temperature: float | None = None
    """0 or less always picks the likeliest token."""
    top_k: int | None = None
    """0 or less keeps all."""
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    """None picks one at random."""
    ignore_eos: bool = False
    """Never draw a token that ends the text."""
    typical_p: float | None = None
    top_n_sigma: float | None = None
    """0 or less is off."""
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    """Above 0.5 is off."""
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    """How far back the repeat, presence and frequency penalties look, prompt included. -1 is all the way."""
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Sequence[str] | None = None
    logit_bias: Mapping[int, float] | None = None
    """By token id. Minus infinity bans a token."""

    def __post_init__(self) -> None:
        for name, (default, low, high, _) in SETTINGS.items():
            if (value := getattr(self, name)) is not None:
                check_number(name.replace("_", "-"), value, low, high, isinstance(default, int))
        if self.seed is not None:
            check_number("the seed", self.seed, 0, 2**64 - 1, whole=True)
        breakers = () if self.dry_sequence_breakers is None else self.dry_sequence_breakers
        if not isinstance(breakers, list | tuple) or not all(isinstance(b, str) and b for b in breakers):
            raise PunaError("the DRY sequence breakers should be a list of strings, none of them empty")
        if not isinstance(self.logit_bias, Mapping | None):
            raise PunaError("the logit bias should map token ids to numbers")
        for token, bias in (self.logit_bias or {}).items():
            check_number("a token id in the logit bias", token, 0, math.inf, whole=True)
            if bias != -math.inf:
                check_number(f"the logit bias of token {token}", bias, -1e30, 1e30)


def reseeded(sampling: Sampling, offset: int) -> Sampling:
    """For another answer under the same seed, if it has one."""
    return sampling if sampling.seed is None else replace(sampling, seed=(sampling.seed + offset) % 2**64)


@dataclass(frozen=True)
class Constraint:
    """The form that an answer must take. One that cannot be enforced is refused when it is made."""

    kind: Literal["JSON schema", "regular expression", "grammar"]
    text: str
    after: str = ""
    """The answer is free until it has written this, such as the end of its reasoning."""

    def __post_init__(self) -> None:
        from puna.engine.constraints import translate

        for name, value in (f"the {self.kind}", self.text), ("after", self.after):
            if not isinstance(value, str):
                raise PunaError(f"{name} should be text, not {reprlib.repr(value)}")
        translate(self)

    @classmethod
    def json(cls, schema: Mapping[str, Any] | str, after: str = "") -> Self:
        try:
            return cls("JSON schema", schema if isinstance(schema, str) else json.dumps(schema), after)
        except (TypeError, ValueError, RecursionError) as error:
            raise PunaError(f"the JSON schema is not JSON: {error}") from None

    @classmethod
    def regex(cls, pattern: str, after: str = "") -> Self:
        return cls("regular expression", pattern, after)

    @classmethod
    def gbnf(cls, grammar: str, after: str = "") -> Self:
        return cls("grammar", grammar, after)
