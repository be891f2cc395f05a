"""gelu(a @ b.T + bias) as a split-K GEMM: torch.bmm makes the partial products, and opforge finishes them.

Beside it: the same producer finished in torch, and cuBLAS's own GEMM. Run: python examples/split_k_gemm.py
"""

from functools import partial

import torch
from timing import DEVICE, NOTICE, ON_GPU, microseconds
from torch.nn import functional

import opforge

SHAPES = [(128, 128, 65536), (256, 256, 32768), (16, 4096, 14336)] if ON_GPU else [(8, 16, 256)]


def partial_products(a, b, partitions):
    """(partitions, m, n) in f32, from views of a and b."""
    left, right = a.unflatten(1, (partitions, -1)).permute(1, 0, 2), b.unflatten(1, (partitions, -1)).permute(1, 2, 0)
    return torch.bmm(left, right, out_dtype=torch.float32) if ON_GPU else torch.bmm(left.float(), right.float())


def with_opforge(a, b, bias, partitions, pdl=None):
    workspace = partial_products(a, b, partitions)
    return opforge.split_k_reduce(workspace, bias=bias, activation="gelu_tanh", out_dtype=a.dtype, pdl=pdl)


def with_torch(a, b, bias, partitions):
    return functional.gelu(partial_products(a, b, partitions).sum(0) + bias, approximate="tanh").to(a.dtype)


def with_cublas(a, b, bias):
    """cuBLASLt's fused bias and GELU, which is the tanh form."""
    return torch._addmm_activation(bias, a, b.T, use_gelu=True)


def main():
    print(f"{NOTICE}. bf16; microseconds for the whole GEMM, each split at its best partition count.\n")
    print("| m x n x k | partitions | bmm alone | + opforge | + opforge, no pdl | + torch | cuBLAS |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    torch.manual_seed(0)
    for m, n, k in SHAPES:
        a, b, bias = (torch.randn(shape, device=DEVICE).bfloat16() for shape in ((m, k), (n, k), (n,)))
        a *= k**-0.5
        counts = (2, 4, 8, 16, 32, 64, 128)
        ours, best = min((microseconds(partial(with_opforge, partitions=p), a, b, bias), p) for p in counts)
        exact = functional.gelu(a.double() @ b.double().T + bias, approximate="tanh")
        torch.testing.assert_close(with_opforge(a, b, bias, best).double(), exact, rtol=2**-8, atol=1e-3)
        times = [
            microseconds(partial(partial_products, partitions=best), a, b),
            ours,
            microseconds(partial(with_opforge, partitions=best, pdl=False), a, b, bias),
            min(microseconds(partial(with_torch, partitions=p), a, b, bias) for p in counts),
            microseconds(with_cublas, a, b, bias),
        ]
        print(f"| {m} x {n} x {k} | {best} | {' | '.join(f'{t:.2f}' for t in times)} |")


if __name__ == "__main__":
    main()
