"""v, the matrix that is cast, in NumPy: a tile at a time, so that temporaries stay small."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from opforge.families.cast_transpose.formula import TILE, Formula
from opforge.families.stages.twin import Values
from opforge.generator.boxes import BOX_ELEMENTS


class Matrix:
    """One group's v. The function's value y is known to within `error` times 1 + |y|."""

    def __init__(self, formula: Formula, x: np.ndarray, act_input: Any, error: float) -> None:
        self.formula = formula
        self.x = _folded(x)
        self.act_input = None if act_input is None else _folded(act_input)
        self.error = error
        self.n = self.x.shape[1] // formula.activate.halves
        self.shape = len(self.x), self.n * (1 + formula.gated)

    def each_tile(self, function: Callable[[slice, slice, Values], Any]) -> list[tuple[slice, slice, Any]]:
        """Gives each tile's rows and columns, with what the function makes of them and of the tile's values."""

        @np.errstate(all="ignore")
        def visit(tile: tuple[slice, slice]) -> tuple[slice, slice, Any]:
            return *tile, function(*tile, self._tile(*tile))

        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(visit, _tiles(*self.shape)))

    def _tile(self, rows: slice, columns: slice) -> Values:
        if not self.error or not self.formula.activation:
            return Values.of(self._shifted(rows, columns, 0))
        ends = [self._shifted(rows, columns, shift) for shift in (-self.error, self.error)]
        return Values(np.minimum(*ends), np.maximum(*ends))

    def _shifted(self, rows: slice, columns: slice, shift: float) -> np.ndarray:
        f, x, n = self.formula.activation, self.x[rows], self.n
        if f is None:
            return x[:, columns]

        def through(function: Any, array: np.ndarray) -> np.ndarray:
            return _apply(function, f.exact, array, shift)

        if self.act_input is None:
            y = through(f.reference, x[:, columns])
            return y * x[:, n:][:, columns].astype(np.float32) if f.gated else y
        a, b = self.act_input[rows, :n], self.act_input[rows, n:]
        first = x[:, columns].astype(np.float32) * through(f.derivative, a[:, columns])
        if not self.formula.gated:
            return first
        wrapped = slice(max(columns.start - n, 0), max(columns.stop - n, 0))
        second = x[:, wrapped].astype(np.float32) * through(f.reference, a[:, wrapped])
        return np.hstack([first * b[:, columns].astype(np.float32), second])


def _apply(function: Any, exact: bool, x: np.ndarray, shift: float) -> np.ndarray:
    if x.itemsize == 2:
        return _table(function, exact, x.dtype, shift)[x.view(np.uint16)]
    y = np.asarray(function(x if exact else x.astype(np.float64)))
    if shift:
        y = np.where(np.isfinite(y), y + shift * (1 + abs(y)), y)
    return y.astype(np.float32)


@cache
def _table(function: Any, exact: bool, dtype: np.dtype, shift: float) -> np.ndarray:
    return _apply(function, exact, np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32), shift)


def _tiles(m: int, n: int) -> list[tuple[slice, slice]]:
    """Of whole blocks."""
    width = BOX_ELEMENTS // TILE
    height = TILE * (width // min(max(n, TILE), width))
    return [
        (slice(row, min(row + height, m)), slice(column, min(column + width, n)))
        for row in range(0, m if n else 0, height)
        for column in range(0, n, width)
    ]


def _folded(array: np.ndarray) -> np.ndarray:
    return array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1])
