"""The built-in activations as users write them in torch, for the profiler's peers."""

from collections.abc import Callable
from typing import Any

from opforge.errors import UnsupportedError
from opforge.families.activations import Activation, is_built_in


def in_torch(activation: Activation | None) -> Callable[..., Any]:
    """A function of a tensor and the activation's parameters. A gate halves the last axis."""
    import torch
    from torch.nn import functional

    if activation is None:
        return lambda x: x
    if not is_built_in(activation):
        raise UnsupportedError(f"torch has no {activation.name}")

    def gelu_tanh(x: Any) -> Any:
        return functional.gelu(x, approximate="tanh")

    def gate(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: function(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]

    written_out: dict[str, Callable[..., Any]] = {
        "gelu_tanh": gelu_tanh,
        "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
        "srelu": lambda x: functional.relu(x).square(),
        "clamp": lambda x, lower_bound, upper_bound: x.clamp(lower_bound, upper_bound),
        "swiglu": gate(functional.silu),
        "geglu": gate(functional.gelu),
        "geglu_tanh": gate(gelu_tanh),
    }
    return written_out.get(activation.name) or getattr(functional, activation.name)
