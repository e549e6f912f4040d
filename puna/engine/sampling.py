"""The rules for picking one sequence's tokens. The arithmetic is the backend's."""

import hashlib
import math
import secrets
import struct
from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from puna.engine.repetition import Dry, Tally, find_breakers
from puna.engine.settings import DEFAULTS, SETTINGS, Sampling
from puna.errors import PunaError
from puna.kernels.draws import Draw
from puna.models.source import ModelSource
from puna.models.tokenizer import Tokenizer

if TYPE_CHECKING:
    from puna.engine.constraints import Guide

_SEED_AND_POSITION = struct.Struct("<QQ")


def settings_for(given: Sampling, source: ModelSource) -> dict[str, Any]:
    """The caller's settings come first, then the model's, then llama.cpp's. They must suit the model."""
    if given.logit_bias and (token := max(given.logit_bias)) >= (
        size := len(source.texts("tokenizer.ggml.tokens"))
    ):
        raise PunaError(f"the logit bias names token {token}, outside the vocabulary of {size}")
    values = DEFAULTS | {name: value for name, value in vars(given).items() if value is not None}
    for name, setting in SETTINGS.items():
        if getattr(given, name) is None and (key := f"general.sampling.{setting.key}") in source.metadata:
            values[name] = type(setting.default)(source.number(key))
            try:
                replace(given, **{name: values[name]})
            except PunaError as error:
                raise source.error(f"{key} cannot be the default: {error}") from None
    return values


class Sampler:
    """One sequence's settings, with every default filled in."""

    def __init__(
        self,
        given: Sampling,
        source: ModelSource,
        tokenizer: Tokenizer,
        guide: "Guide | None" = None,
        alternatives: int | None = None,
    ) -> None:
        values = settings_for(given, source)
        self.seed = secrets.randbelow(2**32 - 1) if given.seed is None else given.seed
        self.guide, self.alternatives = guide, alternatives
        biases = {int(token): float(bias) for token, bias in (given.logit_bias or {}).items()}
        biases |= dict.fromkeys(tokenizer.suppressed, -math.inf)
        biases |= dict.fromkeys(tokenizer.end_tokens if given.ignore_eos else (), -math.inf)
        temperature = values["temperature"] * (values["temperature"] >= 1e-6)  # a tiny one would overflow
        self._first_fields = temperature, values["top_k"], values["top_p"], values["min_p"], biases
        self._sigma, self._typical = values["top_n_sigma"], values["typical_p"]
        self._xtc_chance, self._xtc_threshold = values["xtc_probability"], values["xtc_threshold"]

        amounts = values["repeat_penalty"], values["presence_penalty"], values["frequency_penalty"]
        self._tally = Tally(values["repeat_last_n"], *amounts) if amounts != (1, 0, 0) else None
        size, multiplier, base = values["dry_penalty_last_n"], values["dry_multiplier"], values["dry_base"]
        self._dry = None
        if size and multiplier and base >= 1:
            breakers = find_breakers(tokenizer, tuple(values["dry_sequence_breakers"]))
            self._dry = Dry(size, multiplier, base, values["dry_allowed_length"], breakers)

    def draw(self, tokens: list[int], guesses: Sequence[int] = ()) -> Draw:
        """How to pick what follows `tokens` and `guesses`, whoever shares the step."""
        place = _SEED_AND_POSITION.pack(self.seed, len(tokens) + len(guesses))
        key = int.from_bytes(hashlib.blake2s(place, digest_size=8).digest(), "little")
        penalties: MutableMapping[int, tuple[float, float]]
        penalties = self._tally.penalties(tokens, guesses) if self._tally else {}
        if self._dry:
            self._dry.add_to(penalties, tokens, guesses)
        threshold = self._xtc_threshold if key < self._xtc_chance * 2**64 else 1.0
        mask = self.guide.mask(guesses) if self.guide else None
        return Draw(
            key,
            *self._first_fields,
            penalties,
            self._sigma,
            self._typical,
            threshold,
            mask,
            self.alternatives,
        )
