"""A torch.nn.Linear whose three GEMMs run in FP8. It needs nothing else in this folder.

An FP8 GEMM wants both operands contiguous along the axis that it sums. The input, the weight and the gradient each
enter two GEMMs, which sum different axes, so one cast gives each both ways round, with scales as torch takes them.

A recipe's `cast` gives (values, scales), the same for the transpose, and the column sums if they are asked for. Its
`multiply` gives a @ b.T + bias, in bf16. Only the forward GEMM accumulates the fast way, as in Transformer Engine.
"""

import torch
import torch.nn.functional as F

import opforge


class Current:
    """One scale for each tensor. That leaves gradients in need of e5m2's range."""

    def cast(self, x, role, dbias=False):
        fp8 = opforge.cast_transpose(x, "e5m2" if role == "gradient" else "e4m3", scale="current", dbias=dbias)
        return (fp8.out, fp8.scale_inv), (fp8.out_t, fp8.scale_inv), fp8.dbias

    def multiply(self, gemm, a, a_scale, b, b_scale, bias=None):
        fast = gemm == "forward"
        return torch._scaled_mm(a, b.t(), a_scale, b_scale, bias, out_dtype=torch.bfloat16, use_fast_accum=fast)


class Row(Current):
    """One scale for each row of each operand."""

    def cast(self, x, role, dbias=False):
        fp8 = opforge.quantize_blockwise(x, block="row", dbias=dbias)
        return (fp8.out, fp8.scale_inv), (fp8.out_t, fp8.scale_inv_t), fp8.dbias if dbias else None

    def multiply(self, gemm, a, a_scale, b, b_scale, bias=None):
        return super().multiply(gemm, a, a_scale, b, b_scale.t(), bias)


class Blockwise:
    """DeepSeek-V3's: a scale for each 128 x 128 of the weight, and each 1 x 128 of the others. It needs sm_90."""

    def cast(self, x, role, dbias=False):
        block = (128, 128) if role == "weight" else (1, 128)
        fp8 = opforge.quantize_blockwise(x, block=block, scale_layout="torch", dbias=dbias)
        return (fp8.out, fp8.scale_inv), (fp8.out_t, fp8.scale_inv_t), fp8.dbias if dbias else None

    def multiply(self, gemm, a, a_scale, b, b_scale, bias=None):
        vectors = F.ScalingType.BlockWise1x128
        b_blocks = vectors if gemm == "weight gradient" else F.ScalingType.BlockWise128x128
        return F.scaled_mm(a, b.t(), a_scale, vectors, b_scale, b_blocks, bias=bias, output_dtype=torch.bfloat16)


RECIPES = {"current": Current(), "row": Row(), "blockwise": Blockwise()}


class Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, recipe):
        x8, x8_t, _ = recipe.cast(x, "input")
        weight8, weight8_t, _ = recipe.cast(weight, "weight")
        ctx.save_for_backward(*x8_t, *weight8_t)
        ctx.recipe = recipe
        return recipe.multiply("forward", *x8, *weight8, bias)

    @staticmethod
    def backward(ctx, gradient):
        x_t, x_scale, weight_t, weight_scale = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias, _ = ctx.needs_input_grad
        gradient8, gradient8_t, dbias = ctx.recipe.cast(gradient, "gradient", needs_dbias)
        dx = ctx.recipe.multiply("input gradient", *gradient8, weight_t, weight_scale) if needs_dx else None
        dweight = ctx.recipe.multiply("weight gradient", *gradient8_t, x_t, x_scale) if needs_dweight else None
        return dx, dweight, dbias, None


class Fp8Linear(torch.nn.Linear):
    """Its output is bf16. The features and the count of tokens are multiples of 16, or of 128 for "blockwise"."""

    def __init__(self, *arguments, recipe="current", **keywords):
        super().__init__(*arguments, **keywords)
        self.recipe = RECIPES[recipe]

    def forward(self, x):
        bias = None if self.bias is None else self.bias.bfloat16()
        y = Fp8Product.apply(x.flatten(0, -2), self.weight, bias, self.recipe)
        return y if x.dim() == 2 else y.unflatten(0, x.shape[:-1])
