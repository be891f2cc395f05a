"""The built-in families: one folder each."""

from opforge.families import attention, axis_reduce, cast_transpose, collective, epilogue, split_k
from opforge.generator import Family

BUILT_IN = (
    split_k.FAMILY,
    axis_reduce.FAMILY,
    cast_transpose.FAMILY,
    collective.FAMILY,
    epilogue.FAMILY,
    attention.FAMILY,
)


def is_built_in(family: Family) -> bool:
    return _is_among(family, *BUILT_IN)


def yields(family: Family, name: str) -> bool:
    """Whether `family` gives up this kind or operation name to a user's, which could have had it before opforge did."""
    if _is_among(family, split_k.FAMILY):
        return split_k.yields(name)
    if _is_among(family, cast_transpose.FAMILY):
        return cast_transpose.yields(name)
    if _is_among(family, collective.FAMILY):
        return collective.yields(name)
    return _is_among(family, epilogue.FAMILY, attention.FAMILY)


def _is_among(family: Family, *ours: Family) -> bool:
    """Not by its kind, which it may have given up."""
    return any(family.definitions is each.definitions for each in ours)
