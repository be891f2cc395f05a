"""The public functions: look-up by name, and one plain function per family."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError, CompileError, unknown_name
from opforge.families import axis_reduce, split_k
from opforge.families.activations import ACTIVATIONS, user_activation
from opforge.generator import element_type, render
from opforge.manifest.compilers import compile_for_gpu
from opforge.manifest.dynamo import run_while_tracing
from opforge.manifest.operation import Operation
from opforge.manifest.registry import MANIFEST, Manifest, families
from opforge.runtime.arrays import describe

__all__ = ["Manifest", "device_header", "find", "get", "reduce", "register_activation", "split_k_reduce"]

_NAMERS = {"split_k": split_k.operation_name, "axis_reduce": axis_reduce.operation_name}


def get(name: str) -> Operation:
    """The operation of this name, or a KeyError that offers the nearest names."""
    return MANIFEST.get(name)


def find(patterns: str = "*") -> list[Operation]:
    """The operations that match any of the comma-separated patterns, which are those of --kernels."""
    return MANIFEST.find(patterns)


def register_activation(name: str, *, cuda: str, reference: Callable[[np.ndarray], np.ndarray]) -> None:
    """Adds an activation to every family that has them: a CUDA expression of `x`, and its NumPy twin."""
    activation = user_activation(name, cuda, reference)
    try:
        compile_for_gpu(render.expression_probe(activation.cuda), 90)
    except CompileError as error:
        raise ArgumentError(f"activation {name}: its expression does not compile:\n{error.log}") from None
    ACTIVATIONS[name] = activation
    MANIFEST.find()  # Lists the new operations, which torch.compile could not do while tracing.


def split_k_reduce(workspace: Any, *, out_dtype: Any = None, activation: str | None = None, **keywords: Any) -> Any:
    """activation(alpha * workspace.sum(axis) + beta * source + bias), added in index order; 16-bit input in f32.

    The output has `out_dtype`, else the type of `out`, else the workspace's. The other keywords are the operation's:
    axis, source, alpha, beta, bias, weights, scale, amax, the activation's parameters, out, config, stream and pdl.
    """
    name = _operation_name("split_k", _dtype("workspace", workspace), _out_dtype(out_dtype, keywords), activation)
    return MANIFEST.get(name)(workspace, **keywords)


def reduce(x: Any, op: str, axis: Any = None, *, out_dtype: Any = None, **keywords: Any) -> Any:
    """NumPy's sum, prod, max, min, mean, argmax, argmin, all or any of x, over None, one axis or a tuple of them.

    The output has x's type, unless `out_dtype` or `out` widens it. The other keywords are the operation's: keepdims,
    out, config, stream and pdl.
    """
    name = _operation_name("axis_reduce", _dtype("x", x), _out_dtype(out_dtype, keywords), op)
    return MANIFEST.get(name)(x, axis, **keywords)


def device_header(name: str) -> str:
    """Self-contained CUDA C++ for your own kernels: the device functions that opforge's kernels use."""
    headers = {key: path for family in families().values() for key, path in family.headers.items()}
    if name not in list(headers):
        raise unknown_name("device header", name, headers)
    return render.verbatim(headers[name]) + "\n"


@run_while_tracing
def _operation_name(*choices: Any) -> str:
    try:
        return _choose_operation(*choices)
    except TypeError:  # Perhaps from the cache, on a value that it cannot hash.
        return _choose_operation.__wrapped__(*choices)


@cache
def _choose_operation(kind: str, dtype: Any, out_dtype: Any, variant: Any) -> str:
    output = None if out_dtype is None else element_type(out_dtype, "out_dtype")
    return _NAMERS[kind](dtype, output, variant)


def _out_dtype(out_dtype: Any, keywords: dict[str, Any]) -> Any:
    return _dtype("out", keywords["out"]) if out_dtype is None and keywords.get("out") is not None else out_dtype


def _dtype(name: str, array: Any) -> Any:
    if hasattr(array, "dtype"):
        return array.dtype
    if described := describe(name, array):
        return described.tensor.element
    raise ArgumentTypeError(f"{name} is of type {type(array).__name__}; pass an array")
