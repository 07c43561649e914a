"""Numbers that stay open while a call is planned, so that one plan serves many calls.

A row count or a scalar is a variable. Arithmetic on it builds an expression. Whatever turns an
expression into a decision (a comparison, an index, a `range`) gets the answer for the call at hand,
and leaves a guard. A plan is right for every later call that passes its guards.

To a type checker a Symbol is an int, and planners need not know which they hold.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Scope:
    """The variables of one plan, and the guards on them."""

    def __init__(self) -> None:
        self._variables: list[Symbol] = []
        self._expressions: dict[Any, Symbol] = {}
        self._guards: dict[int, tuple[Symbol, Any]] = {}

    def variable(self, example: Any) -> Any:
        self._variables.append(Symbol(self, example, "", ()))
        return self._variables[-1]

    def expression(self, function: Callable[..., Any], form: str, *operands: Any) -> Symbol:
        """`form` is Python for `function(*operands)`. Equal expressions are one object."""
        key = form, *((id(each),) if isinstance(each, Symbol) else each for each in operands)
        if key not in self._expressions:
            value = function(*map(example, operands))
            self._expressions[key] = Symbol(self, value, form, operands)
        return self._expressions[key]

    def guard(self, symbol: Symbol) -> Any:
        self._guards[id(symbol)] = symbol, symbol.example
        return symbol.example

    def compile(self, template: T) -> Callable[..., T | None]:
        """A function from the variables to the template with numbers in place of its symbols.

        The template is made of tuples. The function gives None if a guard fails.
        """
        if not self._variables:
            return lambda: template
        names = {id(symbol): f"v{k}" for k, symbol in enumerate(self._variables)}
        lines = [f"def bind({', '.join(names.values())}):"]
        constants: dict[str, Any] = {}

        def spell(value: Any) -> str:
            if isinstance(value, Symbol):
                if id(value) not in names:
                    text = value.form.format(*map(spell, value.operands))
                    names[id(value)] = f"t{len(names)}"
                    lines.append(f" {names[id(value)]} = {text}")
                return names[id(value)]
            if isinstance(value, tuple) and _is_open(value):
                items = f"({', '.join(map(spell, value))},)"
                named = type(value) is not tuple
                return f"tuple.__new__({spell(type(value))}, {items})" if named else items
            if type(value) in (int, bool):
                return f"({value})"
            constants[name := f"c{len(constants)}"] = value
            return name

        # A choice of kernel is what most often tells two plans apart, so those come first.
        for symbol, value in sorted(self._guards.values(), key=lambda g: type(g[1]) is bool):
            held = "not " * value if type(value) is bool else f"{spell(value)} != "
            lines.append(f" if {held}{spell(symbol)}: return None")
        lines.append(f" return {spell(template)}")
        exec("\n".join(lines), constants)  # Only names and integers of ours are in the text.
        return constants["bind"]  # type: ignore[no-any-return]


def _arithmetic(name: str, sign: str, neutral: int | None, reflected: bool = False) -> Any:
    function, form = getattr(operator, name), f"{{}} {sign} {{}}"

    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | Symbol):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        if type(other) is int and other == 0 and name == "mul":
            return 0
        swap = reflected and name not in ("add", "mul")
        return self.scope.expression(function, form, *((other, self) if swap else (self, other)))

    return method


def _comparison(name: str, sign: str) -> Any:
    function, form = getattr(operator, name), f"{{}} {sign} {{}}"

    def method(self: Symbol, other: Any) -> Any:
        if other is self:
            return function(0, 0)
        if not isinstance(other, int | float | Symbol):
            return NotImplemented
        return self.scope.guard(self.scope.expression(function, form, self, other))

    return method


class Symbol:
    __slots__ = ("example", "form", "operands", "scope")

    def __init__(self, scope: Scope, example: Any, form: str, operands: tuple[Any, ...]) -> None:
        self.scope, self.example, self.form, self.operands = scope, example, form, operands

    __add__ = __radd__ = _arithmetic("add", "+", 0)
    __mul__ = __rmul__ = _arithmetic("mul", "*", 1)
    __sub__, __rsub__ = _arithmetic("sub", "-", 0), _arithmetic("sub", "-", None, True)
    __mod__, __rmod__ = _arithmetic("mod", "%", None), _arithmetic("mod", "%", None, True)
    __floordiv__ = _arithmetic("floordiv", "//", 1)
    __rfloordiv__ = _arithmetic("floordiv", "//", None, True)
    __eq__, __lt__, __le__ = (
        _comparison("eq", "=="),
        _comparison("lt", "<"),
        _comparison("le", "<="),
    )
    __gt__, __ge__ = _comparison("gt", ">"), _comparison("ge", ">=")

    def __neg__(self) -> Symbol:
        return self.scope.expression(operator.neg, "-{}", self)

    def __abs__(self) -> Symbol:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return int(self.scope.guard(self))

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return repr(self.scope.guard(self))


def _is_open(value: Any) -> bool:
    return isinstance(value, Symbol) or (isinstance(value, tuple) and any(map(_is_open, value)))


def example(value: Any) -> Any:
    """What it is in the call at hand, with no guard: for its type, which a plan's key holds."""
    if isinstance(value, Symbol):
        return value.example
    if isinstance(value, tuple) and _is_open(value):
        return tuple.__new__(type(value), map(example, value))
    return value


def apply(function: Callable[..., T], *arguments: Any) -> T:
    """A pure function's result, which each later call works out for itself."""
    scope = next((each.scope for each in arguments if isinstance(each, Symbol)), None)
    if scope is None:
        return function(*arguments)
    form = f"{{}}({', '.join(['{}'] * len(arguments))})"
    return scope.expression(operator.call, form, function, *arguments)  # type: ignore[return-value]


def decide(function: Callable[..., T], *arguments: Any) -> T:
    """A pure function's result, which has to be the same for each later call."""
    result = apply(function, *arguments)
    return result.scope.guard(result) if isinstance(result, Symbol) else result


def fixed(value: T) -> T:
    """A number as it is, for a plan that then serves no other."""
    if not isinstance(value, Symbol):
        return value
    decide(_bits, value)
    return value.example  # type: ignore[no-any-return]


def _bits(number: Any) -> Any:
    """Comparing floats cannot tell zeros or NaNs apart."""
    return number.tobytes() if hasattr(number, "tobytes") else repr(number)
