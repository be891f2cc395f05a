"""The same job as users write it in torch and CuPy."""

from collections.abc import Callable
from typing import Any

from opforge.errors import UnsupportedError
from opforge.families.split_k.formula import Formula
from opforge.families.torch_activations import in_torch


def with_torch(formula: Formula) -> Callable[..., None]:
    import torch

    in_torch(formula.activation)  # Refuses a function that torch lacks.
    stages = [stage for stage in formula.stages if stage.is_on]
    accumulator = getattr(torch, formula.accumulator.dtype.name)
    bare = formula.output is formula.workspace and formula.epilogue is None

    def reduce(
        workspace: Any,
        out: Any,
        source: Any = None,
        alpha: Any = 1,
        beta: Any = 0,
        axis: int = 0,
        bias: Any = None,
        weights: Any = None,
        **of_stages: Any,
    ) -> None:
        if bare and alpha == 1 and beta == 0 and bias is None and weights is None and not torch.compiler.is_compiling():
            torch.sum(workspace, axis, dtype=out.dtype, out=out)
            return
        total = (workspace if weights is None else workspace * weights[..., None]).sum(axis, dtype=accumulator)
        total = total if alpha == 1 else alpha * total
        total = total if beta == 0 else total + beta * source.to(accumulator)
        total = total if bias is None else total + bias
        for stage in stages:
            total = stage.with_torch(total, of_stages)
        out.copy_(total)

    return reduce


def with_cupy(formula: Formula) -> Callable[..., None]:
    if formula.epilogue or formula.saturates:
        raise UnsupportedError("CuPy has no activations or saturating casts")
    accumulator = formula.accumulator.dtype

    def reduce(
        workspace: Any,
        out: Any,
        source: Any = None,
        alpha: Any = 1,
        beta: Any = 0,
        axis: int = 0,
        bias: Any = None,
        weights: Any = None,
    ) -> None:
        terms = workspace if weights is None else workspace * weights[..., None]
        if alpha == 1 and beta == 0 and bias is None:
            terms.sum(axis, dtype=accumulator, out=out)
            return
        total = alpha * terms.sum(axis, dtype=accumulator)
        total = total if beta == 0 else total + beta * source.astype(accumulator)
        out[...] = total if bias is None else total + bias

    return reduce
