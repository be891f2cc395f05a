"""The numerical contract, in NumPy."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from opforge.families.activations import F32_ERROR
from opforge.families.cast_transpose.formula import BLOCK, Formula
from opforge.families.cast_transpose.plan import BAND, FINISH_TILE
from opforge.families.cast_transpose.problem import scales_shape
from opforge.families.quantise import largest, magnitudes, raised_amax, raised_amax_interval
from opforge.families.stages.quantise import found_scale
from opforge.families.stages.twin import given_scalar
from opforge.generator.boxes import BOX_ELEMENTS, boxes
from opforge.generator.interval import Interval

# Another library adds a column in its own order. This share of the terms' magnitudes covers both orders' rounding.
_PEER_SUM_ERROR = 2.0**-16


class _Values:
    """v, of one call, for any tile of it."""

    def __init__(self, formula: Formula, x: np.ndarray, act_input: Any = None, **others: Any) -> None:
        self.formula, self.x, self.act_input = formula, _folded(x), _folded(act_input)
        self.shape = len(self.x), self.x.shape[1] * (1 + formula.gated)

    def by_tiles(self, function: Callable[[slice, slice], Any]) -> list[Any]:
        """No tile spans both halves of a gated v."""
        m, n = self.x.shape
        return _in_parallel(
            function, [tile for half in range(1 + self.formula.gated) for tile in _tiles(m, n, half * n)]
        )

    def tile(self, rows: slice, columns: slice, shift: float = 0.0) -> np.ndarray:
        """The function's value y is moved by `shift` times 1 + |y|."""
        f, n = self.formula.activation, self.x.shape[1]
        is_second_half = columns.start >= n
        own = slice(columns.start - n, columns.stop - n) if is_second_half else columns
        if not f:
            return self.x[rows, own].astype(np.float32)
        if not self.formula.backward:
            return _apply(f.reference, f.exact, self.x[rows, own], shift)
        function = f.reference if is_second_half else f.derivative
        v = self.x[rows, own].astype(np.float32) * _apply(function, f.exact, self.act_input[rows, own], shift)
        if self.formula.gated and not is_second_half:
            v *= self.act_input[:, n:][rows, own].astype(np.float32)
        return v


