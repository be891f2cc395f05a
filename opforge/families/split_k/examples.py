"""The calls that the profiler and `opforge check` make."""

from collections.abc import Iterator
from dataclasses import replace
from math import isfinite
from typing import Any

from opforge.families.split_k.formula import F32, Formula
from opforge.families.split_k.problem import SplitKProblem
from opforge.families.stages.rows import Rows
from opforge.generator import Tensor


def example(
    formula: Formula,
    m: int,
    n: int,
    partitions: int,
    alpha: Any = 1,
    beta: Any = 0,
    bias: str = "none",
    weights: str = "none",
    batch_count: int = 1,
) -> dict[str, Any]:
    batch = () if batch_count == 1 else (batch_count,)
    rows = (*batch, m, partitions) if weights == "mk" else (partitions, *batch, m)
    call = {"workspace": Tensor.dense(formula.workspace, (*rows, n)), "alpha": alpha, "beta": beta}
    if beta:
        call["source"] = Tensor.dense(formula.output, (*batch, m, n))
    if bias != "none":
        call["bias"] = Tensor.dense(
            formula.accumulator if formula.saturates else formula.output, (n,) if bias == "n" else (m, 1)
        )
    if weights != "none":
        call |= {"weights": Tensor.dense("f32", rows), "axis": len(rows) - 1 if weights == "mk" else 0}
    for stage in formula.stages:
        call |= stage.example(Rows(formula.output, (*batch, m), n), {})
    return call


def flag_values(formula: Formula, problem: SplitKProblem) -> dict[str, Any]:
    tensors = problem.tensors
    batch_count, m, n = (1, 1, *tensors["out"].shape)[-3:]
    flags: dict[str, Any] = {"m": m, "n": n * (1 + formula.gated), "partitions": problem.partitions}
    flags["beta"] = int("source" in tensors)
    for name in ("alpha", "beta"):
        value = problem.scalars[name]
        if name not in tensors and value.imag == 0 and isfinite(value.real):
            flags[name] = f"{value.real:g}"
    if "bias" in tensors:
        flags["bias"] = "n" if len(tensors["bias"].shape) == 1 else "m"
    if "weights" in tensors:
        flags["weights"] = "mk" if problem.partition_strides["weights"] == 1 else "km"
    return flags | ({"batch_count": batch_count} if batch_count != 1 else {})


def check_calls(formula: Formula) -> Iterator[dict[str, Any]]:
    workspace, accumulator, output = formula.workspace, formula.accumulator, formula.output
    alpha, beta = {"integer": (3, -7), "complex": (1.3 - 0.4j, 0.7 + 0.2j)}.get(accumulator.category, (1.3, 0.7))
    halves = 2 if formula.gated else 1
    yield example(formula, 0, 8, 4)
    yield example(formula, 2, 16, 0, 1, beta)
    yield example(formula, 33, 136 * halves, 5, alpha, beta, bias="m")
    yield example(formula, 3, 48, 611)
    yield example(formula, 3, 705 * halves, 37, alpha)
    yield example(formula, 35, 248 * halves, 1)
    yield example(formula, 5, 48, 19, bias="n")
    yield example(formula, 5, 48, 3, alpha) | {"bias": Tensor.dense(accumulator, (48,))}

    padded = Tensor(workspace, (9, 7, 48), (7 * 56, 56, 1))
    scalar = Tensor.dense(accumulator, (1,))
    on_device = {"alpha": scalar, "beta": scalar} | ({"scale": scalar} if formula.saturates else {})
    column_major = Tensor(output, (7, 48 // halves), (1, 9), output.size)
    yield {"workspace": padded, "source": Tensor(output, (7, 48), (64, 1)), **on_device}
    yield {"workspace": padded, "out": column_major, "bias": Tensor(output, (48,), (-2,), output.size)}
    yield {"workspace": replace(padded, shape=(2, 7, 48))}
    yield {"workspace": replace(padded, alignment=workspace.size), "axis": 1}
    yield {
        "workspace": Tensor(workspace, (3, 2, 5, 16), (24, -800, 80, 1)),
        "source": Tensor(output, (2, 5, 16), (0, -1, 5)),
        "beta": beta,
        "bias": Tensor.dense(accumulator, (5, 1)),
    }
    if formula.takes_weights:
        yield example(formula, 7, 80, 8, weights="mk")
        yield example(formula, 3, 16, 70, alpha, weights="km")
        yield example(formula, 3, 16, 150, alpha, beta, bias="n", weights="km")
        yield {"workspace": padded, "out": column_major, "weights": Tensor(F32, (9, 7), (1, 10))}
        yield {"workspace": Tensor(workspace, (3, 8, 4), (32, 1, 8)), "weights": Tensor.dense("f32", (3, 8))}
