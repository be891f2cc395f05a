"""Casts that give both a matrix and its transpose, with one scale for the tensor, or one for each row or block."""

from opforge.families.cast_transpose.definition import definitions, find_definition
from opforge.families.cast_transpose.examples import FLAGS
from opforge.families.cast_transpose.names import blockwise_name, per_tensor_name, yields
from opforge.families.cast_transpose.operands import BlockwiseResult, CastResult
from opforge.generator import Family

__all__ = ["FAMILY", "BlockwiseResult", "CastResult", "blockwise_name", "per_tensor_name", "yields"]

FAMILY = Family(kind="cast_transpose", flags=FLAGS, definitions=definitions, find=find_definition)
