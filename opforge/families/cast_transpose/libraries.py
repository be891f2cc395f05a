"""The same jobs as users write them in torch."""

from collections.abc import Callable
from typing import Any

from opforge.families.cast_transpose.formula import BLOCK, Formula
from opforge.families.quantise import largest
from opforge.families.torch_activations import in_torch


def per_tensor(formula: Formula) -> Callable[..., None]:
    import torch

    aten = torch.ops.aten
    backwards: dict[str, Any] = {
        "relu": lambda grad, x: grad * (x > 0),
        "srelu": lambda grad, x: grad * 2 * torch.relu(x),
        "gelu": aten.gelu_backward,
        "gelu_tanh": lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
        "silu": aten.silu_backward,
        "qgelu": lambda grad, x: aten.silu_backward(grad, 1.702 * x),
    }
    forward = in_torch(formula.activation)
    backward: Any = formula.activation and backwards[formula.activation.name]
    limit = largest(formula.output)
    gated = formula.gated

    def cast(
        x: Any,
        out: Any,
        out_t: Any,
        amax: Any,
        scale_inv: Any,
        scale: Any = None,
        act_input: Any = None,
        dbias: Any = None,
    ) -> None:
        if gated:
            a, b = act_input.float().chunk(2, 1)
            v = torch.cat([backward(x.float(), a) * b, x.float() * forward(a)], 1)
        else:
            v = forward(x.float()) if act_input is None else backward(x.float(), act_input.float())
        converted = (v if scale is None else (v * scale).clamp(-limit, limit)).to(out.dtype)
        out.copy_(converted)
        out_t.copy_(converted.t())
        amax.copy_(torch.maximum(amax, v.abs().max()) if v.numel() else amax)
        scale_inv.copy_(torch.ones_like(scale_inv) if scale is None else 1 / scale)
        if dbias is not None:
            dbias.copy_(v.sum(0))

    return cast


def blockwise(formula: Formula) -> Callable[..., None]:
    import torch
    from torch.nn.functional import pad

    limit, square = largest(formula.output), formula.block == "square"

    def quantise(x: Any, height: int, width: int, dtype: Any) -> tuple[Any, Any]:
        m, n = x.shape
        blocks = pad(x, (0, -n % width, 0, -m % height)).float().unflatten(1, (-1, width)).unflatten(0, (-1, height))
        a = blocks.abs().amax((1, 3), keepdim=True)
        # Triton's f32 division is approximate, which could halve a power of two.
        s = (torch.where(a == 0, 1, limit / a.double()).float().view(torch.int32) & -(1 << 23)).view(torch.float32)
        return (blocks * s).clamp(-limit, limit).to(dtype).flatten(2).flatten(0, 1)[:m, :n], 1 / s[:, 0, :, 0]

    def cast(x: Any, out: Any, scale_inv: Any, out_t: Any, scale_inv_t: Any) -> None:
        rows, by_row = quantise(x, BLOCK if square else 1, BLOCK, out.dtype)
        columns, by_column = (rows, by_row) if square else quantise(x, BLOCK, 1, out.dtype)
        out.copy_(rows)
        out_t.copy_(columns.t())
        for to, scales in zip((scale_inv, scale_inv_t), (by_row, by_column.t()) if square else (by_row.t(), by_column)):  # noqa: B905
            to.copy_(pad(scales, (0, -scales.shape[1] % 4)))

    return cast
