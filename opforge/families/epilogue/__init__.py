"""Everything between two GEMMs in one launch: a list of stages, run on whole rows."""

from opforge.families.epilogue.definition import EpilogueResult, definitions, find_definition
from opforge.families.epilogue.formula import operation_name
from opforge.families.stages.scale_layouts import LAYOUTS
from opforge.generator import Family, Flag

__all__ = ["FAMILY", "EpilogueResult", "operation_name"]

FAMILY = Family(
    kind="epilogue",
    flags=(
        Flag("m", "16", "Rows."),
        Flag("n", "4096", "Columns of x."),
        Flag("partitions", "1", "Slices to add up, or rows to gather for each token."),
        Flag("combine", "sum", "How they are added: sum, weighted or gather.", ("sum", "weighted", "gather")),
        Flag("scales", "none", "A GEMM's row and column scales: none or both.", ("none", "both")),
        Flag("bias", "none", "A bias of shape (n,) or (m, 1): none, n or m.", ("none", "n", "m")),
        Flag("scale_layout", "te", "How blocks' scales are stored: te, plain, torch or deepgemm.", LAYOUTS),
    ),
    definitions=definitions,
    find=find_definition,
)
