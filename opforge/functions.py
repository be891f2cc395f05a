"""The public functions: look-up by name, and one plain function per family."""

from collections.abc import Callable, Sequence
from typing import Any, Never, TypeAlias

import numpy as np

from opforge.errors import ArgumentError, CompileError, unknown_name
from opforge.families import attention, axis_reduce, split_k
from opforge.families import cast_transpose as casts
from opforge.families import epilogue as epilogues
from opforge.families.activations import add_activation, find_activation, user_activation
from opforge.generator import render
from opforge.manifest.choosing import (
    call_chosen,
    dtype_of,
    forget_choices,
    optional_dtype,
    output_dtype,
    refuses_unknown_keywords,
)
from opforge.manifest.compile_log import may_compile
from opforge.manifest.compilers import compile_for_gpu
from opforge.manifest.operation import Operation
from opforge.manifest.plugins import note_registration
from opforge.manifest.registry import MANIFEST, families, relist_operations

# The libraries share no types, and opforge imports none of them.
Array: TypeAlias = Any
"""From NumPy, torch, CuPy or JAX, or anything with DLPack or the CUDA array interface."""
DType: TypeAlias = Any
"""One of opforge's names, such as "bf16", or a NumPy or torch dtype."""
Stream: TypeAlias = Any
"""From torch, CuPy or cuda.core, or a handle as an int."""

_SWITCHES = (int, np.bool_, type(None))


def get(name: str) -> Operation:
    """The operation of this `name`, or a KeyError that offers the nearest names."""
    return MANIFEST.get(name)


def find(patterns: str = "*") -> list[Operation]:
    """The operations that match any of the comma-separated `patterns`, which are those of --kernels."""
    return MANIFEST.find(patterns)


