"""The merge that finishes split-KV attention."""

from opforge.families.attention.definition import definitions
from opforge.families.attention.formula import operation_name
from opforge.families.attention.problem import MergeResult
from opforge.generator import Family, Flag

__all__ = ["FAMILY", "MergeResult", "operation_name"]

FAMILY = Family(
    kind="attention_merge",
    flags=(
        Flag("tokens", "8", "Queries."),
        Flag("splits", "16", "Parts of the keys, each with its own values and lse."),
        Flag("heads", "32", "Heads of each query."),
        Flag("head_dim", "128", "Values of each head."),
        Flag("base", "e", "Of the logarithm in lse.", ("e", "2")),
        Flag("outermost", "splits", "The first axis; FlashInfer has tokens there.", ("splits", "tokens")),
    ),
    definitions=definitions,
)
