"""Reductions over any axes of an array."""

from opforge.families.axis_reduce.definition import definitions
from opforge.families.axis_reduce.formula import operation_name
from opforge.generator import Family, Flag

__all__ = ["FAMILY", "operation_name"]

FAMILY = Family(
    kind="axis_reduce",
    flags=(
        Flag("outer", "256", "Extent before the reduced axis."),
        Flag("length", "1024", "Extent of the reduced axis."),
        Flag("inner", "1", "Extent after the reduced axis; 1 reduces rows."),
    ),
    definitions=definitions,
    headers={"reduce": "common/reduce.cuh"},
)
