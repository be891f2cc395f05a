"""What the casts take and give."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from opforge.families.cast_transpose.formula import CURRENT, MX, NVFP4, ROW, Formula
from opforge.generator import Input, Operands, Option, Output, Scalar, Tensor, Updated
from opforge.generator.operands import Operand, Unused


class CastResult(NamedTuple):
    out: Any
    out_t: Any
    scale_inv: Any
    amax: Any
    dbias: Any


class BlockwiseResult(NamedTuple):
    out: Any
    scale_inv: Any
    out_t: Any
    scale_inv_t: Any


class LongBlockwiseResult(NamedTuple):
    out: Any
    scale_inv: Any
    out_t: Any
    scale_inv_t: Any
    dbias: Any
    tensor_scale_inv: Any


@dataclass(frozen=True)
class _Scale(Scalar):
    """As an array it may hold one for each group, so the problem checks its shape."""

    def check(self, value: Any, extents: dict[str, int]) -> Any:
        if isinstance(value, Tensor):
            return Input(self.name, self.element).check(value, extents)
        return super().check(value, extents)


def per_tensor(formula: Formula) -> Operands:
    return Operands(*_per_tensor(formula), result=CastResult)


def _per_tensor(formula: Formula) -> Iterator[Operand]:
    yield Input("x", formula.input)
    if formula.scaling is CURRENT:
        yield Unused("scale", f"scale is given, but {formula.name} finds its own", default="current")
        yield Option("pow2", None)
        yield Output("amax", "f32")
    else:
        if formula.output.size == 1:
            yield _Scale("scale", "f32", None, or_array=True)
        else:
            yield Unused("scale", f"scale goes with e4m3 and e5m2 outputs, and this one is {formula.output}")
        yield Unused("pow2", 'pow2 goes with scale="current"', default=False)
        yield Updated("amax", "f32", returned=True)
    yield Input("noop", "f32", single=True, optional=True)
    yield from _shared(formula)
    yield Output("out_t", formula.output)
    yield Output("scale_inv", "f32")


def blockwise(formula: Formula) -> Operands:
    has_more = formula.dbias or formula.scaling is NVFP4
    return Operands(*_blockwise(formula), result=LongBlockwiseResult if has_more else BlockwiseResult)


def _blockwise(formula: Formula) -> Iterator[Operand]:
    assert formula.rule
    but = f"but block is {formula.block!r}"
    yield Input("x", formula.input)
    if formula.scaling in (MX, NVFP4):
        yield Unused(
            "epsilon", f"epsilon goes with f32 scales, {but}, whose scales are in {formula.rule.element}", default=0
        )
        yield Unused(
            "pow2", f"pow2 goes with f32 scales, {but}, whose scales are in {formula.rule.element}", default=True
        )
    else:
        yield Scalar("epsilon", "f64", 0.0)  # In f32, a tiny negative one would pass for 0.
        yield Option("pow2", True)
    if formula.scaling is MX:
        yield Option("scale_rounding", "up")
    else:
        yield Unused("scale_rounding", f"scale_rounding goes with block=(1, 32), {but}", default="up")
    if formula.scaling is ROW:
        yield Unused("scale_layout", 'scale_layout goes with blocks; those of block="row" are dense', default="te")
    else:
        yield Option("scale_layout", "te")
    if formula.scaling is NVFP4:
        yield _Scale("scale", "f32", None, or_array=True)
        yield Output("tensor_scale_inv", "f32")
    else:
        yield from (Unused(name, f"{name} goes with block=(1, 16), {but}") for name in ("scale", "tensor_scale_inv"))
    yield Option("rowwise", True)
    yield Option("columnwise", True)
    yield from _shared(formula)
    yield Output("scale_inv", formula.rule.element)
    yield Output("out_t", formula.output)
    yield Output("scale_inv_t", formula.rule.element)


def _shared(formula: Formula) -> Iterator[Operand]:
    if formula.backward:
        yield Input("act_input", formula.input, by_keyword=True)
    else:
        yield Unused("act_input", f"act_input goes with a derivative, and {formula.name} has none")
    yield Option("grouped", False)
    if isinstance(formula.block, tuple):
        takers = 'offsets go with cast_transpose and block="row"'
        yield Unused("offsets", f"{takers}; for block={formula.block}, stack the groups and pass grouped=True")
    else:
        yield Input("offsets", "s32", optional=True)
    if formula.dbias:
        yield Output("dbias", formula.input)
    else:
        yield Unused("dbias", f"dbias is given, and {formula.name} does not compute one")
    yield Output("out", formula.output)