class _Outputs:
    """out and dbias, put together from tiles of v."""

    def __init__(self, formula: Formula, shape: tuple[int, int], scale: np.float32) -> None:
        self.formula, self.scale = formula, scale
        self.out = np.empty(shape, formula.output.dtype)
        self._bands = np.zeros((-(-shape[0] // BAND), shape[1] * formula.dbias), np.float32)

    def cast(self, rows: slice, columns: slice, v: np.ndarray) -> None:
        self.out[rows, columns] = self.formula.quantise.converted(v, self.scale)

    def add(self, rows: slice, columns: slice, v: np.ndarray) -> None:
        if self.formula.dbias:
            self._bands[_groups_of(rows, BAND), columns] = _tree_sum(_in_groups(v, BAND).swapaxes(0, 1))

    def arrays(self) -> dict[str, np.ndarray]:
        return {"out": self.out, "out_t": self.out.T} | ({"dbias": self._dbias()} if self.formula.dbias else {})

    def _dbias(self) -> np.ndarray:
        down = FINISH_TILE[1]
        dbias = np.empty(self._bands.shape[1], self.formula.input.dtype)
        for box in boxes(dbias.shape, BOX_ELEMENTS // down):
            sums = sum(_in_groups(self._bands[:, *box], down), np.zeros((down, dbias[box].size), np.float32))
            dbias[box] = _tree_sum(sums)
        return dbias


@np.errstate(all="ignore")
def per_tensor(
    formula: Formula, x: np.ndarray, amax: Any = None, act_input: Any = None, **others: Any
) -> dict[str, np.ndarray]:
    """With a noop that is not 1."""
    values = _Values(formula, x, act_input)
    outputs = _Outputs(formula, values.shape, given_scalar(others, "scale", 1))

    def tile(rows: slice, columns: slice) -> float:
        v = values.tile(rows, columns)
        outputs.cast(rows, columns, v)
        outputs.add(rows, columns, v)
        return magnitudes(v).max()

    amax = raised_amax(_held(amax), np.array(values.by_tiles(tile), np.float32))
    return outputs.arrays() | {"amax": amax, "scale_inv": np.reshape(1 / outputs.scale, 1)}


@np.errstate(all="ignore")
def tolerance(formula: Formula, inputs: Mapping[str, Any], peer: bool) -> dict[str, Interval]:
    """Every step after the function is monotonic, so each output lies between its values for the function's extremes.

    A peer is allowed a smooth function's error for every function, and its own order of dbias's sum.
    """
    if formula.block or not (peer or (formula.activation and not formula.activation.exact)):
        return {}
    values, scale, held = _Values(formula, **inputs), given_scalar(inputs, "scale", 1), _held(inputs.get("amax"))
    low, high = _Outputs(formula, values.shape, scale), _Outputs(formula, values.shape, scale)

    def tile(rows: slice, columns: slice) -> Interval:
        v = Interval.between(values.tile(rows, columns, -F32_ERROR), values.tile(rows, columns, F32_ERROR))
        low.cast(rows, columns, v.high if scale < 0 else v.low)
        high.cast(rows, columns, v.low if scale < 0 else v.high)
        reordering = _PEER_SUM_ERROR * abs(v.high) if peer else 0
        low.add(rows, columns, v.low - reordering)
        high.add(rows, columns, v.high + reordering)
        return raised_amax_interval(Interval(held, held), v)

    amaxes = [Interval(held, held), *values.by_tiles(tile)]
    lows, highs = low.arrays(), high.arrays()
    allowed = {name: Interval(lows[name], highs[name]) for name in lows}
    allowed["amax"] = Interval(*np.max(amaxes, axis=0))
    if peer:  # Triton's division is approximate.
        allowed["scale_inv"] = Interval.around(1 / scale, abs(np.spacing(1 / scale)), np.float32)
    return allowed


def blockwise(
    formula: Formula, x: np.ndarray, epsilon: float = 0.0, pow2: bool = True, **others: Any
) -> dict[str, np.ndarray]:
    """Both directions."""
    m, n = (x := _folded(x)).shape
    out, out_t = np.empty((m, n), formula.output.dtype), np.empty((n, m), formula.output.dtype)
    scale_inv, scale_inv_t = (np.zeros(scales_shape(formula, *shape), np.float32) for shape in (out.shape, out_t.shape))

    def quantise(v: np.ndarray, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        a = _in_groups(_in_groups(magnitudes(v), height).max(1).T, width).max(1).T
        s = found_scale(a, epsilon, formula.quantise.limit, largest(formula.input), pow2)
        of_elements = s.repeat(height, 0)[: len(v)].repeat(width, 1)[:, : v.shape[1]]
        return formula.quantise.converted(v, of_elements), 1 / s

    def tile(rows: slice, columns: slice) -> None:
        v = x[rows, columns].astype(np.float32)
        down, across = _groups_of(rows, BLOCK), _groups_of(columns, BLOCK)
        if formula.block == "square":
            out[rows, columns], scale_inv[down, across] = quantise(v, BLOCK, BLOCK)
            out_t.T[rows, columns], scale_inv_t.T[down, across] = out[rows, columns], scale_inv[down, across]
        else:
            out[rows, columns], scale_inv.T[rows, across] = quantise(v, 1, BLOCK)
            out_t.T[rows, columns], scale_inv_t[down, columns] = quantise(v, BLOCK, 1)

    _in_parallel(tile, _tiles(m, n))
    return {"out": out, "scale_inv": scale_inv, "out_t": out_t, "scale_inv_t": scale_inv_t}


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


def _tiles(m: int, n: int, first_column: int = 0) -> list[tuple[slice, slice]]:
    """Of whole blocks, and small enough that the temporaries stay small."""
    width = BOX_ELEMENTS // BLOCK
    height = BLOCK * (width // min(max(n, BLOCK), width))
    return [
        (slice(row, min(row + height, m)), slice(first_column + column, first_column + min(column + width, n)))
        for row in range(0, m if n else 0, height)
        for column in range(0, n, width)
    ]


def _in_parallel(function: Callable[[slice, slice], Any], tiles: list[tuple[slice, slice]]) -> list[Any]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(np.errstate(all="ignore")(lambda tile: function(*tile)), tiles))


def _groups_of(span: slice, count: int) -> slice:
    return slice(span.start // count, -(-span.stop // count))


def _in_groups(rows: np.ndarray, count: int) -> np.ndarray:
    """As (groups, count, columns), with zeros after the last row."""
    padded = np.pad(rows, ((0, -len(rows) % count), (0, 0))) if len(rows) % count else rows
    return padded.reshape(len(padded) // count, count, rows.shape[1])


def _tree_sum(terms: np.ndarray) -> np.ndarray:
    return terms[0] if len(terms) == 1 else _tree_sum(terms[0::2] + terms[1::2])


def _folded(array: Any) -> Any:
    return None if array is None else array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1])


def _held(amax: Any) -> np.ndarray:
    return np.zeros(1, np.float32) if amax is None else amax
