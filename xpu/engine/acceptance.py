"""How often a draft model's tokens come true: in all, and by how sure it was of them."""

from __future__ import annotations

import bisect
import math

_LOGPROB_EDGES = [math.log(probability) for probability in (0.25, 0.5, 0.8)]
_FIRST_RATES = 0.3, 0.5, 0.7, 0.9  # below, between and above those, until they are measured
_FIRST_OVERALL_RATE = 0.6
_FIRST_WEIGHT = 4  # A first rate counts as so many tokens.
_MAX_WEIGHT = 40  # Older tokens fade.


class _Rate:
    """A running mean, which starts from a prior rate and forgets it as tokens come."""

    def __init__(self) -> None:
        self._weight = _FIRST_WEIGHT
        self._prior_share = 1.0
        self._measured = 0.0  # the part of the mean that its own tokens make up

    def given(self, prior: float) -> float:
        return self._measured + self._prior_share * prior

    def record(self, is_right: bool) -> None:
        self._weight = min(self._weight + 1, _MAX_WEIGHT)
        self._measured += (is_right - self._measured) / self._weight
        self._prior_share -= self._prior_share / self._weight


class Acceptance:
    """A text's prior rates are those that its `parent` has now, which hears of every token too.

    So texts that run together learn from each other's guesses, even before they have their own.
    """

    def __init__(self, parent: Acceptance | None = None) -> None:
        self._parent = parent
        self._overall = _Rate()
        self._by_logprob = [_Rate() for _ in _FIRST_RATES]

    @property
    def rate(self) -> float:
        return self._overall.given(self._parent.rate if self._parent else _FIRST_OVERALL_RATE)

    def rate_at(self, logprob: float) -> float:
        """Of a token to which the draft model gives this logprob."""
        index = bisect.bisect(_LOGPROB_EDGES, logprob)
        prior = self._parent.rate_at(logprob) if self._parent else _FIRST_RATES[index]
        return self._by_logprob[index].given(prior)

    def record(self, logprob: float, is_right: bool) -> None:
        self._overall.record(is_right)
        self._by_logprob[bisect.bisect(_LOGPROB_EDGES, logprob)].record(is_right)
        if self._parent:
            self._parent.record(logprob, is_right)