@refuses_unknown_keywords
def epilogue(
    x: Array,
    *,
    axis: int | None = None,
    index: Array | None = None,
    weights: Array | None = None,
    row_scale: Array | None = None,
    column_scale: Array | None = None,
    alpha: float | Array = 1,
    bias: Array | None = None,
    activation: str | None = None,
    negative_slope: float | None = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    residual: Array | None = None,
    residual_out: Array | None = None,
    norm: str | None = None,
    norm_weight: Array | None = None,
    norm_bias: Array | None = None,
    norm_offset: float = 0,
    eps: float = 1e-6,
    normed: bool | Array = False,
    out_dtype: DType | None = None,
    scale: float | Array | None = None,
    amax: Array | None = None,
    block: str | Sequence[int] | None = None,
    pow2: bool | None = None,
    epsilon: float = 0,
    scale_layout: str = "te",
    scale_rounding: str = "up",
    rounding: str = "once",
    constant: Sequence[str] = (),
    out: Array | None = None,
    scale_inv: Array | None = None,
    config: object = None,
    stream: Stream | None = None,
    pdl: bool | None = None,
    **unknown: Never,
) -> epilogues.EpilogueResult:
    """Sums, scales, activates, adds a residual, normalises and quantises rows: any of those, in that order, at once.

    It gives a named tuple of out, residual, normed and scale_inv, with None for those of absent stages. The *working
    type* is that of `residual`, else of `norm_weight`, else of a 16-bit output, else of x, with f32 for s32.

    Args:
        x: In f32, f16, bf16 or s32. Rows lie along its last axis.
        axis: An axis of partitions, which are added in index order.
        index: (tokens, topk), in s32 or s64. A token adds these rows of x, and skips any that is out of range.
        weights: A factor for each partition of each row: of `index`'s shape, or of x's without its last axis.
        row_scale: A factor for each row.
        column_scale: A factor for each column.
        alpha: A number, or a one-element f32 array.
        bias: An addend for each column, or of shape (..., 1) for each row.
        activation: Its name. A gate, such as "swiglu", takes the left half through its function, times the right.
        negative_slope: For "leaky_relu"; 0.01 if left out.
        lower_bound: For "clamp"; none if left out.
        upper_bound: The same.
        residual: Added to the rows. The sum is rounded to its type and stored, and later stages read that.
        residual_out: Where that sum goes, which may be `residual`; else a new array.
        norm: "rms" or "layer".
        norm_weight: A factor for each column.
        norm_bias: For "layer": an addend for each column.
        norm_offset: Added to `norm_weight`; Gemma's is 1.
        eps: Added to the mean square.
        normed: True, or the array to write, for the norm's result in the working type as well.
        out_dtype: The output's type; else that of `out`, else the working type.
        scale: For an e4m3, e5m2 or s8 output, or NVFP4's for the tensor: a number or a one-element f32 array.
        amax: With a scale but no block: a one-element f32 array, raised to the largest magnitude before scaling.
        block: To find a scale for each: "row", (1, 128), (1, 64), (1, 32) for MXFP8 and MXFP4, or (1, 16) for NVFP4.
        pow2: Whether found f32 scales are rounded down to powers of two; if left out, for FP8 alone.
        epsilon: For those scales: the least that a row's or block's largest magnitude counts as.
        scale_layout: How blocks' scales are stored: "te", "plain", "torch" or "deepgemm".
        scale_rounding: For block=(1, 32): "up", so that nothing saturates, or "floor", the OCP's rule.
        rounding: "once", or "each" to round to the working type wherever an eager PyTorch model does.
        constant: The names of arguments that no running kernel writes, so that they may be read early under pdl.
        out: The array to write, which may be x if nothing is summed; else a new one.
        scale_inv: The array for the found scales, in f32, or MX's e8m0, or NVFP4's e4m3; else a new one.
        config: A configuration or its name; else the tuned one, or the default.
        stream: Else the current one of the arrays' library.
        pdl: Programmatic dependent launch; if left out, on from sm_90.
    """
    types = dtype_of("x", x), output_dtype(out_dtype, out, may_be_packed=True)
    working = optional_dtype("residual", residual), optional_dtype("norm_weight", norm_weight)
    choices = epilogues.operation_name, *types, *working, rounding, activation, norm, block
    keywords = {
        "axis": axis,
        "index": index,
        "weights": weights,
        "row_scale": row_scale,
        "column_scale": column_scale,
        "alpha": alpha,
        "bias": bias,
        "negative_slope": negative_slope,
        "lower_bound": lower_bound,
        "upper_bound": upper_bound,
        "residual": residual,
        "residual_out": residual_out,
        "norm_weight": norm_weight,
        "norm_bias": norm_bias,
        "norm_offset": norm_offset,
        "eps": eps,
        "normed": normed,
        "scale": scale,
        "amax": amax,
        "pow2": pow2,
        "epsilon": epsilon,
        "scale_layout": scale_layout,
        "scale_rounding": scale_rounding,
        "constant": constant,
        "out": out,
        "scale_inv": scale_inv,
        "config": config,
        "pdl": pdl,
        **unknown,
    }
    return call_chosen(choices, (x,), keywords, stream)


@refuses_unknown_keywords
def split_k_reduce(
    workspace: Array,
    *,
    out_dtype: DType | None = None,
    activation: str | None = None,
    axis: int = 0,
    source: Array | None = None,
    alpha: complex | Array = 1,
    beta: complex | Array | None = None,
    bias: Array | None = None,
    weights: Array | None = None,
    scale: float | Array | None = None,
    amax: Array | None = None,
    negative_slope: float | None = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    out: Array | None = None,
    config: object = None,
    stream: Stream | None = None,
    pdl: bool | None = None,
    **unknown: Never,
) -> Array:
    """activation(alpha * workspace.sum(axis) + beta * source + bias), added in index order; 16-bit input in f32.

    Args:
        workspace: The partitions: (partitions, n), (partitions, m, n) or (partitions, batch, m, n).
        out_dtype: The output's type; else that of `out`, else the workspace's.
        activation: Its name, such as "gelu". A gate, such as "swiglu", halves the width.
        axis: Where the partitions are.
        source: Of the output's type and shape. It may be `out` itself.
        alpha: A number, or a one-element array of the accumulator's type.
        beta: The same. Left out, it is 0, and `source` is not read.
        bias: Of shape (n,) or (m, 1), in the output's or the accumulator's type.
        weights: A factor for each row of each partition, in f32.
        scale: For an e4m3, e5m2 or s8 output: a number or a one-element f32 array, applied last.
        amax: For such an output: a one-element f32 array, raised to the largest magnitude before scaling.
        negative_slope: For "leaky_relu"; 0.01 if left out.
        lower_bound: For "clamp"; none if left out.
        upper_bound: The same.
        out: The array to write and return; else a new one of the workspace's library.
        config: A configuration or its name; else the tuned one, or the default.
        stream: Else the current one of the arrays' library.
        pdl: Programmatic dependent launch; if left out, on from sm_90.
    """
    choices = split_k.operation_name, dtype_of("workspace", workspace), output_dtype(out_dtype, out), activation
    keywords = {
        "axis": axis,
        "source": source,
        "alpha": alpha,
        "beta": beta,
        "bias": bias,
        "weights": weights,
        "scale": scale,
        "amax": amax,
        "negative_slope": negative_slope,
        "lower_bound": lower_bound,
        "upper_bound": upper_bound,
        "out": out,
        "config": config,
        "pdl": pdl,
        **unknown,
    }
    return call_chosen(choices, (workspace,), keywords, stream)


