"""The public functions: look-up by name, and one plain function per family."""

from functools import cache
from typing import Any

from opforge.errors import ArgumentTypeError
from opforge.families import split_k
from opforge.generator import element_type
from opforge.manifest.operation import Operation
from opforge.manifest.registry import MANIFEST, Manifest
from opforge.runtime.arrays import describe

__all__ = ["Manifest", "find", "get", "split_k_reduce"]


def get(name: str) -> Operation:
    """The operation of this name, or a KeyError that offers the nearest names."""
    return MANIFEST.get(name)


def find(patterns: str = "*") -> list[Operation]:
    """The operations that match any of the comma-separated patterns, which are those of --kernels."""
    return MANIFEST.find(patterns)


def split_k_reduce(workspace: Any, *, out_dtype: Any = None, **keywords: Any) -> Any:
    """alpha * workspace.sum(axis) + beta * source, added in index order; 16-bit input is summed in f32.

    The output has `out_dtype`, else the type of `out`, else the workspace's. The other keywords are the operation's:
    axis=0, source=None, alpha=1, beta=0, out=None, config=None, stream=None, pdl=None.
    """
    if out_dtype is None and keywords.get("out") is not None:
        out_dtype = _dtype("out", keywords["out"])
    try:
        operation = _split_k_operation(_dtype("workspace", workspace), out_dtype)
    except TypeError:
        element_type(out_dtype or "f32", "out_dtype")  # Names an out_dtype that the cache could not hash.
        raise
    return operation(workspace, **keywords)


@cache
def _split_k_operation(workspace_dtype: Any, out_dtype: Any) -> Operation:
    workspace = element_type(workspace_dtype, "workspace")
    return get(
        split_k.operation_name(workspace, workspace if out_dtype is None else element_type(out_dtype, "out_dtype"))
    )


def _dtype(name: str, array: Any) -> Any:
    if hasattr(array, "dtype"):
        return array.dtype
    if described := describe(name, array):
        return described.tensor.element
    raise ArgumentTypeError(f"{name} is of type {type(array).__name__}; pass an array")
