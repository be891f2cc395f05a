"""What a family is written against: element types, tensors, the tiler, kernel parameters and the contract."""

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.generator.contract import Choice, Definition, Entry, Family, Flag, Launch, Plan, Problem, Target
from opforge.generator.elements import element_type
from opforge.generator.interval import Interval
from opforge.generator.operands import Input, Operands, Option, Output, Scalar, Updated
from opforge.generator.parameters import Field, Parameters
from opforge.generator.tensor import Tensor, expect_tensor
from opforge.generator.tiler import TVTiler

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Choice",
    "Definition",
    "Entry",
    "Family",
    "Field",
    "Flag",
    "Input",
    "Interval",
    "Launch",
    "Operands",
    "Option",
    "Output",
    "Parameters",
    "Plan",
    "Problem",
    "Scalar",
    "TVTiler",
    "Target",
    "Tensor",
    "Updated",
    "element_type",
    "expect_tensor",
]
