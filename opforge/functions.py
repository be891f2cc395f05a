"""The public functions: look-up by name, and one plain function per family."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError, CompileError, unknown_name
from opforge.families import axis_reduce, collective, split_k
from opforge.families import cast_transpose as casts
from opforge.families.activations import ACTIVATIONS, user_activation
from opforge.generator import element_type, render
from opforge.manifest.compilers import compile_for_gpu
from opforge.manifest.dynamo import run_while_tracing
from opforge.manifest.operation import Operation
from opforge.manifest.registry import MANIFEST, families
from opforge.runtime.arrays import describe

_NAMERS: dict[str, Callable[..., str]] = {
    "split_k_reduce": split_k.operation_name,
    "reduce": axis_reduce.operation_name,
    "cast_transpose": casts.per_tensor_name,
    "quantize_blockwise": casts.blockwise_name,
    "collective": collective.operation_name,
    "fused_collective": collective.fused_name,
}
_SWITCHES = (int, np.bool_, type(None))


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
    name = choose_operation(
        "split_k_reduce", dtype_of("workspace", workspace), output_dtype(out_dtype, keywords), activation
    )
    return MANIFEST.get(name)(workspace, **keywords)


def reduce(x: Any, op: str, axis: Any = None, *, out_dtype: Any = None, **keywords: Any) -> Any:
    """NumPy's sum, prod, max, min, mean, argmax, argmin, all or any of x, over None, one axis or a tuple of them.

    "absmax" is the largest magnitude. The output has x's type, unless `out_dtype` or `out` widens it. The other
    keywords are the operation's: keepdims, out, config, stream and pdl.
    """
    name = choose_operation("reduce", dtype_of("x", x), output_dtype(out_dtype, keywords), op)
    return MANIFEST.get(name)(x, axis, **keywords)


def cast_transpose(
    x: Any,
    out_dtype: Any = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    dbias: Any = False,
    **keywords: Any,
) -> Any:
    """x times a scale, cast, and its transpose: a named tuple of out, out_t, scale_inv, amax and dbias.

    The type is `out_dtype`, else that of `out`, else e4m3. With `act_input`, x is a gradient and the activation's
    derivative is applied. `dbias` is True, False, or the array to write. The other keywords are the operation's:
    scale, amax, noop, act_input, out, out_t, scale_inv, config, stream and pdl.
    """
    if not isinstance(dbias, _SWITCHES):
        keywords["dbias"], dbias = dbias, True
    fused = activation, keywords.get("act_input") is not None, gated, False if dbias is None else dbias
    name = choose_operation("cast_transpose", dtype_of("x", x), _cast_dtype(out_dtype, keywords), *fused)
    return MANIFEST.get(name)(x, **keywords)


def quantize_blockwise(x: Any, out_dtype: Any = None, *, block: Any = (1, 128), **keywords: Any) -> Any:
    """FP8 with a scale per block of (1, 128) or (128, 128): a named tuple of out, scale_inv, out_t and scale_inv_t.

    The type is `out_dtype`, else that of `out`, else e4m3. The other keywords are the operation's: epsilon, pow2,
    rowwise, columnwise, the four outputs, config, stream and pdl.
    """
    name = choose_operation("quantize_blockwise", dtype_of("x", x), _cast_dtype(out_dtype, keywords), block)
    return MANIFEST.get(name)(x, **keywords)


def device_header(name: str) -> str:
    """Self-contained CUDA C++ for your own kernels: the device functions that opforge's kernels use."""
    headers = {key: path for family in families().values() for key, path in family.headers.items()}
    if name not in list(headers):
        raise unknown_name("device header", name, headers)
    files = headers[name]
    return "\n\n".join(map(render.verbatim, [files] if isinstance(files, str) else files)) + "\n"


@run_while_tracing
def choose_operation(*choices: Any) -> str:
    try:
        return _operation_name(*choices)
    except TypeError:  # Perhaps from the cache, on a value that it cannot hash.
        return _operation_name.__wrapped__(*choices)


@cache
def _operation_name(function: str, dtype: Any, out_dtype: Any, *variant: Any) -> str:
    output = None if out_dtype is None else element_type(out_dtype, "out_dtype")
    return _NAMERS[function](dtype, output, *variant)


def output_dtype(out_dtype: Any, keywords: dict[str, Any]) -> Any:
    return dtype_of("out", keywords["out"]) if out_dtype is None and keywords.get("out") is not None else out_dtype


def _cast_dtype(out_dtype: Any, keywords: dict[str, Any]) -> Any:
    if out_dtype is not None:
        return out_dtype
    for name in ("out", "out_t"):
        if keywords.get(name) is not None:
            return dtype_of(name, keywords[name])
    return "e4m3"


def dtype_of(name: str, array: Any) -> Any:
    if hasattr(array, "dtype"):
        return array.dtype
    if described := describe(name, array):
        return described.tensor.element
    raise ArgumentTypeError(f"{name} is of type {type(array).__name__}; pass an array")
