"""Split-K reduction: D = convert(alpha * sum_k W[k] + beta * C)."""

from opforge.families.split_k.definition import definitions, operation_name
from opforge.generator import Family, Flag

__all__ = ["FAMILY", "operation_name"]

FAMILY = Family(
    kind="split_k",
    flags=(
        Flag("m", "256", "Rows of the output."),
        Flag("n", "256", "Columns of the output."),
        Flag("partitions", "16", "Slices to add up.", aliases=("split_k_slices",)),
        Flag("alpha", "1", "Factor on the sum.", complex),
        Flag("beta", "0", "Factor on the source.", complex),
    ),
    definitions=definitions,
)
