"""The one table of activations: each one's CUDA expression of `x`, and its NumPy twin."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    cuda: str
    reference: Callable[..., np.ndarray]
    exact: bool = False
    """If so, the reference gets x in the kernel's type and gives the kernel's bits; if not, it gets float64."""
    parameters: Mapping[str, float] = field(default_factory=dict)
    """Keywords and their defaults. The expression finds them in `p`."""
    f64_error: float = 2.0**-48
    derivative: Callable[[np.ndarray], np.ndarray] | None = None
    """The twin of `d<name>` in common/derivatives.cuh."""
    gated: bool = False
    """If so, the result is f(left half) * right half, where `cuda` and `reference` are f."""
    replaceable: bool = False
    """Whether a program may register this name, and so put its own function in this one's place."""

    def error_bound(self, dtype: np.dtype) -> float:
        """The result y is within this times 1 + |y| of the true value."""
        return 0.0 if self.exact else self.f64_error if dtype == np.float64 else F32_ERROR

    def steepest(self, magnitude: np.ndarray) -> Any:
        """A bound on the slope, up to this magnitude of x."""
        return np.fmax(_HARDSWISH_SLOPE, self.derivative(magnitude)) if self.derivative else _HARDSWISH_SLOPE


# No built-in activation is steeper but srelu, whose slope grows with x.
_HARDSWISH_SLOPE = 1.5
F32_ERROR = 2.0**-20


def _at_least(x: np.ndarray, low: Any) -> np.ndarray:
    return np.where(x < low, x.dtype.type(low), x)


def _clamp(x: np.ndarray, lower_bound: Any, upper_bound: Any) -> np.ndarray:
    x = _at_least(x, lower_bound)
    return np.where(x > upper_bound, x.dtype.type(upper_bound), x)


def _gated(x: np.ndarray, gate: np.ndarray) -> np.ndarray:
    return _at_least(x, -1000) * gate


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erfc, (x / -math.sqrt(2)).ravel().data), np.float64, x.size).reshape(x.shape) / 2


def _gelu_slope(x: np.ndarray) -> np.ndarray:
    x = _clamp(x, -1000, 1000)
    return _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _sigmoid_gated(name: str, linear: float, cubic: float = 0) -> Activation:
    """x * sigmoid(linear * (x + cubic * x^3))"""

    def inner(x: np.ndarray) -> np.ndarray:
        return linear * x * (1 + cubic * x * x) if cubic else linear * x

    def slope(x: np.ndarray) -> np.ndarray:
        x = _clamp(x, -1000, 1000)
        return _sigmoid(inner(x)) * (1 + x * linear * (1 + 3 * cubic * x * x) * _sigmoid(-inner(x)))

    return Activation(name, f"{name}(x)", lambda x: _gated(x, _sigmoid(inner(x))), derivative=slope)


def _gate(name: str, function: Activation, *, replaceable: bool = False) -> Activation:
    return replace(function, name=name, gated=True, derivative=None, replaceable=replaceable)


_GELU = Activation("gelu", "gelu(x)", lambda x: _gated(x, _normal_cdf(x)), derivative=_gelu_slope)
_GELU_TANH = _sigmoid_gated("gelu_tanh", math.sqrt(8 / math.pi), 0.044715)
_SILU = _sigmoid_gated("silu", 1)

BUILT_IN = {
    activation.name: activation
    for activation in (
        _gate("swiglu", _SILU),
        Activation(
            "relu",
            "relu(x)",
            lambda x: _at_least(x, 0),
            exact=True,
            derivative=lambda x: np.heaviside(x, x.dtype.type(0)),
        ),
        _GELU,
        _GELU_TANH,
        _SILU,
        Activation("sigmoid", "sigmoid(x)", _sigmoid),
        Activation("tanh", "tanh(x)", np.tanh),
        Activation("hardswish", "hardswish(x)", lambda x: _gated(x, _clamp(x + 3, 0, 6) * (1 / 6)), exact=True),
        Activation(
            "leaky_relu",
            "leaky_relu(x, p.negative_slope)",
            lambda x, negative_slope: np.where(x < 0, x * negative_slope, x),
            exact=True,
            parameters={"negative_slope": 0.01},
        ),
        Activation(
            "clamp",
            "clamp(x, p.lower_bound, p.upper_bound)",
            _clamp,
            exact=True,
            parameters={"lower_bound": -math.inf, "upper_bound": math.inf},
        ),
        # Programs may have registered any name but those above, so every further entry is replaceable.
        _gate("geglu", _GELU, replaceable=True),
        _gate("geglu_tanh", _GELU_TANH, replaceable=True),
        replace(_sigmoid_gated("qgelu", 1.702), replaceable=True),
        Activation(
            "srelu",
            "srelu(x)",
            lambda x: _at_least(x, 0) ** 2,
            exact=True,
            derivative=lambda x: 2 * _at_least(x, 0),
            replaceable=True,
        ),
    )
}
_TABLE = dict(BUILT_IN)


def find_activation(name: Any) -> Activation | None:
    """What `name` means now. A registration can change that, so key a cache by the result and not by the name."""
    return _TABLE.get(name) if isinstance(name, str) else None


def activation_names() -> list[str]:
    return list(_TABLE)


def activations() -> list[Activation]:
    return list(_TABLE.values())


def is_built_in(activation: Activation) -> bool:
    return BUILT_IN.get(activation.name) is activation


def add_activation(activation: Activation) -> None:
    _TABLE[activation.name] = activation


def user_activation(name: Any, cuda: Any, reference: Any) -> Activation:
    """Checks all that can be checked without a compiler."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name)):
        raise ArgumentError(f"name is {name!r}; use up to 40 lower-case letters, digits and underscores")
    if name in _TABLE and not _TABLE[name].replaceable:
        raise ArgumentError(f"the activation name {name!r} is already taken")
    if not isinstance(cuda, str) or not callable(reference):
        raise ArgumentTypeError(f"activation {name}: cuda must be a string, and reference a function of a NumPy array")
    if not cuda.strip():
        raise ArgumentError(f"activation {name}: cuda is empty; pass one expression of x")
    if found := re.search(r"[^\w\s.,()+\-*/<>=!?:&|^~%]|//|/\*|<%|%>|%:", cuda, re.ASCII):
        raise ArgumentError(f"activation {name}: cuda must be one expression of x, and it holds {found[0]!r}")
    try:
        with np.errstate(all="ignore"):
            shape = np.shape(reference(np.linspace(-1, 1, 4)))
    except Exception as error:
        raise ArgumentError(f"activation {name}: its reference fails on a NumPy array: {error}") from error
    if shape != (4,):
        raise ArgumentError(f"activation {name}: its reference must keep an array's shape, and turns (4,) into {shape}")
    # An expression is likely to hold f32 constants and functions, whatever the type of x.
    return Activation(name, " ".join(cuda.split()), reference, f64_error=F32_ERROR)
