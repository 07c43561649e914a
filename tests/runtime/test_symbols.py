"""A compiled plan gives what the planner would, or says that it does not apply."""

from typing import NamedTuple

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from xpu.core.integers import cdiv, next_power_of_two
from xpu.core.symbols import Scope, apply, fixed


class Sizes(NamedTuple):
    groups: int
    rest: tuple


def planner(m, n):
    tile = 16 if m <= 16 else next_power_of_two(min(m, 64))
    rest = (abs(5 - n), max(m, n) % 7, apply(pow, n, 2), "tail" if m * n % 4 else None)
    return Sizes(cdiv(m, tile) * n, rest if n > 3 else tuple(range(n)))


@settings(max_examples=300)
@given(*[st.integers(0, 70)] * 4)
def test_a_plan_is_right_wherever_its_guards_hold(m, n, later_m, later_n):
    scope = Scope()
    bind = scope.compile(planner(scope.variable(m), scope.variable(n)))
    assert bind(m, n) == planner(m, n)
    assert bind(later_m, later_n) in (None, planner(later_m, later_n))


def test_a_plan_serves_other_values_until_a_decision_changes():
    scope = Scope()
    bind = scope.compile(planner(scope.variable(100), scope.variable(8)))
    assert bind(900, 12) == Sizes(180, (7, 4, 144, None))
    assert bind(20, 12) is None


def test_a_fixed_float_keeps_its_bits():
    for zero in (0.0, np.float32(0)):
        scope = Scope()
        bind = scope.compile((fixed(scope.variable(zero)),))
        assert (bind(zero), bind(-zero)) == ((0,), None)
