"""Thread-value layouts: which thread touches which elements of a tile, and the index arithmetic that follows."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from tensor_layouts import Layout, LayoutError, as_tuple, compose, flatten, mode, rank, size, zipped_divide

from opforge.errors import ArgumentError

_MOST_PAIRS = 1 << 22


class TVTiler:
    """`layout_tv` maps (thread, value) to a column-major index in `tile`, which has an int or a Layout per mode."""

    def __init__(self, layout_tv: Layout, tile: Any) -> None:
        self.layout_tv = layout_tv
        self.tile = tuple(tile) if isinstance(tile, Sequence) else (tile,)
        self.shape: tuple[int, ...] = tuple(size(extent) for extent in self.tile)
        if rank(layout_tv) != 2:
            raise ArgumentError(f"layout_tv {layout_tv} must have two modes, (thread, value)")
        if size(layout_tv) > _MOST_PAIRS:
            raise ArgumentError(f"layout_tv {layout_tv} has more than {_MOST_PAIRS} (thread, value) pairs")
        self.threads: int = size(mode(layout_tv, 0))
        self.values: int = size(mode(layout_tv, 1))
        distinct = _indices([leaf for leaf in _leaves(layout_tv) if leaf[1] != 0])
        if distinct.min() < 0 or distinct.max() >= prod(self.shape):
            raise ArgumentError(f"layout_tv {layout_tv} reaches outside its tile {self.shape}")
        if np.bincount(distinct).max() > 1:
            raise ArgumentError(f"layout_tv {layout_tv} overlaps itself; only a stride of 0 may share elements")
        self.shares_values = distinct.size < size(layout_tv)

    def apply(self, layout: Layout) -> Layout:
        """`layout` as ((thread, value), (rest_m, rest_n, ...)). The rest rounds up, so kernels mask by coordinate."""
        if rank(layout) < len(self.tile):
            raise ArgumentError(f"layout {layout} has fewer modes than the tile {self.shape}")
        try:
            divided = zipped_divide(layout, self.tile)
            one_tile, rest = mode(divided, 0), mode(divided, 1)
            owned = compose(one_tile, self.layout_tv)
        except LayoutError as error:
            raise ArgumentError(f"layout_tv {self.layout_tv} cannot tile {layout}: {error}") from None
        # Composition works leaf by leaf, and is silently wrong where their sum carries into the tile's next mode.
        if not np.array_equal(_indices(_leaves(owned)), _indices(_leaves(one_tile))[_indices(_leaves(self.layout_tv))]):
            raise ArgumentError(f"layout_tv {self.layout_tv} straddles the modes of its tile {self.shape}")
        return Layout((owned.shape, rest.shape), (owned.stride, rest.stride))

    def offsets(self, layout: Layout, thread: int) -> list[int]:
        """One thread's offsets into `layout`: value fastest, then rest_m, rest_n, ..."""
        if not 0 <= thread < self.threads:
            raise ArgumentError(f"thread is {thread}; this layout has threads 0 to {self.threads - 1}")
        tiled = self.apply(layout)
        owned = mode(tiled, 0)
        first = _indices(_leaves(mode(owned, 0)))[thread]
        return (first + _indices(_leaves(mode(owned, 1)) + _leaves(mode(tiled, 1)))).tolist()

    def owners(self) -> np.ndarray:
        """For each element of the tile, a thread that touches it, or -1."""
        owners = np.full(prod(self.shape), -1)
        owners[_indices(_leaves(self.layout_tv))] = np.tile(np.arange(self.threads), self.values)
        return owners.reshape(self.shape, order="F")

    @property
    def vector(self) -> int:
        """How many of a thread's consecutive values lie side by side, aligned, along the tile's first mode."""
        indices = _indices(_leaves(self.layout_tv)).reshape(self.values, self.threads)
        width = 1
        while self.values % (wider := 2 * width) == 0 and self.shape[0] % wider == 0:
            groups = indices.reshape(-1, wider, self.threads)
            if (groups[:, 0] % wider).any() or (np.diff(groups, axis=1) != 1).any():
                break
            width = wider
        return width

    def declaration(
        self, name: str, coordinates: Sequence[str], *, stores: bool = False, widest: int | None = None
    ) -> str:
        """A C++ struct whose functions give, per tile mode, the coordinate at which a thread's access starts.

        `widest` limits the elements of an access, for memory that is less aligned than the layout.
        """
        if stores and self.shares_values:
            raise ArgumentError(f"layout_tv {self.layout_tv} shares elements between threads, so it cannot store")
        vector = min(self.vector, widest or self.vector)
        lines = [
            f"// Thread-value layout {self.layout_tv} over the tile {self.shape}.",
            f"struct {name} {{",
            f"  static constexpr int kVector = {vector}, kAccesses = {self.values // vector};",
        ]
        for axis, coordinate in enumerate(coordinates):
            along_axis = Layout(self.shape, tuple(int(other == axis) for other in range(len(self.shape))))
            owned = mode(TVTiler(self.layout_tv, self.shape).apply(along_axis), 0)
            terms = _terms("thread", mode(owned, 0)) + _terms("access * kVector", mode(owned, 1))
            lines += [
                f"  static constexpr int k{coordinate.capitalize()}s = {self.shape[axis]};",
                f"  static __device__ __forceinline__ unsigned {coordinate}(unsigned thread, unsigned access) {{",
                f"    return {' + '.join(terms) or '0'};",
                "  }",
            ]
        return "\n".join([*lines, "};"])


def _leaves(layout: Layout) -> list[tuple[int, int]]:
    return list(zip(as_tuple(flatten(layout.shape)), as_tuple(flatten(layout.stride)), strict=True))


def _indices(leaves: list[tuple[int, int]]) -> np.ndarray:
    indices = np.zeros(1, np.int64)
    for extent, stride in leaves:
        indices = np.add.outer(np.arange(extent) * stride, indices).ravel()
    return indices


def _terms(variable: str, layout: Layout) -> list[str]:
    terms, below = [], 1
    for extent, stride in _leaves(layout):
        if extent > 1 and stride:
            quotient = f" / {below}" if below > 1 else ""
            remainder = f" % {extent}" if below * extent < size(layout) else ""
            terms.append(f"{variable}{quotient}{remainder}{f' * {stride}' if stride > 1 else ''}")
        below *= extent
    return terms
