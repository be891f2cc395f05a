"""How the scales of m rows of blocks are stored, so that a GEMM takes them with no copy."""

from typing import Any

import numpy as np

from opforge.errors import unknown_name
from opforge.generator import Tensor, element_type

LAYOUTS = ("te", "plain", "torch", "deepgemm")


def scales_tensor(layout: Any, m: int, blocks: int) -> Tensor:
    """Transformer Engine's has a line for each column of blocks, padded with zeros. The others are (m, blocks)."""
    if layout not in LAYOUTS:
        raise unknown_name("scale_layout", layout, LAYOUTS)
    padded = -(-m // 4) * 4
    if layout == "te":
        return Tensor.dense("f32", (blocks, padded))
    strides = {"plain": (blocks, 1), "torch": (1, m), "deepgemm": (1, padded)}[layout]
    return Tensor(element_type("f32"), (m, blocks), strides)


def laid_out(layout: str, scales: np.ndarray) -> np.ndarray:
    """From (m, blocks)."""
    return np.pad(scales.T, ((0, 0), (0, -len(scales) % 4))) if layout == "te" else scales
