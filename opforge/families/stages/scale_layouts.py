"""How a matrix's scales are stored, so that a GEMM takes them with no copy.

A *line* is a row of blocks, so scale (line, block) is that of one block.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.errors import ArgumentError, unknown_name
from opforge.generator import Tensor
from opforge.generator.elements import ElementType

LAYOUTS = ("te", "plain", "torch", "deepgemm")
STEPS = 5


@dataclass(frozen=True)
class ScaleLayout:
    line_multiple: int = 1
    block_multiple: int = 1
    """Lines and blocks are padded with zeros to these multiples."""
    is_transposed: bool = False
    """Its shape is (blocks, lines)."""
    column_multiple: int | None = None
    """If set, its first axis is adjacent in memory, and its columns are a multiple of this apart."""
    is_swizzled: bool = False
    """It is flat, in tiles of 128 lines by 4 blocks, as Blackwell's matrix instructions read them."""

    def padded(self, lines: int, blocks: int) -> tuple[int, int]:
        return _round_up(lines, self.line_multiple), _round_up(blocks, self.block_multiple)

    def tensor(self, element: ElementType, lines: int, blocks: int) -> Tensor:
        lines, blocks = self.padded(lines, blocks)
        if self.is_swizzled:
            return Tensor.dense(element, (lines * blocks,))
        shape = (blocks, lines) if self.is_transposed else (lines, blocks)
        if self.column_multiple is None:
            return Tensor.dense(element, shape)
        return Tensor(element, shape, (1, _round_up(shape[0], self.column_multiple)))

    def steps(self, strides: tuple[int, ...], blocks: int) -> list[int]:
        """For `scale_at` in found_scale.cuh: to the next line, block, 32 lines, 128 lines and 4 blocks."""
        if self.is_swizzled:
            return [step * strides[0] for step in (16, 1, 4, 128 * _round_up(blocks, 4), 512)]
        line, block = reversed(strides) if self.is_transposed else strides
        return [line, block, 32 * line, 128 * line, 4 * block]

    def laid_out(self, scales: np.ndarray) -> np.ndarray:
        """From (lines, blocks). Padding is zero bytes, which in e8m0 is not the value 0."""
        lines, blocks = self.padded(*scales.shape)
        padded = np.zeros((lines, blocks), f"u{scales.itemsize}").view(scales.dtype)
        padded[: scales.shape[0], : scales.shape[1]] = scales
        if self.is_swizzled:
            return padded.reshape(lines // 128, 4, 32, blocks // 4, 4).transpose(0, 3, 2, 1, 4).ravel()
        return padded.T if self.is_transposed else padded


PLAIN = ScaleLayout()
_VECTORS = {
    "te": ScaleLayout(line_multiple=4, is_transposed=True),
    "plain": PLAIN,
    "torch": ScaleLayout(column_multiple=1),
    "deepgemm": ScaleLayout(column_multiple=4),
}
_SQUARES = {
    "te": ScaleLayout(block_multiple=4),
    "plain": PLAIN,
    "torch": ScaleLayout(block_multiple=4, is_transposed=True, column_multiple=1),
    "deepgemm": PLAIN,
}
_BYTES = {"te": ScaleLayout(128, 4), "plain": PLAIN, "torch": ScaleLayout(128, 4, is_swizzled=True)}
_BY_BLOCK = {(1, 128): _VECTORS, (1, 64): _VECTORS, (128, 128): _SQUARES, (1, 32): _BYTES, (1, 16): _BYTES}


def scale_layout(name: Any, block: tuple[int, int], *, of_out_t: bool = False) -> ScaleLayout:
    if name not in LAYOUTS:
        raise unknown_name("scale_layout", name, LAYOUTS)
    layouts = _BY_BLOCK[block]
    if name not in layouts:
        raise ArgumentError(f"scale_layout is {name!r}; with block={block} it must be one of {', '.join(layouts)}")
    if of_out_t and name == "te" and block == (1, 32):
        return ScaleLayout(128, 4, is_transposed=True)
    return layouts[name]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
