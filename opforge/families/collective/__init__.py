"""All-reduce, reduce and all-gather over peer memory, and a split-K reduction and an epilogue that include one."""

from opforge.families import split_k
from opforge.families.collective import fused, plain
from opforge.families.collective.epilogue import definition as epilogues
from opforge.families.collective.epilogue.formula import PREFIX, epilogue_name
from opforge.families.collective.fused import fused_name
from opforge.families.collective.heap import HOLDINGS
from opforge.families.collective.plain import operation_name
from opforge.generator import Family, Flag

__all__ = ["FAMILY", "epilogue_name", "fused_name", "operation_name", "yields"]

FAMILY = Family(
    kind="collective",
    flags=(
        Flag("ranks", "8", "Ranks of a local team, 2 to 8. Under torchrun, all of them take part."),
        Flag("m", "16", "Rows on each rank."),
        Flag("n", "512", "Columns on each rank."),
        Flag("partitions", "4", "Slices on each rank, for the fused split-K and the epilogue."),
        Flag("heap", "none", "The arrays that come from team.empty: none, x, or both x and out.", HOLDINGS),
    ),
    definitions=lambda: [*plain.definitions(), *fused.definitions(), *epilogues.definitions()],
    find=epilogues.find_definition,
    headers={"collective": tuple(f"common/{name}.cuh" for name in ("numeric", "memory", "team", "collective"))},
)


def yields(name: str) -> bool:
    """Whether a user's family may take this name: a team's epilogue, or a fused split-K that split-K would give up."""
    return name.startswith(f"{PREFIX}_") or split_k.yields(name)
