"""The same jobs as users write them in torch. Like ours, they never read the offsets on the host."""

from collections.abc import Callable
from typing import Any

import torch

from opforge.families.cast_transpose.formula import NVFP4, SQUARE, Formula
from opforge.families.stages import torch_scales
from opforge.families.stages.scale_layouts import scale_layout
from opforge.families.torch_activations import in_torch
from opforge.generator.elements import ElementType

_aten = torch.ops.aten
_BACKWARDS: dict[str, Any] = {
    "relu": lambda grad, x: grad * (x > 0),
    "srelu": lambda grad, x: grad * 2 * torch.relu(x),
    "gelu": _aten.gelu_backward,
    "gelu_tanh": lambda grad, x: _aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": _aten.silu_backward,
    "qgelu": lambda grad, x: _aten.silu_backward(grad, 1.702 * x),
}


class _Stacked:
    """One matrix, or a first axis of them."""

    def largest(self, v: Any) -> Any:
        return v.abs().amax((-2, -1)) if v.numel() else v.new_zeros(v.shape[:-2])

    def column_largest(self, v: Any) -> Any:
        return v.abs().amax(-2)

    def column_sums(self, v: Any) -> Any:
        return v.sum(-2)

    def spread(self, by_group: Any, v: Any) -> Any:
        """A number or a row for each group, ready to multiply v."""
        return by_group.reshape(*v.shape[:-2], 1, -1)


class _Offsets(_Stacked):
    """Runs of one matrix's rows. The profiler's end at the last row."""

    def __init__(self, offsets: Any, rows: int) -> None:
        self.count = len(offsets)
        self.of_row = torch.searchsorted(
            offsets, torch.arange(rows, dtype=offsets.dtype, device=offsets.device), right=True
        )

    def largest(self, v: Any) -> Any:
        return self.column_largest(v.abs().amax(1, keepdim=True))[:, 0]

    def column_largest(self, v: Any) -> Any:
        zeros = v.new_zeros(self.count, v.shape[1])
        return zeros.scatter_reduce(0, self.of_row[:, None].expand_as(v), v.abs(), "amax")

    def column_sums(self, v: Any) -> Any:
        return v.new_zeros(self.count, v.shape[1]).index_add(0, self.of_row, v)

    def spread(self, by_group: Any, v: Any) -> Any:
        return by_group.reshape(self.count, -1)[self.of_row]


def per_tensor(formula: Formula) -> Callable[..., None]:
    values, rule, output = _values(formula), formula.rule, formula.output

    def cast(out: Any, out_t: Any, amax: Any, scale_inv: Any, scale: Any = None, **given: Any) -> None:
        v, groups = values(**given)
        most = groups.largest(v)
        if rule is None:
            amax.copy_(torch.maximum(amax, most) if v.numel() else amax)
            scale_inv.copy_(torch.ones_like(scale_inv) if scale is None else 1 / scale)
        else:
            scale, inverse = torch_scales.found(most, rule, {})
            amax.copy_(most)
            scale_inv.copy_(inverse)
        converted = v.to(out.dtype) if scale is None else _converted(v * groups.spread(scale, v), output, out)
        out.copy_(converted)
        out_t.copy_(converted.mT)

    return cast


def blockwise(formula: Formula) -> Callable[..., None]:
    return _by_rows(formula) if formula.block == "row" else _by_blocks(formula)


def _by_rows(formula: Formula) -> Callable[..., None]:
    values, rule, output = _values(formula), formula.rule, formula.output
    assert rule

    def cast(out: Any, scale_inv: Any, out_t: Any, scale_inv_t: Any, **given: Any) -> None:
        v, groups = values(**given)
        factor, inverse = torch_scales.found(v.abs().amax(-1, keepdim=True), rule, {})
        out.copy_(_converted(v * factor, output, out))
        scale_inv.copy_(inverse)
        factor, inverse = torch_scales.found(groups.column_largest(v), rule, {})
        out_t.copy_(_converted(v * groups.spread(factor, v), output, out).mT)
        scale_inv_t.copy_(inverse.reshape(scale_inv_t.shape))

    return cast


def _by_blocks(formula: Formula) -> Callable[..., None]:
    values, rule, output, block = _values(formula), formula.rule, formula.output, formula.block
    assert rule and isinstance(block, tuple)
    is_square = formula.scaling is SQUARE
    tensor_rule = formula.measuring_rule if formula.scaling is NVFP4 else None

    def cast(out: Any, scale_inv: Any, out_t: Any, scale_inv_t: Any, scale: Any = None, **given: Any) -> None:
        v, groups = values(**given)
        if tensor_rule is not None:
            scale = torch_scales.found(groups.largest(v), tensor_rule, {})[0] if scale is None else scale
            given["tensor_scale_inv"].copy_(torch_scales.divided(1, scale))
            scale = scale.reshape(*v.shape[:-2], 1, 1, 1, 1)
        layout = given.get("scale_layout", "te")
        scaled, stored = torch_scales.by_blocks(v, block, rule, {"scale": scale})
        converted = _converted(scaled, output, out)
        out.copy_(converted)
        scale_inv.copy_(torch_scales.laid_out(stored, scale_layout(layout, block)))
        if not is_square:
            scaled, stored = torch_scales.by_blocks(v, (block[1], 1), rule, {"scale": scale})
        out_t.copy_(converted.mT if is_square else _converted(scaled.mT, output, out))
        scale_inv_t.copy_(torch_scales.laid_out(stored.mT, scale_layout(layout, block, of_out_t=True)))

    return cast


def _values(formula: Formula) -> Callable[..., tuple[Any, _Stacked]]:
    """A function that gives v and its groups, and writes dbias."""
    forward, gated = in_torch(formula.activation), formula.gated
    backward: Any = _BACKWARDS[formula.activation.name] if formula.activation and formula.backward else None

    def values(x: Any, act_input: Any = None, offsets: Any = None, dbias: Any = None, **_: Any) -> tuple[Any, _Stacked]:
        if gated:
            a, b = act_input.float().chunk(2, -1)
            v = torch.cat([backward(x.float(), a) * b, x.float() * forward(a)], -1)
        else:
            v = forward(x.float()) if act_input is None else backward(x.float(), act_input.float())
        groups = _Stacked() if offsets is None else _Offsets(offsets, len(v))
        if dbias is not None:
            dbias.copy_(groups.column_sums(v))
        return v, groups

    return values


def _converted(scaled: Any, output: ElementType, like: Any) -> Any:
    return torch_scales.saturated(scaled, output).to(like.dtype)
