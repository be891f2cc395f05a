"""What the casts take and give."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from opforge.families.cast_transpose.formula import Formula
from opforge.generator import Input, Operands, Option, Output, Scalar, Updated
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


def per_tensor(formula: Formula) -> Operands:
    return Operands(*_per_tensor(formula), result=CastResult)


def _per_tensor(formula: Formula) -> Iterator[Operand]:
    yield Input("x", formula.input)
    if formula.output.size == 1:
        yield Scalar("scale", "f32", None, or_array=True)
    else:
        yield Unused("scale", f"scale goes with e4m3 and e5m2 outputs, and this one is {formula.output}")
    yield Updated("amax", "f32", single=True, returned=True)
    yield Input("noop", "f32", single=True, optional=True)
    if formula.backward:
        yield Input("act_input", formula.input, by_keyword=True)
    else:
        yield Unused("act_input", f"act_input goes with a derivative, and {formula.name} has none")
    yield Output("out", formula.output)
    yield Output("out_t", formula.output)
    yield Output("scale_inv", "f32", single=True)
    if formula.dbias:
        yield Output("dbias", formula.input)
    else:
        yield Unused("dbias", f"dbias is given, and {formula.name} does not compute one")


def blockwise(formula: Formula) -> Operands:
    return Operands(
        Input("x", formula.input),
        Scalar("epsilon", "f64", 0.0),  # In f32, a tiny negative one would pass for 0.
        Option("pow2", True),
        Option("rowwise", True),
        Option("columnwise", True),
        Output("out", formula.output),
        Output("scale_inv", "f32"),
        Output("out_t", formula.output),
        Output("scale_inv_t", "f32"),
        result=BlockwiseResult,
    )
