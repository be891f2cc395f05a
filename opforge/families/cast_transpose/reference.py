"""The numerical contract, in NumPy.

Every step after the activation is monotonic, so one computation gives both the right result and, from the ends of a
smooth function's error, all that a kernel may give.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from opforge.families.activations import F32_ERROR
from opforge.families.cast_transpose.entries import BAND, FINISH_TILE
from opforge.families.cast_transpose.formula import GIVEN, NVFP4, Formula
from opforge.families.cast_transpose.operands import CastResult, LongBlockwiseResult
from opforge.families.cast_transpose.values import Matrix
from opforge.families.quantise import magnitudes, saturate
from opforge.families.stages.scale_layouts import scale_layout
from opforge.families.stages.twin import Values, given_scalar
from opforge.generator.boxes import BOX_ELEMENTS, boxes
from opforge.generator.interval import Interval

# Another library adds a column in its own order. This share of the terms' magnitudes covers both orders' rounding.
_PEER_SUM_ERROR = 2.0**-16
_NUMBERS = ("scale", "amax")


def reference(formula: Formula, x: np.ndarray, **others: Any) -> dict[str, np.ndarray]:
    """With a noop that is not 1, and in both directions. Rows past the last offset are as in a group of their own."""
    return {name: values.low for name, values in _outputs(formula, {"x": x, **others}, 0, 0).items()}


@np.errstate(all="ignore")
def tolerance(formula: Formula, inputs: Mapping[str, Any], peer: bool) -> dict[str, Interval]:
    """A peer is allowed a smooth function's error for every function, and its own order of dbias's sum."""
    if not (peer or (formula.activation and not formula.activation.exact)):
        return {}
    outputs = _outputs(formula, inputs, F32_ERROR, _PEER_SUM_ERROR if peer else 0)
    if peer and not formula.block:  # Triton's division is approximate.
        outputs["scale_inv"] = outputs["scale_inv"].widened(abs(np.spacing(outputs["scale_inv"].high)))
    return {name: Interval(values.low, values.high) for name, values in outputs.items() if not values.is_exact}


@np.errstate(all="ignore")
def _outputs(formula: Formula, inputs: Mapping[str, Any], error: float, sum_error: float) -> dict[str, Values]:
    x, act_input, offsets = inputs["x"], inputs.get("act_input"), inputs.get("offsets")

    def of_group(group: int, index: Any) -> dict[str, Values]:
        matrix = Matrix(formula, x[index], None if act_input is None else act_input[index], error)
        given = {**inputs, **{name: _own_number(inputs.get(name), group) for name in _NUMBERS}}
        outputs = (_blockwise if formula.block else _per_tensor)(matrix, given)
        return outputs | {"dbias": _dbias(matrix, sum_error)} if formula.dbias else outputs

    if inputs.get("grouped"):
        if not len(x):
            return dict.fromkeys((*CastResult._fields, *LongBlockwiseResult._fields), Values.of([]))
        parts = [of_group(group, group) for group in range(len(x))]
        return {name: _combined(np.stack, [part[name] for part in parts]) for name in parts[0]}
    if offsets is None:
        return of_group(0, ...)
    ends = [0, *np.maximum.accumulate(offsets.astype(np.int64).clip(0, len(x))), len(x)]
    parts = [of_group(group, slice(ends[group], ends[group + 1])) for group in range(len(ends) - 1)]
    return {name: _joined(formula, name, [part[name] for part in parts]) for name in parts[0]}


def _own_number(numbers: Any, group: int) -> Any:
    if not isinstance(numbers, np.ndarray):
        return numbers
    return numbers.flat[min(group, numbers.size - 1)] if numbers.size else None


def _joined(formula: Formula, name: str, parts: list[Values]) -> Values:
    if name == "out_t":
        return _combined(np.hstack, parts)
    if name == "out" or (name == "scale_inv" and formula.block):
        return _combined(np.vstack, parts)
    whole = _combined(np.stack, parts)[:-1]
    return whole[..., 0] if name == "scale_inv_t" else whole


def _combined(combine: Callable[[list[np.ndarray]], np.ndarray], parts: list[Values]) -> Values:
    low = combine([part.low for part in parts])
    return Values(low, low if all(part.is_exact for part in parts) else combine([part.high for part in parts]))


def _per_tensor(matrix: Matrix, given: Mapping[str, Any]) -> dict[str, Values]:
    formula = matrix.formula
    amax = _amax(matrix)
    if formula.scaling is GIVEN:
        scale = Values.of(given_scalar(given, "scale", 1))
        held = given_scalar(given, "amax", 0)
        amax = amax.rising(partial(np.maximum, held)) if all(matrix.shape) else Values.of(held)
    else:
        assert formula.rule
        scale = formula.rule.find(amax, given).factor
    out = _empty(matrix, matrix.shape, formula.output.dtype)

    def cast(rows: slice, columns: slice, v: Values) -> None:
        _put(out, (rows, columns), _scaled(formula, v, scale) if formula.output.size == 1 else v)

    matrix.each_tile(cast)
    return {"out": out, "out_t": out.rising(np.transpose), "amax": amax, "scale_inv": scale.falling(np.reciprocal)}


def _blockwise(matrix: Matrix, given: Mapping[str, Any]) -> dict[str, Values]:
    formula, outputs = matrix.formula, {}
    if formula.scaling is NVFP4:
        assert formula.measuring_rule
        is_found = given["scale"] is None
        scale = formula.measuring_rule.find(_amax(matrix), {}).factor if is_found else Values.of(given["scale"])
        given = {**given, "scale": scale}
        outputs["tensor_scale_inv"] = scale.falling(np.reciprocal)
    for suffix, length in zip(("", "_t"), reversed(matrix.shape), strict=True):
        if length % formula.output.packed == 0:
            outputs[f"out{suffix}"], outputs[f"scale_inv{suffix}"] = _quantised(matrix, given, transposed=bool(suffix))
    return outputs


def _quantised(matrix: Matrix, given: Mapping[str, Any], *, transposed: bool) -> tuple[Values, Values]:
    """v or its transpose, and the scales of its rows' blocks."""
    formula, rule, block = matrix.formula, matrix.formula.rule, matrix.formula.block
    assert rule and block
    m, n = matrix.shape[::-1] if transposed else matrix.shape
    height, length = (1, max(n, 1)) if block == "row" else block

    def each_tile(function: Callable[[slice, slice, Values], Any]) -> list[tuple[slice, slice, Any]]:
        if not transposed:
            return matrix.each_tile(function)
        found = matrix.each_tile(lambda rows, columns, v: function(columns, rows, v.rising(np.transpose)))
        return [(columns, rows, result) for rows, columns, result in found]

    most = _empty(matrix, (-(-m // height), 1 if block == "row" else -(-n // length)), np.dtype(np.float32))
    for rows, columns, maxima in each_tile(lambda _, __, v: _maxima(v, height, length)):
        place = _blocks_of(rows, height), _blocks_of(columns, length)
        _put(most, place, _combined(partial(np.max, axis=0), [most[place], maxima]))
    factors, stored = rule.find(most, given)

    out = _empty(matrix, (m, n // formula.output.packed), formula.output.dtype)

    def cast(rows: slice, columns: slice, v: Values) -> None:
        own = factors[
            np.ix_(np.arange(rows.start, rows.stop) // height, np.arange(columns.start, columns.stop) // length)
        ]
        _put(out, (rows, _blocks_of(columns, formula.output.packed)), _scaled(formula, v, own))

    each_tile(cast)
    stored = stored.rising(lambda end: end.astype(rule.element.dtype))
    if block == "row":
        return out, stored
    return out, stored.rising(scale_layout(given.get("scale_layout", "te"), block, of_out_t=transposed).laid_out)


def _amax(matrix: Matrix) -> Values:
    tiles = matrix.each_tile(lambda _, __, v: abs(v).rising(lambda end: magnitudes(end).max()))
    return _combined(np.max, [Values.of(0), *(most for _, _, most in tiles)])


def _maxima(v: Values, height: int, length: int) -> Values:
    def of_blocks(end: np.ndarray) -> np.ndarray:
        of_rows = np.maximum.reduceat(magnitudes(end), np.arange(0, end.shape[1], length), axis=1)
        return of_rows if height == 1 else np.maximum.reduceat(of_rows, np.arange(0, len(end), height))

    return abs(v).rising(of_blocks)


def _scaled(formula: Formula, v: Values, factor: Values) -> Values:
    return (v * factor).rising(lambda end: saturate(end, formula.output))


def _dbias(matrix: Matrix, error: float) -> Values:
    m, n = matrix.shape
    low, high = (np.zeros((-(-m // BAND), n), np.float32) for _ in range(2))
    bands = Values(low, high if matrix.error else low)

    def add(rows: slice, columns: slice, v: Values) -> None:
        if error:
            v = v.widened(error * abs(v.high))
        _put(bands, (_blocks_of(rows, BAND), columns), v.rising(lambda end: _tree_sum(_cut(end, BAND).swapaxes(0, 1))))

    matrix.each_tile(add)
    return bands.rising(lambda end: _total(end).astype(matrix.formula.input.dtype))


def _total(bands: np.ndarray) -> np.ndarray:
    down = FINISH_TILE[1]
    total = np.empty(bands.shape[1], np.float32)
    for box in boxes(total.shape, BOX_ELEMENTS // down):
        total[box] = _tree_sum(sum(_cut(bands[:, *box], down), np.zeros((down, total[box].size), np.float32)))
    return total


def _empty(matrix: Matrix, shape: tuple[int, int], dtype: np.dtype) -> Values:
    low = np.zeros(shape, dtype)
    return Values(low, np.zeros(shape, dtype) if matrix.error and matrix.formula.activation else low)


def _put(whole: Values, place: tuple[slice, slice], part: Values) -> None:
    whole.low[place] = part.low
    if not whole.is_exact:
        whole.high[place] = part.high


def _blocks_of(span: slice, length: int) -> slice:
    return slice(span.start // length, -(-span.stop // length))


def _cut(rows: np.ndarray, count: int) -> np.ndarray:
    """As (pieces, count, columns), with zeros after the last row."""
    padded = np.pad(rows, ((0, -len(rows) % count), (0, 0))) if len(rows) % count else rows
    return padded.reshape(len(padded) // count, count, rows.shape[1])


def _tree_sum(terms: np.ndarray) -> np.ndarray:
    return terms[0] if len(terms) == 1 else _tree_sum(terms[0::2] + terms[1::2])