@refuses_unknown_keywords
def reduce(
    x: Array,
    op: str,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    out_dtype: DType | None = None,
    out: Array | None = None,
    config: object = None,
    stream: Stream | None = None,
    pdl: bool | None = None,
    **unknown: Never,
) -> Array:
    """Reduces an array over some of its axes, as NumPy does.

    Args:
        x: Of any shape and strides.
        op: "sum", "prod", "mean", "max", "min", "absmax" (the largest magnitude), "argmax", "argmin", "all" or "any".
        axis: One axis, several, or None for all. An index is over one axis, or all.
        keepdims: Whether the reduced axes stay, with an extent of 1.
        out_dtype: A wider type for the output; else that of `out`, else x's.
        out: The array to write and return; else a new one of x's library.
        config: A configuration or its name; else the tuned one, or the default.
        stream: Else the current one of the arrays' library.
        pdl: Programmatic dependent launch; if left out, on from sm_90.
    """
    choices = axis_reduce.operation_name, dtype_of("x", x), output_dtype(out_dtype, out), op
    keywords = {"axis": axis, "keepdims": keepdims, "out": out, "config": config, "pdl": pdl, **unknown}
    return call_chosen(choices, (x,), keywords, stream)


@refuses_unknown_keywords
def cast_transpose(
    x: Array,
    out_dtype: DType | None = None,
    *,
    scale: float | str | Array | None = None,
    pow2: bool | None = None,
    amax: Array | None = None,
    noop: Array | None = None,
    activation: str | None = None,
    act_input: Array | None = None,
    gated: bool = False,
    dbias: bool | Array = False,
    grouped: bool = False,
    offsets: Array | None = None,
    out: Array | None = None,
    out_t: Array | None = None,
    scale_inv: Array | None = None,
    config: object = None,
    stream: Stream | None = None,
    pdl: bool | None = None,
    **unknown: Never,
) -> casts.CastResult:
    """x times a scale, cast, and its transpose: a named tuple of out, out_t, scale_inv, amax and dbias.

    Args:
        x: In f32, f16 or bf16. Its leading axes fold into m.
        out_dtype: The outputs' type; else that of `out` or `out_t`, else e4m3.
        scale: For an FP8 output: a number, a one-element f32 array, or "current" to find it from the largest magnitude.
        pow2: Whether a current scale is rounded down to a power of two; if left out, it is not.
        amax: A one-element f32 array, raised to the largest magnitude before scaling, or with "current" set to it.
        noop: A one-element f32 array. While it holds 1, nothing is written.
        activation: Its name. It is applied to x, unless there is an `act_input`. A gate, such as "swiglu", halves x.
        act_input: What the activation got. x is then a gradient, and is multiplied by the derivative there.
        gated: Whether `act_input` is (m, 2n): the activation's half, then the half that it multiplied.
        dbias: True, or the array to write, for the column sums as well.
        grouped: Whether x is (groups, m, n). Every output then gains that first axis, and `scale` may have it.
        offsets: The s32 row at which each group of x ends. The scales, `amax` and `dbias` are then for each group.
        out: The (m, n) array to write; else a new one, as for each output.
        out_t: The (n, m) array to write.
        scale_inv: The one-element f32 array that gets 1 / scale.
        config: A configuration or its name; else the tuned one, or the default.
        stream: Else the current one of the arrays' library.
        pdl: Programmatic dependent launch; if left out, on from sm_90.
    """
    has_dbias, dbias_out = _asked_for(dbias)
    recipe = scale if isinstance(scale, str) else None
    types = dtype_of("x", x), _cast_dtype(out_dtype, out, out_t)
    choices = casts.per_tensor_name, *types, recipe, activation, act_input is not None, gated, has_dbias
    keywords = {
        "scale": scale if recipe is None else None,
        "pow2": pow2,
        "amax": amax,
        "noop": noop,
        "act_input": act_input,
        "dbias": dbias_out,
        "grouped": grouped,
        "offsets": offsets,
        "out": out,
        "out_t": out_t,
        "scale_inv": scale_inv,
        "config": config,
        "pdl": pdl,
        **unknown,
    }
    return call_chosen(choices, (x,), keywords, stream)


