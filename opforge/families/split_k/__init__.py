"""Split-K reduction: D = convert(activation(alpha * sum_k W[k] + beta * C + bias))."""

from opforge.families.split_k.definition import definitions
from opforge.families.split_k.formula import operation_name
from opforge.generator import Family, Flag

__all__ = ["FAMILY", "operation_name", "yields"]

FAMILY = Family(
    kind="split_k",
    flags=(
        Flag("m", "256", "Rows of the workspace.", aliases=("problem-size::m",)),
        Flag("n", "256", "Columns of the workspace.", aliases=("problem-size::n",)),
        Flag("partitions", "16", "Slices to add up.", aliases=("split_k_slices",)),
        Flag("alpha", "1", "Factor on the sum.", complex, aliases=("epilogue::alpha",)),
        Flag("beta", "0", "Factor on the source.", complex, aliases=("epilogue::beta",)),
        Flag("bias", "none", "A bias of shape (n,) or (m, 1): none, n or m.", ("none", "n", "m")),
        Flag(
            "weights",
            "none",
            "Weights on a (partitions, m, n) or an (m, partitions, n) workspace: none, km or mk.",
            ("none", "km", "mk"),
        ),
        Flag("batch_count", "1", "Matrices in a (partitions, batch, m, n) workspace; 1 leaves that axis out."),
    ),
    definitions=definitions,
)


def yields(name: str) -> bool:
    """Whether a user's family may take this name: split-K had none with these activations in its first release."""
    return any(activation in name for activation in ("geglu", "qgelu", "srelu"))
