"""The conversion to the output's type: for a one-byte type, by a given scale or by one found for each row or block."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from opforge.errors import ArgumentError
from opforge.families.quantise import magnitudes
from opforge.families.stages.base import F32
from opforge.families.stages.given_scale import GivenScale
from opforge.families.stages.rows import Placed, Rows
from opforge.families.stages.scale_layouts import PLAIN, STEPS, ScaleLayout, scale_layout
from opforge.families.stages.scale_rules import Exponent, Ratio, Rule, TwoLevel
from opforge.families.stages.twin import Twin, Values, padded_to
from opforge.generator import Field, Option, Output, Scalar, Tensor
from opforge.generator.elements import E2M1, ElementType
from opforge.generator.operands import Operand, Unused
from opforge.generator.tensor import expect_shape

MX, NVFP4 = 32, 16
_WORDS: dict[Any, str] = {None: "", "row": "rowwise", 128: "block128", 64: "block64", MX: "mx", NVFP4: "nvfp4"}
_BLOCKS = [(1, length) for length in _WORDS if isinstance(length, int)]
_OUTPUTS: dict[Any, tuple[str, ...]] = {MX: ("e4m3", "e5m2", "e2m1"), NVFP4: ("e2m1",)}
_OUTPUTS |= dict.fromkeys(("row", 128, 64), ("e4m3", "e5m2", "s8"))


@dataclass(frozen=True)
class Quantise(GivenScale):
    """It stores the output too, and so is always on."""

    headers = ("common/quantise.cuh", "stages/found_scale.cuh")
    block: Literal["row"] | int | None = None
    """What shares a found scale: a row, or this many elements of one."""

    @classmethod
    def chosen(cls, input: ElementType, output: ElementType, **choices: Any) -> Self:
        given = choices["block"]
        stage = cls(input, output, block_length(given))
        if stage._suits_output:
            return stage
        if given is None:
            raise ArgumentError("the output is e2m1; pass block=(1, 32) for MXFP4, or block=(1, 16) for NVFP4")
        outputs = " or ".join(_OUTPUTS[stage.block])
        raise ArgumentError(f"block goes with {outputs} if it is {given!r}, and the output is {output}; pass out_dtype")

    @classmethod
    def variants(cls, input: ElementType, output: ElementType) -> Iterable[Self]:
        return [stage for block in _WORDS if (stage := cls(input, output, block))._suits_output]

    @property
    def _suits_output(self) -> bool:
        return self.output is not E2M1 if self.block is None else self.output.name in _OUTPUTS[self.block]

    @property
    def rule(self) -> Rule:
        """Where a scale is found."""
        if self.block == MX:
            return Exponent(self.output)
        if self.block == NVFP4:
            return TwoLevel(self.output)
        return Ratio(self.output, pow2=self.output.category == "real")

    @property
    def elements(self) -> Sequence[ElementType]:
        return (self.output, self.rule.element) if self.block else (self.output,)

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

    @property
    def has_tensor_scale(self) -> bool:
        return self.block == NVFP4

    def description(self) -> str:
        if self.block in (MX, NVFP4):
            under = ", under the tensor's" * self.has_tensor_scale
            return f"as {self.output}, with an {self.rule.element} scale for each {self.block}{under}"
        if self.block:
            return f"as {self.output}, with a scale for each {self.block}"
        return super().description()

    def operands(self) -> Iterator[Operand]:
        yield Output("out", self.output, may_be="x")
        if self.block is None:
            yield from super().operands()
            yield Unused("scale_inv", "scale_inv is given, but no scale is found; pass block with it")
        else:
            if self.has_tensor_scale:
                yield Scalar("scale", F32, None, or_array=True)
            else:
                yield Unused("scale", "scale is given, but block finds its own")
            yield Unused("amax", "amax goes with a given scale, and block finds its own")
            yield Output("scale_inv", self.rule.element)
        yield from self._settings()

    def _settings(self) -> Iterator[Operand]:
        if self.block and isinstance(self.rule, Ratio):
            yield Option("pow2", None)
            yield Scalar("epsilon", "f64", 0)
        else:
            for name, default in {"pow2": None, "epsilon": 0}.items():
                message = f'{name} is given, but it goes with block="row", (1, 128) or (1, 64)'
                yield Unused(name, message, default=default)
        if isinstance(self.block, int):
            yield Option("scale_layout", "te")
        else:
            yield Unused("scale_layout", f"scale_layout goes with block={_either(_BLOCKS)}", default="te")
        if self.block == MX:
            yield Option("scale_rounding", "up")
        else:
            yield Unused("scale_rounding", "scale_rounding goes with block=(1, 32)", default="up")

    def fields(self) -> Sequence[Field]:
        if self.block is None:
            return super().fields()
        fields = list(self.rule.fields)
        if self.has_tensor_scale:
            fields += [Field.pointer("scale_pointer", F32), Field.value("scale", F32)]
        if isinstance(self.block, int):
            fields += [Field.value(name, "s32") for name in ("padding_rows", "padding_blocks")]
            fields.append(Field.value("scale_steps", "s64", STEPS))
        return fields

    def place(self, rows: Rows, given: Mapping[str, Any]) -> None:
        if rows.width % self.output.packed:
            raise ArgumentError(f"the output's width is {rows.width}; e2m1 holds two to a byte, and needs an even one")
        rows.add_matrix("out", given["out"], self.output)
        super().place(rows, given)
        if self.block is None:
            return
        rows.arguments |= self.rule.arguments(given)
        if self.has_tensor_scale:
            if given["scale"] is None:
                raise ArgumentError("block=(1, 16) needs scale, since no row knows the tensor's amax; pass 2688 / amax")
            rows.add_scalar("scale", given["scale"])
        if isinstance(self.block, int):
            self._place_block_scales(rows, -(-rows.width // self.block), given)
        else:
            rows.add_number_for_each_row("scale_inv", given["scale_inv"] or Tensor.dense(F32, (*rows.leading, 1)))

    def layout(self, given: Mapping[str, Any]) -> ScaleLayout | None:
        """That of its blocks' scales, in which the leading axes are folded into one."""
        return scale_layout(given.get("scale_layout", "te"), (1, self.block)) if isinstance(self.block, int) else None

    def _place_block_scales(self, rows: Rows, blocks: int, given: Mapping[str, Any]) -> None:
        layout = self.layout(given)
        assert layout is not None
        tensor = layout.tensor(self.rule.element, rows.count, blocks)
        if given["scale_inv"] is not None:
            tensor = expect_shape("scale_inv", given["scale_inv"], tensor.shape)
        rows.add("scale_inv", tensor, Placed((0,) * len(rows.leading)))
        padded_rows, padded_blocks = layout.padded(rows.count, blocks)
        rows.arguments["padding_rows"] = padded_rows - rows.count
        rows.arguments["padding_blocks"] = padded_blocks - blocks
        rows.arguments["scale_steps"] = layout.steps(tensor.strides, blocks)

    def twin(self, twin: Twin, t: Values) -> Values:
        if not self.saturates:
            return t
        t = twin.rounded_if_each(t)
        if self.block is None:
            return super().twin(twin, t)
        width = t.low.shape[-1]
        length, count = (max(width, 1), 1) if self.block == "row" else (int(self.block), -(-width // int(self.block)))
        most = abs(t).rising(lambda end: _largest(end, length, count))
        found = self.rule.find(twin.loosened(most), twin.inputs)
        twin.outputs["scale_inv"] = twin.loosened(found.stored)
        factor = twin.loosened(found.factor) if self.has_tensor_scale else found.factor
        return t * factor.rising(lambda end: end.repeat(length, -1)[..., :width])

    def with_torch(self, t: Any, given: Mapping[str, Any]) -> Any:
        if self.block is None:
            return super().with_torch(t, given)
        from opforge.families.stages import torch_scales

        length = t.shape[1] if self.block == "row" else int(self.block)
        scaled, stored = torch_scales.by_blocks(t, (1, length), self.rule, given)
        given["scale_inv"].copy_(torch_scales.laid_out(stored, self.layout(given) or PLAIN))
        return torch_scales.saturated(scaled, self.output)

    def example(self, rows: Rows, flags: Mapping[str, Any]) -> dict[str, Any]:
        call = {"scale": 384.0} if self.has_tensor_scale else super().example(rows, flags)
        return call | {"scale_layout": flags["scale_layout"]} if isinstance(self.block, int) else call


def block_length(block: Any) -> Any:
    """A stage's `block`, from the argument."""
    if isinstance(block, tuple | list) and tuple(block) in _BLOCKS:
        return int(block[1])
    if block not in (None, "row"):
        raise ArgumentError(f'block is {block!r}; it must be "row", {_either(_BLOCKS)}')
    return block


def _either(choices: Sequence[Any]) -> str:
    return f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"


def _largest(values: np.ndarray, length: int, count: int) -> np.ndarray:
    """In each of a row's `count` runs of this length, ignoring NaN."""
    return padded_to(magnitudes(values), length * count).reshape(*values.shape[:-1], count, length).max(-1)
