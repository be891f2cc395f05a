"""Casts that give both a matrix and its transpose, with one scale for the tensor or one per block."""

from opforge.families.cast_transpose.definition import definitions
from opforge.families.cast_transpose.formula import blockwise_name, per_tensor_name
from opforge.families.cast_transpose.operands import BlockwiseResult, CastResult
from opforge.generator import Family, Flag

__all__ = ["FAMILY", "BlockwiseResult", "CastResult", "blockwise_name", "per_tensor_name"]

FAMILY = Family(
    kind="cast_transpose",
    flags=(Flag("m", "256", "Rows."), Flag("n", "256", "Columns.")),
    definitions=definitions,
)
