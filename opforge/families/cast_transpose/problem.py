"""Checks a cast-transpose's call, and folds its leading axes into rows."""

from dataclasses import dataclass
from math import inf, prod
from typing import Any

from opforge.errors import ArgumentError
from opforge.families.cast_transpose.formula import BLOCK, Formula
from opforge.families.quantise import largest
from opforge.families.stages.quantise import scale_mask
from opforge.families.switch import switch
from opforge.generator import Problem, Tensor, element_type
from opforge.generator.tensor import WIDEST_ACCESS, Mode, coalesce, expect_output

MOST_MODES = 4
F32 = element_type("f32")
BY_ROW = ("x", "act_input", "out")


@dataclass(frozen=True)
class CastProblem(Problem):
    m: int
    n: int
    """Of x, so half of a gated output's width."""
    modes: list[Mode]
    """The loops over rows, innermost first."""
    scalars: dict[str, Any]
    clears_amax: bool = False

    @property
    def is_strided(self) -> bool:
        matrices = [self.tensors[name] for name in (*BY_ROW, "out_t") if name in self.tensors]
        return len(self.modes) > 1 or any(t.strides[-1] != 1 for t in matrices if t.shape[-1] > 1)

    @property
    def output_bytes(self) -> int:
        return sum(self.tensors[name].nbytes for name in ("out", "out_t") if name in self.tensors)

    def packs_rows(self, vector: int) -> bool:
        strides = {name: stride for name, stride in self.modes[0].strides.items() if name in self.tensors}
        return not self.is_strided and all(
            self.tensors[name].aligns(vector, self.n, stride * (self.m > 1)) for name, stride in strides.items()
        )

    @property
    def entry(self) -> str:
        """The leanest kernel that is right."""
        if self.is_strided:
            return "strided"
        out_t = self.tensors.get("out_t")
        packs = out_t is None or out_t.aligns(WIDEST_ACCESS // out_t.element.size, self.m, out_t.strides[0])
        return "aligned" if packs else "ragged"


def per_tensor(
    formula: Formula,
    x: Tensor,
    amax: Tensor | None,
    noop: Tensor | None,
    out: Tensor | None,
    out_t: Tensor | None,
    scale_inv: Tensor | None,
    scale: Any = None,
    act_input: Tensor | None = None,
    dbias: Tensor | None = None,
) -> CastProblem:
    tensors = {"x": _input(x)}
    m, width = prod(x.shape[:-1]), x.shape[-1] * (1 + formula.gated)
    if act_input is not None:
        tensors["act_input"] = _matrix("act_input", act_input, x, width)
    if isinstance(scale, Tensor):
        tensors["scale"], scale = scale, None
    if noop is not None:
        tensors["noop"] = noop
    tensors["out"] = _matrix("out", out or Tensor.dense(formula.output, (m, width)), x, width)
    tensors["out_t"] = expect_output("out_t", out_t, formula.output, (width, m))
    tensors["scale_inv"] = scale_inv or Tensor.dense(F32, (1,))
    tensors["amax"] = amax or Tensor.dense(F32, (1,))
    if formula.dbias:
        tensors["dbias"] = expect_output("dbias", dbias, formula.input, (width,))
    scalars = {"scale": 1 if scale is None else scale}
    return CastProblem(tensors, m, x.shape[-1], _row_modes(tensors), scalars, clears_amax=amax is None)


def blockwise(
    formula: Formula,
    x: Tensor,
    epsilon: float,
    pow2: Any,
    rowwise: Any,
    columnwise: Any,
    out: Tensor | None,
    scale_inv: Tensor | None,
    out_t: Tensor | None,
    scale_inv_t: Tensor | None,
) -> CastProblem:
    tensors = {"x": _input(x)}
    m, n = prod(x.shape[:-1]), x.shape[-1]
    scalars = {"epsilon": epsilon, "scale_mask": scale_mask(switch("pow2", pow2))}
    if not epsilon >= 0:
        raise ArgumentError(f"epsilon is {epsilon:g}; it must be 0 or more")
    if largest(F32) < epsilon < inf:
        raise ArgumentError(f"epsilon is {epsilon:g}; it must be a number that f32 can hold")
    if not (switch("rowwise", rowwise) | switch("columnwise", columnwise)):
        raise ArgumentError("rowwise and columnwise are both off, which leaves nothing to compute")
    if rowwise:
        tensors["out"] = _matrix("out", out or Tensor.dense(formula.output, (m, n)), x, n)
        tensors["scale_inv"] = expect_output("scale_inv", scale_inv, F32, scales_shape(formula, m, n))
    if columnwise:
        tensors["out_t"] = expect_output("out_t", out_t, formula.output, (n, m))
        tensors["scale_inv_t"] = expect_output("scale_inv_t", scale_inv_t, F32, scales_shape(formula, n, m))
    for name, given in {"out": out, "scale_inv": scale_inv, "out_t": out_t, "scale_inv_t": scale_inv_t}.items():
        if given is not None and name not in tensors:
            raise ArgumentError(f"{name} is given, but {'rowwise' if columnwise else 'columnwise'} is off")
    return CastProblem(tensors, m, n, _row_modes(tensors), scalars)


def scales_shape(formula: Formula, rows: int, columns: int) -> tuple[int, int]:
    """For a quantised matrix of this shape."""
    down, across = -(-rows // BLOCK), -(-columns // BLOCK)
    lines, places = (down, across) if formula.block == "square" else (across, rows)
    return lines, -(-places // 4) * 4


def _input(x: Tensor) -> Tensor:
    if not x.shape:
        raise ArgumentError("x has shape (); it must be (m, n), or have more leading axes")
    return x


def _matrix(name: str, given: Tensor, x: Tensor, width: int) -> Tensor:
    """One that has x's leading axes, or has them folded."""
    shapes = [(prod(x.shape[:-1]), width), *[(*x.shape[:-1], width)] * (len(x.shape) != 2)]
    if given.shape not in shapes:
        raise ArgumentError(f"{name} has shape {given.shape}; it must be {' or '.join(map(str, shapes))}")
    return given


def _row_modes(tensors: dict[str, Tensor]) -> list[Mode]:
    leading = tensors["x"].shape[:-1]
    if tensors["x"].size == 0:
        return [Mode(1, dict.fromkeys(BY_ROW, 0))]
    unfolded = Tensor.dense("s8", leading).strides
    strides = {
        name: tensor.strides[:-1] if tensor.shape[:-1] == leading else [step * tensor.strides[0] for step in unfolded]
        for name, tensor in tensors.items()
        if name in BY_ROW
    }
    if len(modes := coalesce(leading, strides, keep_order=True)) > MOST_MODES:
        raise ArgumentError(f"x has more than {MOST_MODES} leading axes that do not merge; make it contiguous")
    return modes