@refuses_unknown_keywords
def quantize_blockwise(
    x: Array,
    out_dtype: DType | None = None,
    *,
    block: str | Sequence[int] = (1, 128),
    epsilon: float = 0.0,
    pow2: bool = True,
    scale_rounding: str = "up",
    scale: float | Array | None = None,
    scale_layout: str = "te",
    rowwise: bool = True,
    columnwise: bool = True,
    activation: str | None = None,
    act_input: Array | None = None,
    gated: bool = False,
    dbias: bool | Array = False,
    grouped: bool = False,
    offsets: Array | None = None,
    out: Array | None = None,
    scale_inv: Array | None = None,
    out_t: Array | None = None,
    scale_inv_t: Array | None = None,
    tensor_scale_inv: Array | None = None,
    config: object = None,
    stream: Stream | None = None,
    pdl: bool | None = None,
    **unknown: Never,
) -> Any:
    """A scale for each row or block, both ways round: a named tuple of out, scale_inv, out_t and scale_inv_t.

    With dbias, or in NVFP4, the tuple goes on with dbias and tensor_scale_inv.

    Args:
        x: In f32, f16 or bf16. Its leading axes fold into m.
        out_dtype: e4m3, e5m2 or e2m1; else the type of `out` or `out_t`, else e4m3, or e2m1 for NVFP4.
        block: (1, 128), (1, 64), (128, 128) or "row" for f32 scales; (1, 32) for MXFP8 and MXFP4; (1, 16) for NVFP4.
        epsilon: For f32 scales: the least that a block's largest magnitude counts as.
        pow2: Whether f32 scales are rounded down to powers of two.
        scale_rounding: For MX: "up", so that nothing saturates, or "floor" for the OCP's rule.
        scale: NVFP4's scale for the whole tensor, as a number or an f32 array; else it is found.
        scale_layout: How blocks' scales are stored: "te", "plain", "torch" or "deepgemm".
        rowwise: Whether to compute `out` and `scale_inv`, which are otherwise None.
        columnwise: The same, for `out_t` and `scale_inv_t`.
        activation: As in `cast_transpose`.
        act_input: The same.
        gated: The same.
        dbias: The same.
        grouped: Whether x is (groups, m, n). Every output then gains that first axis.
        offsets: For block="row": the s32 row at which each group of x ends. `scale_inv_t` is then (groups, n).
        out: The (m, n) array to write, or (m, n / 2) in e2m1; else a new one, as for each output.
        scale_inv: The array that gets 1 / scale for each block of `out`.
        out_t: The (n, m) array to write.
        scale_inv_t: The same as `scale_inv`, for `out_t`.
        tensor_scale_inv: The one-element f32 array that gets the inverse of NVFP4's scale for the tensor.
        config: A configuration or its name; else the tuned one, or the default.
        stream: Else the current one of the arrays' library.
        pdl: Programmatic dependent launch; if left out, on from sm_90.
    """
    has_dbias, dbias_out = _asked_for(dbias)
    types = dtype_of("x", x), _cast_dtype(out_dtype, out, out_t)
    choices = casts.blockwise_name, *types, block, activation, act_input is not None, gated, has_dbias
    keywords = {
        "epsilon": epsilon,
        "pow2": pow2,
        "scale_rounding": scale_rounding,
        "scale": scale,
        "scale_layout": scale_layout,
        "rowwise": rowwise,
        "columnwise": columnwise,
        "act_input": act_input,
        "dbias": dbias_out,
        "grouped": grouped,
        "offsets": offsets,
        "out": out,
        "scale_inv": scale_inv,
        "out_t": out_t,
        "scale_inv_t": scale_inv_t,
        "tensor_scale_inv": tensor_scale_inv,
        "config": config,
        "pdl": pdl,
        **unknown,
    }
    return call_chosen(choices, (x,), keywords, stream)


