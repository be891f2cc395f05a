"""Numbers that record what is done with them, so that one run of a family's rules can serve many problems.

Arithmetic becomes *steps*, and comparisons become *guards*. Any other numbers that pass the guards would have taken the
same branches, so the steps give their results too. What a recorded number cannot follow (`float`, `hash`, `range`,
formatting) *pins* it: a guard then admits its present value alone. That is why these classes do not derive from `int`,
whose value C code reads unseen.

Integers are kept as polynomials, so that `4096 * m % 8 == 0` needs no guard, and all comparisons of `m` share one.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Any

Term = tuple[str, ...]
"""A product of variables; the empty one is 1."""
Polynomial = dict[Term, int]

_ACTIVE: ContextVar["Recording | None"] = ContextVar("recording", default=None)
_VARIABLE = re.compile(r"\bt\d+\b")


@dataclass
class _Range:
    low: float = -math.inf
    high: float = math.inf

    def test(self, expression: str) -> str:
        if self.low == self.high:
            return f"{expression} == {self.low}"
        if self.high == math.inf:
            return f"{expression} >= {self.low}"
        if self.low == -math.inf:
            return f"{expression} <= {self.high}"
        return f"{self.low} <= {expression} <= {self.high}"


class Recording:
    """Numbers record inside its `with` block. Elsewhere, as when a cache has kept one, they are plain values."""

    def __init__(self, *, is_portable: bool = False) -> None:
        self.is_portable = is_portable
        """Whether it will be printed in C, where no step can call Python."""
        self.scope: dict[str, Any] = {}
        """The objects that the printed text refers to."""
        self._steps: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        self._quotients: dict[str, tuple[Polynomial, int]] = {}
        self._guards: dict[str, _Range] = {}

    def __enter__(self) -> "Recording":
        self._token = _ACTIVE.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _ACTIVE.reset(self._token)

    def variable(self, name: str, value: Any) -> Any:
        """An input of the printed function. Names of the form t0 and k0 are the recording's own."""
        return Size(self, value, {(name,): 1}) if type(value) is int else Recorded(self, value, name)

    def constant(self, value: Any) -> str:
        name = f"k{len(self.scope)}"
        self.scope[name] = value
        return name

    def text(self, value: Any) -> str:
        """A Python expression for a value, recorded or not."""
        if self.owns(value):
            return value.expression
        value = shown(value)
        return str(int(value)) if isinstance(value, Integral) else self.constant(value)

    def owns(self, value: Any) -> bool:
        return isinstance(value, Recorded) and value.recording is self

    def step(self, expression: str, value: Any) -> Any:
        name = self._variables.setdefault(expression, f"t{len(self._steps)}")
        self._steps[name] = expression
        return self.variable(name, value)

    def quotient(self, dividend: "Size", divisor: int) -> "Size":
        result = self.step(f"{dividend.expression} // {divisor}", dividend.value // divisor)
        self._quotients[result.expression] = dividend.terms, divisor
        return result

    def require(self, expression: str, low: float, high: float) -> None:
        held = self._guards.setdefault(expression, _Range())
        held.low = max(held.low, low)
        held.high = min(held.high, high)

    def bound(self, terms: Polynomial, low: float, high: float) -> None:
        """Guards `low <= terms <= high`, in a normal form that lets guards on the same quantity merge."""
        offset = terms.get((), 0)
        varying = sorted((term, factor) for term, factor in terms.items() if term)
        scale = math.gcd(*(factor for _, factor in varying))
        if varying[0][1] < 0:
            self.bound({term: -factor for term, factor in terms.items()}, -high, -low)
            return
        if low > -math.inf:
            low = -((offset - low) // scale)
        if high < math.inf:
            high = (high - offset) // scale
        expression = _printed({term: factor // scale for term, factor in varying})
        if expression in self._quotients:
            dividend, divisor = self._quotients[expression]
            self.bound(dividend, low * divisor, high * divisor + divisor - 1)
        else:
            self.require(expression, low, high)

    def lines(self, body: Iterable[str]) -> list[str]:
        """`body`, after the guards, which return None, and the steps that anything needs."""
        lines: list[str] = []
        computed: set[str] = set()

        def compute_variables(text: str) -> None:
            for name in _VARIABLE.findall(text):
                if name not in computed:
                    computed.add(name)
                    compute_variables(self._steps[name])
                    lines.append(f"{name} = {self._steps[name]}")

        # Guards on the inputs alone go first, so that most other problems are turned away at once.
        for expression in sorted(self._guards, key=lambda text: bool(_VARIABLE.search(text))):
            compute_variables(expression)
            lines.append(f"if not {self._guards[expression].test(expression)}: return None")
        body = list(body)
        compute_variables(" ".join(body))
        return lines + body


def shown(value: Any) -> Any:
    """The present value, with no guard: for messages, and never for anything that reaches a plan."""
    return value.value if isinstance(value, Recorded) else value


def pinned(value: Any) -> Any:
    """The present value, which the trace will then insist on."""
    if is_recorded(value):
        value.pin()
    return shown(value)


def is_recorded(value: Any) -> bool:
    return isinstance(value, Recorded) and value.recording is _ACTIVE.get()


def _binary(symbol: str, function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: Any, other: Any) -> Any:
        operands = [each if is_recorded(each) else shown(each) for each in (self, other)]
        left, right = reversed(operands) if reflected else operands
        recorded = [each for each in operands if isinstance(each, Recorded)]
        # NumPy's numbers, for one, have an arithmetic of their own.
        if not recorded or not all(type(shown(each)) in (int, bool, float, complex) for each in operands):
            return function(pinned(left), pinned(right))
        value = function(shown(left), shown(right))
        recording = recorded[0].recording
        if all(isinstance(shown(each), int) for each in operands):
            result = _with_integers(recording, symbol, left, right, value)
            if result is not None:
                return result
        expression = f"({recording.text(left)}) {symbol} ({recording.text(right)})"
        if type(value) is not bool:
            return recording.step(expression, value)
        recording.require(f"({expression})", value, value)
        return value

    return method


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(pinned(self), *others)


class Recorded:
    __slots__ = ("_name", "recording", "value")
    __array_ufunc__ = None  # NumPy's operators then leave the work to ours.

    def __init__(self, recording: Recording, value: Any, name: str = "") -> None:
        self.recording = recording
        self.value = value
        self._name = name

    @property
    def expression(self) -> str:
        return self._name

    def pin(self) -> None:
        # As text, which tells 0.0 from -0.0, and lets NaN equal itself.
        self.recording.require(f"(repr({self.expression}) == {repr(self.value)!r})", True, True)

    __add__, __radd__ = _binary("+", operator.add), _binary("+", operator.add, reflected=True)
    __sub__, __rsub__ = _binary("-", operator.sub), _binary("-", operator.sub, reflected=True)
    __mul__, __rmul__ = _binary("*", operator.mul), _binary("*", operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _binary("/", operator.truediv), _binary("/", operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _binary("//", operator.floordiv), _binary("//", operator.floordiv, reflected=True)
    __mod__, __rmod__ = _binary("%", operator.mod), _binary("%", operator.mod, reflected=True)
    __lshift__, __rlshift__ = _binary("<<", operator.lshift), _binary("<<", operator.lshift, reflected=True)
    __rshift__, __rrshift__ = _binary(">>", operator.rshift), _binary(">>", operator.rshift, reflected=True)
    __and__ = __rand__ = _binary("&", operator.and_)
    __or__ = __ror__ = _binary("|", operator.or_)
    __eq__, __ne__ = _binary("==", operator.eq), _binary("!=", operator.ne)
    __lt__, __le__ = _binary("<", operator.lt), _binary("<=", operator.le)
    __gt__, __ge__ = _binary(">", operator.gt), _binary(">=", operator.ge)

    __int__, __float__, __complex__ = _pinning(int), _pinning(float), _pinning(complex)
    __hash__, __repr__, __format__ = _pinning(hash), _pinning(repr), _pinning(format)
    __pow__, __round__ = _pinning(pow), _pinning(round)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1

    def __rpow__(self, base: Any) -> Any:
        return base ** pinned(self)


class Size(Recorded):
    __slots__ = ("terms",)

    def __init__(self, recording: Recording, value: int, terms: Polynomial) -> None:
        super().__init__(recording, value)
        self.terms = terms

    @property
    def expression(self) -> str:
        text = _printed(self.terms)
        return text if text.isidentifier() else f"({text})"

    def pin(self) -> None:
        self.recording.bound(self.terms, self.value, self.value)

    __index__ = _pinning(operator.index)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def bit_length(self) -> Any:
        length = self.value.bit_length()
        return self.recording.step(f"{self.expression}.bit_length()", length) if is_recorded(self) else length


Integral.register(Size)


def _with_integers(recording: Recording, symbol: str, left: Any, right: Any, value: Any) -> Any:
    """The result, where polynomials give a simpler one than a new step would; else None."""
    a, b = _terms(left), _terms(right)
    if symbol == "+":
        return _size(recording, value, [*a.items(), *b.items()])
    if symbol == "-":
        return _size(recording, value, [*a.items(), *((term, -factor) for term, factor in b.items())])
    if symbol == "*":
        return _size(recording, value, [(tuple(sorted(s + t)), a[s] * b[t]) for s in a for t in b])
    if type(value) is bool:
        _guard_comparison(left - right, symbol)
        return value
    if isinstance(right, Size):
        if symbol in ("/", "//", "%"):
            _guard_comparison(right, "==")
        return None
    if symbol == "<<":
        return left * 2**right
    if symbol == ">>":
        return left // 2**right
    if symbol == "//" and right > 0:
        if any(factor % right for term, factor in a.items() if term):
            return recording.quotient(left, right)
        return _size(recording, value, [(term, factor // right) for term, factor in a.items()])
    if symbol == "%" and not any(factor % right for term, factor in a.items() if term):
        return value
    return None


def _terms(value: Any) -> Polynomial:
    return value.terms if isinstance(value, Size) else {(): int(value)}


def _guard_comparison(difference: Any, symbol: str) -> None:
    """Keeps `difference` on its present side of zero, as far as this comparison can tell."""
    if not isinstance(difference, Size):
        return
    if symbol in ("<", ">="):
        low, high = (0, math.inf) if difference.value >= 0 else (-math.inf, -1)
    elif symbol in (">", "<="):
        low, high = (1, math.inf) if difference.value > 0 else (-math.inf, 0)
    elif difference.value == 0:
        low, high = 0, 0
    else:
        low, high = (1, math.inf) if difference.value > 0 else (-math.inf, -1)
    difference.recording.bound(difference.terms, low, high)


def _size(recording: Recording, value: int, addends: Iterable[tuple[Term, int]]) -> Any:
    total: Polynomial = {}
    for term, factor in addends:
        total[term] = total.get(term, 0) + factor
    terms = {term: factor for term, factor in total.items() if factor}
    return Size(recording, value, terms) if any(terms) else value


def _printed(terms: Polynomial) -> str:
    products = []
    for term, factor in sorted(terms.items(), key=lambda item: (item[1] < 0, not item[0], item[0])):
        factors = term if term and abs(factor) == 1 else (str(abs(factor)), *term)
        products.append(f"{'-' if factor < 0 else '+'} {' * '.join(factors)}")
    return " ".join(products).removeprefix("+ ")
