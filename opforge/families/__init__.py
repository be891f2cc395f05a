"""The built-in families: one folder each."""

import re

from opforge.families import attention, axis_reduce, cast_transpose, collective, epilogue, split_k

BUILT_IN = (
    split_k.FAMILY,
    axis_reduce.FAMILY,
    cast_transpose.FAMILY,
    collective.FAMILY,
    epilogue.FAMILY,
    attention.FAMILY,
)
# Users' families could have these kinds and operation names before opforge did, so ours give way to theirs.
YIELDING = re.compile(
    r"epilogue|attention_merge\w*|tile_allreduce_\w+"
    r"|(reduce_add|tile_split_k)_\w*(geglu|qgelu|srelu|epilogue|residual|norm|rowwise|block)\w*"
)
