"""The stages of an epilogue. Each has its operands, its CUDA, its NumPy and torch twins, and its part of the name."""

from opforge.families.stages.activation import Activate
from opforge.families.stages.base import Stage
from opforge.families.stages.dequantise import Dequantise
from opforge.families.stages.linear import Linear
from opforge.families.stages.norm import Norm
from opforge.families.stages.quantise import Quantise
from opforge.families.stages.residual import Residual
from opforge.families.stages.total import Total

STAGES: tuple[type[Stage], ...] = (Total, Dequantise, Linear, Activate, Residual, Norm, Quantise)
"""In the order in which they run."""
