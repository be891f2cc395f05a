"""Every private name of torch that a call uses. Each is there for speed, and has a stand-in that is as right."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

PRIVATE_NAMES: list[str] = []


def _private(path: str, stand_in: Callable[..., Any]) -> Any:
    PRIVATE_NAMES.append(path)
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found or stand_in


# The public function builds a Stream object, which takes longer than a launch.
current_stream = _private("_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)

# The public function is a wrapper that trebles its cost.
increment_version = _private("_C._increment_version", torch.autograd.graph.increment_version)

# make_fx always sets such a mode, so with none there is no need to ask whether it is tracing.
may_have_function_mode = _private("_C._is_torch_function_mode_enabled", lambda: True)

# Outside a level of forward-mode differentiation, there is no need to look for each tensor's tangent.
PRIVATE_NAMES.append("autograd.forward_ad._current_level")
MAY_HAVE_TANGENTS = "forward_ad._current_level >= 0" if hasattr(forward_ad, "_current_level") else "True"


_TensorGuards = _private("_C._dynamo.guards.TensorGuards", lambda *tensors, **sizes: None)


def tensor_guard(tensors: Sequence[Any], shapes: Any, strides: Any) -> Callable[..., bool] | None:
    """One call, where asking from Python takes eight for each tensor.

    It compares types, devices, sizes, `requires_grad` and dispatch keys, which tell lazy views and jit's tracing.
    """
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    return guards and guards.check


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Once Dynamo gives up on a caller, it would try this function and all that it calls, and break on each address."""
    set_strategy = _private("_C._dynamo.eval_frame.set_code_exec_strategy", lambda code, strategy: None)
    strategy = _private("_dynamo.types.FrameExecStrategy", lambda own, callees: None)
    skip = _private("_dynamo.types.FrameAction.SKIP", lambda: None)
    set_strategy(function.__code__, strategy(skip, skip))
