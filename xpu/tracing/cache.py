"""The programs of one function: a few plans, and the calls that were last bound from them."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from xpu.tracing.plan import Call, Plan

MAX_PLANS = 256
MAX_CALLS = 1024
_MAX_NEWCOMERS = 32
_SIGHTINGS = 1 << 13
_PLANS_FOR_ONE_KEY = 32  # They are tried in turn.

clock = itertools.count(1)
_caches: weakref.WeakSet[ProgramCache] = weakref.WeakSet()


class ProgramCache:
    def __init__(self) -> None:
        self.calls: dict[Hashable, Call] = {}  # by exact key
        self._newcomers: deque[Hashable] = deque()  # Those keys, oldest first, are here,
        self._regulars: deque[Hashable] = deque()  # or here if they had been seen before.
        self._sightings: dict[int, int] = {}  # hashes of keys, by their low bits
        self.plans_made = self.calls_bound = 0
        self._plans: dict[Hashable, tuple[Plan, ...]] = {}  # by general key, newest first
        self._lock = threading.Lock()
        _caches.add(self)

    def bind(self, general: Hashable, variables: Sequence[Any]) -> Call | None:
        self.calls_bound += 1
        for plan in self._plans.get(general, ()):
            if call := plan.bind(*variables):
                return call
        return None

    def add_plan(self, general: Hashable, plan: Plan) -> None:
        with self._lock:
            plan.last_used = next(clock)
            self._plans[general] = rivals = (plan, *self._plans.get(general, ()))
            every = [each for plans in self._plans.values() for each in plans]
            if len(rivals) > _PLANS_FOR_ONE_KEY or len(every) > MAX_PLANS:
                among = rivals if len(rivals) > _PLANS_FOR_ONE_KEY else every
                self._drop(min(among, key=lambda each: each.last_used))

    def add_call(self, exact: Hashable, call: Call) -> None:
        """A stream of shapes that never return does not push out those that do."""
        digest = hash(exact)
        with self._lock:
            is_regular = self._sightings.get(digest % _SIGHTINGS) == digest
            self._sightings[digest % _SIGHTINGS], self.calls[exact] = digest, call
            (queue := self._regulars if is_regular else self._newcomers).append(exact)
            if len(queue) > (MAX_CALLS if is_regular else _MAX_NEWCOMERS):
                self.calls.pop(queue.popleft(), None)

    def drop(self, plan: Plan) -> None:
        with self._lock:
            self._drop(plan)

    def _drop(self, plan: Plan) -> None:
        left = (
            (key, tuple(p for p in plans if p is not plan)) for key, plans in self._plans.items()
        )
        self._plans = {key: plans for key, plans in left if plans}
        for key in [key for key, call in self.calls.items() if call.plan is plan]:
            del self.calls[key]
        queues = self._newcomers, self._regulars  # A key may hold its plan.
        self._newcomers, self._regulars = (deque(filter(self.calls.get, q)) for q in queues)

    def clear(self) -> None:
        for each in (self.calls, self._newcomers, self._regulars):
            each.clear()
        self._plans, self._lock = {}, threading.Lock()


def clear_all() -> None:
    for cache in _caches:
        cache.clear()


if hasattr(os, "register_at_fork"):  # A child has to find out again which devices it can use.
    os.register_at_fork(after_in_child=clear_all)
