"""gelu(a @ b.T + bias) as a split-K GEMM: torch.bmm makes the partial products, and opforge finishes them.

Beside it: the same producer finished in torch, and cuBLAS's own GEMM. Run: python examples/split_k_gemm.py
"""

from functools import partial

import torch
from machine import DEVICE, NOTICE, ON_GPU
from torch.nn import functional

import opforge

SHAPES = [(128, 128, 65536), (256, 256, 32768), (16, 4096, 14336)] if ON_GPU else [(8, 16, 256)]
COUNTS = (2, 4, 8, 16, 32, 64, 128) if ON_GPU else (2, 4)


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


def exact(a, b, bias):
    return functional.gelu(a.double() @ b.double().T + bias, approximate="tanh")


def inputs(m, n, k):
    a, b, bias = (torch.randn(shape, device=DEVICE).bfloat16() for shape in ((m, k), (n, k), (n,)))
    return a * k**-0.5, b, bias


def best_count(function, problem):
    """The partition count at which it is fastest."""
    candidates = {str(count): partial(function, partitions=count) for count in COUNTS}
    rows = opforge.benchmark(candidates, inputs, [problem], floor=False)
    return int(min(rows, key=lambda row: row["runtime_ms"])["provider"])


def main():
    print(f"{NOTICE}. bf16; the whole GEMM, each split at its best partition count.")
    for m, n, k in SHAPES:
        problem = {"m": m, "n": n, "k": k}
        ours, theirs = best_count(with_opforge, problem), best_count(with_torch, problem)
        candidates = {
            f"{ours} + opforge": partial(with_opforge, partitions=ours),
            "with no pdl": partial(with_opforge, partitions=ours, pdl=False),
            f"{theirs} + torch": partial(with_torch, partitions=theirs),
            "cuBLAS": with_cublas,
        }
        # cuBLAS may split too, and round its partitions to bf16.
        print(f"\n{opforge.benchmark(candidates, inputs, [problem], reference=exact, atol=0.03, name='gemm')}")


if __name__ == "__main__":
    main()
