"""The built-in families: one folder each."""

from opforge.families import attention, axis_reduce, cast_transpose, collective, epilogue, split_k

BUILT_IN = (
    split_k.FAMILY,
    axis_reduce.FAMILY,
    cast_transpose.FAMILY,
    collective.FAMILY,
    epilogue.FAMILY,
    attention.FAMILY,
)
