"""Decides which tokens to guess, so that one step can check several.

A token's random numbers depend only on the seed and its position. So each row of a step is drawn as it would
be without guesses, and a guess is accepted if it is the token that was drawn.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, islice, repeat, takewhile
from operator import mul
from typing import NamedTuple

from puna.engine.draft_model import DraftModel
from puna.engine.lookup import Lookup
from puna.engine.request import Request


class Costs(NamedTuple):
    """As shares of a step of one token. They are constants, since timing would make runs unrepeatable."""

    guessing: float
    """Of having any guesses: the step cannot run ahead, and takes the kernels for several tokens."""
    token: float
    step_tokens: int
    """A larger step is much dearer."""


COSTS = {"CUDA": Costs(0.25, 0.03, 8), "CPU": Costs(0.05, 0.23, 16)}


def allot(
    chances: Mapping[Request, Iterable[float]], costs: Costs, most: int, depth_cost: float = 0
) -> dict[Request, int]:
    """How many guesses each request should make for the most tokens in a given time; often none at all.

    `chances` has every request of the step. `depth_cost` is that of making the longest draft one longer.
    """
    room = max(costs.step_tokens, 1 + most) - len(chances)
    offers = [
        (chance, request)
        for request, each in chances.items()
        for chance in takewhile(lambda chance: chance > costs.token, accumulate(islice(each, most), mul))
    ]
    tokens, cost = float(len(chances)), 1 + costs.token * (len(chances) - 1)
    best: dict[Request, int] = {}
    counts, best_rate = best.copy(), tokens / cost
    for chance, request in sorted(offers, key=lambda offer: -offer[0])[:room]:
        counts[request] = counts.get(request, 0) + 1
        tokens, cost = tokens + chance, cost + costs.token
        if (rate := tokens / (cost + costs.guessing + depth_cost * max(counts.values()))) > best_rate:
            best, best_rate = counts.copy(), rate
    return best


class Speculator:
    """Lookup is free, so the draft model is asked only when lookup has nothing to offer."""

    def __init__(self, costs: Costs, lookup: bool, model: DraftModel | None, most: int | None) -> None:
        self.costs, self.model = costs, model
        self._looks_up = lookup
        self._most = costs.step_tokens - 1 if most is None else most
        self._lookups: dict[Request, Lookup] = {}

    def is_tempted(self, requests: Sequence[Request]) -> bool:
        """Whether guessing now would pay. If so, it probably will after the next token too."""
        return bool(self._by_lookup(requests) or self._by_model(requests))

    def guess(self, requests: Sequence[Request]) -> None:
        """Fill the drafts of some of the next step's requests."""
        if counts := self._by_lookup(requests):
            for request, count in counts.items():
                request.draft = request.possible(self._lookups[request].guesses(count))
        elif self.model:
            self.model.guess(self._by_model(requests))

    def forget(self, request: Request) -> None:
        self._lookups.pop(request, None)
        if self.model:
            self.model.forget(request)

    def _has_room(self, requests: Sequence[Request]) -> bool:
        return 0 < len(requests) < max(self.costs.step_tokens, 1 + self._most)

    def _by_lookup(self, requests: Sequence[Request]) -> dict[Request, int]:
        if not (self._looks_up and self._has_room(requests)):
            return {}
        for request in requests:
            if request not in self._lookups:
                self._lookups[request] = Lookup(request.tokens)
        return allot(
            {r: islice(self._lookups[r].chances(), r.room) for r in requests}, self.costs, self._most
        )

    def _by_model(self, requests: Sequence[Request]) -> dict[Request, int]:
        if not (self.model and self._has_room(requests)):
            return {}
        chances = {request: repeat(self.model.chance(request), request.room) for request in requests}
        return allot(chances, self.costs, self._most, self.model.cost)