@refuses_unknown_keywords
def merge_attention(
    values: Array,
    lse: Array,
    *,
    axis: int = 0,
    base: str | float = "e",
    out_dtype: DType | None = None,
    out: Array | None = None,
    lse_out: Array | None = None,
    config: object = None,
    stream: Stream | None = None,
    pdl: bool | None = None,
    **unknown: Never,
) -> attention.MergeResult:
    """Finishes split-KV attention: a named tuple of out, the splits' values weighted by softmax(lse), and their lse.

    Args:
        values: Each split's attention output, such as (splits, tokens, heads, d), in f32, f16 or bf16.
        lse: Each split's log-sum-exp, in f32, of that shape without d. A split where it is infinite is skipped.
        axis: Where the splits are, among the axes of `values`.
        base: Of the logarithm: "e", as in FlashAttention and vLLM, or 2, as in FlashInfer.
        out_dtype: The output's type; else that of `out`, else that of `values`.
        out: The array to write and return; else a new one of the inputs' library.
        lse_out: The same, for the merged lse, which is in f32 and in the same base.
        config: A configuration or its name; else the tuned one, or the default.
        stream: Else the current one of the arrays' library.
        pdl: Programmatic dependent launch; if left out, on from sm_90.
    """
    choices = attention.operation_name, dtype_of("values", values), output_dtype(out_dtype, out)
    keywords = {"axis": axis, "base": base, "out": out, "lse_out": lse_out, "config": config, "pdl": pdl, **unknown}
    return call_chosen(choices, (values, lse), keywords, stream)


def register_activation(name: str, *, cuda: str, reference: Callable[[np.ndarray], np.ndarray]) -> None:
    """Adds an activation to every family that has them.

    Args:
        name: What `activation=` and the operations' names will call it.
        cuda: One C++ expression of `x`.
        reference: Its NumPy twin, from a float64 array to another.
    """
    activation = user_activation(name, cuda, reference)
    try:
        if may_compile():
            compile_for_gpu(render.expression_probe(activation.cuda), 90)
    except CompileError as error:
        raise ArgumentError(f"activation {name}: its expression does not compile:\n{error.log}") from None
    replaces_ours = find_activation(name) is not None
    add_activation(activation)
    note_registration(name)
    if replaces_ours:
        relist_operations(name)
        forget_choices()
    MANIFEST.find()  # Lists the new operations, which torch.compile could not do while tracing.


def device_header(name: str) -> str:
    """Self-contained CUDA C++ for your own kernels: the device functions of the `name` "reduce" or "collective"."""
    headers = {key: path for family in families().values() for key, path in family.headers.items()}
    if name not in list(headers):
        raise unknown_name("device header", name, headers)
    files = headers[name]
    return "\n\n".join(map(render.verbatim, [files] if isinstance(files, str) else files)) + "\n"


def _cast_dtype(out_dtype: DType | None, out: Array | None, out_t: Array | None) -> DType | None:
    if out is None:
        return output_dtype(out_dtype, out_t, may_be_packed=True, name="out_t")
    return output_dtype(out_dtype, out, may_be_packed=True)


def _asked_for(output: bool | Array) -> tuple[bool, Array | None]:
    """Whether an optional output is wanted, and the array for it if there is one."""
    return (bool(output), None) if isinstance(output, _SWITCHES) else (True, output)
