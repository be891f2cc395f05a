"""The calls that the profiler and `opforge check` make, and the operations that are listed."""

from collections.abc import Iterator
from typing import Any

from opforge.families.epilogue.formula import Formula
from opforge.families.epilogue.problem import EpilogueProblem
from opforge.families.stages.rows import Rows
from opforge.generator import Tensor, element_type

CORE = "residual_rmsnorm_bf16_f32_bf16"
LISTED = (
    CORE,
    "residual_rmsnorm_f32_f32_bf16",
    "residual_rmsnorm_f16_f32_f16",
    "residual_rmsnorm_each_f32_f32_bf16",
    "residual_rmsnorm_bf16_f32_e4m3",
    "residual_rmsnorm_rowwise_bf16_f32_e4m3",
    "residual_rmsnorm_block128_bf16_f32_e4m3",
    "residual_layernorm_f16_f32_f16",
    "residual_layernorm_rowwise_s32_s32_s8",
    "rmsnorm_bf16_f32_bf16",
    "layernorm_f32_f32_f32",
    "residual_bf16_f32_bf16",
    "epilogue_bf16_f32_bf16",
    "epilogue_s32_s32_f16",
    "rowwise_bf16_f32_e4m3",
    "block64_f16_f32_e5m2",
    "residual_rmsnorm_mx_bf16_f32_e4m3",
    "mx_bf16_f32_e2m1",
    "swiglu_nvfp4_bf16_f32_e2m1",
    "swiglu_epilogue_bf16_f32_bf16",
    "swiglu_epilogue_f32_f32_bf16",
    "swiglu_rowwise_bf16_f32_e4m3",
    "swiglu_block128_bf16_f32_e4m3",
    "geglu_tanh_each_bf16_f32_bf16",
    "clamp_epilogue_f32_f32_s8",
    "gelu_residual_layernorm_block64_each_f32_f32_e4m3",
)
"""Every stage, and the common chains. Any other name of the grammar works too."""


def example(
    formula: Formula,
    m: int,
    n: int,
    partitions: int = 1,
    combine: str = "sum",
    scales: str = "none",
    bias: str = "none",
    scale_layout: str = "te",
) -> dict[str, Any]:
    working = formula.working({})
    if formula.output.size == 1 and working.size == 4:
        working = element_type("bf16")
    rows = Rows(working, (m,), n)
    flags = {"partitions": partitions, "combine": combine, "scales": scales, "bias": bias, "scale_layout": scale_layout}
    call: dict[str, Any] = {}
    for stage in formula.active:
        call |= stage.example(rows, flags)
    return call


def flag_values(formula: Formula, problem: EpilogueProblem) -> dict[str, Any]:
    rows, tensors = problem.rows, problem.tensors
    partitions = 1 if problem.partitions is None else problem.partitions
    flags: dict[str, Any] = {"m": rows.count, "n": rows.width * formula.halves, "partitions": partitions}
    if "index" in tensors or "weights" in tensors:
        flags["combine"] = "gather" if "index" in tensors else "weighted"
    if "row_scale" in tensors or "column_scale" in tensors:
        flags["scales"] = "both"
    if "bias" in tensors:
        flags["bias"] = "m" if tensors["bias"].shape[-1] == 1 else "n"
    return flags


def typical_calls(formula: Formula, width: int) -> Iterator[dict[str, Any]]:
    """One for each kernel that is listed: plain, deep, and with every optional operand in awkward strides."""
    n = width * formula.halves
    yield example(formula, 5, n)
    yield example(formula, 3, n, 19)
    n -= formula.halves * formula.output.packed
    call = example(formula, 3, n, 3, "gather", "both", "n", "torch")
    call["x"] = Tensor(formula.input, (9, n), (-2 * n, 2), formula.input.size)
    if "norm_weight" in call:
        call |= {"normed": True, "norm_offset": 1.0, "constant": ("norm_weight", "bias")}
    yield call | {"alpha": Tensor.dense("f32", (1,))}


def check_calls(formula: Formula) -> Iterator[dict[str, Any]]:
    yield example(formula, 0, 8 * formula.halves)
    for width in (8, 120, 1000):
        yield from typical_calls(formula, width)
    for width in (3, 261, 4088, 16376, 40000):
        yield example(formula, 2, (width + width % formula.output.packed) * formula.halves)
