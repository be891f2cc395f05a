"""The built-in families: one folder each."""

from opforge.families import split_k

BUILT_IN = (split_k.FAMILY,)
