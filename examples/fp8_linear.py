"""A linear layer's forward pass and weight gradient as FP8 GEMMs, held against bf16 ones.

torch._scaled_mm wants both operands contiguous along the summed axis. The forward pass sums over features, and the
weight gradient over tokens, so x is needed both ways round: one cast_transpose gives the two.
"""

import torch

import opforge

on_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
if not on_gpu:
    print("No GPU with FP8 GEMMs (sm_89 or later): small sizes, multiplied on the CPU.")
tokens, inputs, outputs = (4096, 2048, 1024) if on_gpu else (64, 48, 32)
torch.manual_seed(0)
x, weight, gradient = (
    torch.randn(shape, device="cuda" if on_gpu else "cpu", dtype=torch.bfloat16)
    for shape in ((tokens, inputs), (outputs, inputs), (tokens, outputs))
)


def quantise(tensor, dtype):
    """Scales the largest magnitude to the type's largest value. The floor keeps the scale of zeros finite."""
    amax = opforge.reduce(tensor, "absmax", out_dtype=torch.float32)
    return opforge.cast_transpose(tensor, dtype, scale=torch.finfo(dtype).max / amax.clip(min=1e-30))


x8, weight8 = quantise(x, torch.float8_e4m3fn), quantise(weight, torch.float8_e4m3fn)
gradient8 = quantise(gradient, torch.float8_e5m2)
forward = torch._scaled_mm(x8.out, weight8.out.t(), x8.scale_inv, weight8.scale_inv, out_dtype=torch.bfloat16)
backward = torch._scaled_mm(gradient8.out_t, x8.out_t.t(), gradient8.scale_inv, x8.scale_inv, out_dtype=torch.bfloat16)

# Rounding to k fraction bits leaves a relative error of about 0.21 * 2^-k, and the operands' errors add in quadrature.
for name, got, exact, expected in (
    ("forward", forward, x @ weight.t(), 0.21 * (2**-6 + 2**-6) ** 0.5),
    ("weight gradient", backward, gradient.t() @ x, 0.21 * (2**-4 + 2**-6) ** 0.5),
):
    error = ((got.float() - exact.float()).norm() / exact.float().norm()).item()
    print(f"{name}: relative error {error:.4f}; FP8's rounding explains {expected:.4f}")
    assert error < 1.2 * expected
