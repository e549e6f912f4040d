"""The rules for picking tokens. The arithmetic is the backend's."""

import hashlib
import math
import secrets
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from puna.errors import PunaError
from puna.kernels.draws import Draw
from puna.models.source import ModelSource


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


class Sampler:
    """One sequence's settings, with every default filled in."""

    def __init__(self, given: Sampling, source: ModelSource, end_tokens: Iterable[int]) -> None:
        def number(value: float | None, key: str, built_in: float) -> float:
            return source.number(f"general.sampling.{key}", built_in) if value is None else value

        self.temperature = number(given.temperature, "temp", 0.8)
        self.top_k = int(min(max(number(given.top_k, "top_k", 40), 0), 2**31 - 1))
        self.top_p = number(given.top_p, "top_p", 0.95)
        self.min_p = number(given.min_p, "min_p", 0.05)
        self.seed = secrets.randbelow(2**32 - 1) if given.seed is None else given.seed
        self._biases = dict.fromkeys(end_tokens if given.ignore_eos else (), -math.inf)
        if not abs(self.temperature) <= 1e6:
            raise PunaError(f"the temperature should be from 0 to 1e6, not {self.temperature}")
        if self.temperature < 1e-6:  # logits divided by it could overflow
            self.temperature = 0.0
        for name, share in (("top-p", self.top_p), ("min-p", self.min_p)):
            if not 0 <= share <= 1:
                raise PunaError(f"{name} should be from 0 to 1, not {share}")
        if not 0 <= self.seed < 2**64:
            raise PunaError(f"the seed should be from 0 to 2**64 - 1, not {self.seed}")

    def draw(self, position: int) -> Draw:
        """How to pick the token at `position`, whatever was drawn before and whoever shares the step."""
        key = hashlib.blake2s(struct.pack("<QQ", self.seed, position), digest_size=8).digest()
        return Draw(
            int.from_bytes(key, "little"), self.temperature, self.top_k, self.top_p, self.min_p, self._biases
        )
