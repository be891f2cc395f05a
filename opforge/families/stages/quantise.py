"""The conversion to the output's type: for a one-byte type, by a given scale or by one found for each row or block."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from opforge.errors import ArgumentError
from opforge.families.quantise import largest, magnitudes
from opforge.families.stages.base import F32
from opforge.families.stages.given_scale import GivenScale
from opforge.families.stages.rows import Placed, Rows
from opforge.families.stages.scale_layouts import scales_tensor
from opforge.families.stages.twin import Twin, Values, padded_to
from opforge.families.switch import switch
from opforge.generator import Field, Option, Output, Scalar, Tensor
from opforge.generator.elements import ElementType
from opforge.generator.operands import Operand, Unused
from opforge.generator.tensor import expect_shape

_WORDS: dict[Any, str] = {None: "", "row": "rowwise", 128: "block128", 64: "block64"}
_EXPONENT_ALONE = -(1 << 23)


@dataclass(frozen=True)
class Quantise(GivenScale):
    """It stores the output too, and so is always on."""

    headers = ("common/quantise.cuh", "stages/found_scale.cuh")
    block: Literal["row"] | int | None = None
    """What shares a found scale: a row, or this many elements of one."""

    @classmethod
    def chosen(cls, input: ElementType, output: ElementType, **choices: Any) -> Self:
        block = choices["block"]
        if isinstance(block, tuple | list) and tuple(block) in ((1, 128), (1, 64)):
            block = int(block[1])
        elif block not in (None, "row"):
            raise ArgumentError(f'block is {block!r}; it must be "row", (1, 128) or (1, 64)')
        if block is not None and output.size > 1:
            raise ArgumentError(f"block goes with e4m3, e5m2 and s8 outputs, and this one is {output}; pass out_dtype")
        return cls(input, output, block)

    @classmethod
    def variants(cls, input: ElementType, output: ElementType) -> Iterable[Self]:
        return [cls(input, output, block) for block in (_WORDS if output.size == 1 else [None])]

    @property
    def word(self) -> str:
        return _WORDS[self.block]

    @property
    def statistics(self) -> int:
        return int(self.block == "row")

    @property
    def is_on(self) -> bool:
        return True

    @property
    def is_given(self) -> bool:
        return self.saturates and self.block is None

    def description(self) -> str:
        if self.block:
            return f"as {self.output}, with a scale for each {'row' if self.block == 'row' else self.block}"
        return super().description()

    def operands(self) -> Iterator[Operand]:
        yield Output("out", self.output, may_be="x")
        if self.block:
            yield Unused("scale", "scale is given, but block finds its own")
            yield Unused("amax", "amax goes with a given scale, and block finds its own")
            yield Output("scale_inv", F32)
            yield Option("pow2", None)
            yield Scalar("epsilon", "f64", 0)
        else:
            yield from super().operands()
            for name, default in {"scale_inv": None, "pow2": None, "epsilon": 0}.items():
                yield Unused(name, f"{name} is given, but no scale is found; pass block with it", default=default)
        if isinstance(self.block, int):
            yield Option("scale_layout", "te")
        else:
            yield Unused("scale_layout", "scale_layout goes with block=(1, 128) or (1, 64)", default="te")

    def fields(self) -> Sequence[Field]:
        if self.block is None:
            return super().fields()
        padding = Field.value("padding_rows", "s32"), Field.value("padding_stride", "s64")
        return Field.value("epsilon", F32), Field.value("scale_mask", "s32"), *(() if self.block == "row" else padding)

    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        rows.add_matrix("out", given["out"], self.output)
        super().place(rows, given)
        if self.block is None:
            return
        if not 0 <= given["epsilon"] < 1e38:
            raise ArgumentError(f"epsilon is {given['epsilon']:g}; it must be 0 or more, and finite in f32")
        rows.arguments["epsilon"] = given["epsilon"]
        rows.arguments["scale_mask"] = scale_mask(self._is_pow2(given["pow2"]))
        if isinstance(self.block, int):
            _place_block_scales(rows, self.block, given["scale_layout"], given["scale_inv"])
        else:
            rows.add_number_for_each_row("scale_inv", given["scale_inv"] or Tensor.dense(F32, (*rows.leading, 1)))

    def _is_pow2(self, pow2: Any) -> bool:
        return self.output.category == "real" if pow2 is None else switch("pow2", pow2)

    def twin(self, twin: Twin, t: Values) -> Values:
        if not self.saturates:
            return t
        t = twin.rounded_if_each(t)
        if self.block is None:
            return super().twin(twin, t)
        width = t.low.shape[-1]
        length, count = (max(width, 1), 1) if self.block == "row" else (int(self.block), -(-width // int(self.block)))
        scale = self._found(twin, abs(t).rising(lambda end: _largest(end, length, count)))
        twin.outputs["scale_inv"] = twin.loosened(scale.falling(np.reciprocal))
        return t * scale.rising(lambda end: end.repeat(length, -1)[..., :width])

    def _found(self, twin: Twin, most: Values) -> Values:
        epsilon, pow2 = twin.scalar("epsilon", 0), self._is_pow2(twin.inputs.get("pow2"))
        most = twin.loosened(most)
        scale = most.falling(lambda end: found_scale(end, epsilon, self.limit, largest(F32), pow2))
        if scale.is_exact:
            return scale
        # The rule is not monotonic at 0, nor at infinity.
        ends = np.fmin(scale.low, scale.high), np.fmax(scale.low, scale.high)
        may_be_tiny = (np.maximum(most.low, epsilon) == 0) & (most.high > 0)
        return Values(ends[0], np.where(may_be_tiny, np.float32(largest(F32)), ends[1]))

    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        import torch
        from torch.nn.functional import pad

        if self.block:
            m, n = t.shape
            length = n if self.block == "row" else self.block
            blocks = pad(t, (0, -n % length)).unflatten(1, (-1, length))
            most = blocks.abs().amax(2, keepdim=True)
            scale = torch.where(most == 0, 1, self.limit / most)
            if self.output.category == "real":
                scale = (scale.view(torch.int32) & _EXPONENT_ALONE).view(torch.float32)
            inverse = 1 / scale[:, :, 0]
            given["scale_inv"].copy_(inverse if self.block == "row" else pad(inverse.t(), (0, -m % 4)))
            t = (blocks * scale).flatten(1)[:, :n]
        return super().with_torch(t, given)


def scale_mask(pow2: bool) -> int:
    """The bits of a found scale that are kept."""
    return _EXPONENT_ALONE if pow2 else -1


def found_scale(most: np.ndarray, epsilon: Any, limit: float, greatest: float, pow2: bool) -> np.ndarray:
    """The twin of stages/found_scale.cuh."""
    most = np.maximum(most, np.float32(epsilon))
    scale = np.float32(limit) / most
    scale = np.where(np.isinf(scale), np.float32(greatest), scale)
    scale = np.where((most == 0) | np.isinf(most), np.float32(1), scale)
    return (scale.view(np.int32) & scale_mask(pow2)).view(np.float32)


def _largest(values: np.ndarray, length: int, count: int) -> np.ndarray:
    """In each of a row's `count` runs of this length, ignoring NaN."""
    return padded_to(magnitudes(values), length * count).reshape(*values.shape[:-1], count, length).max(-1)


def _place_block_scales(rows: Rows, block: int, layout: Any, given: Tensor | None) -> None:
    """Their leading axes are folded into one."""
    tensor = scales_tensor(layout, rows.count, -(-rows.width // block))
    if given is not None:
        tensor = expect_shape("scale_inv", given, tensor.shape)
    row_stride, block_stride = reversed(tensor.strides) if layout == "te" else tensor.strides
    strides = tuple(row_stride * rows_apart for rows_apart in Tensor.dense(F32, rows.leading).strides)
    rows.add("scale_inv", tensor, Placed(strides, block_stride))
    rows.arguments["padding_rows"] = -rows.count % 4 if layout == "te" else 0
    rows.arguments["padding_stride"] = row_stride
