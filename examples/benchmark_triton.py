"""Your own Triton kernel against torch and opforge, verified first. Run: python examples/benchmark_triton.py"""

import torch
import triton
import triton.language as tl

import opforge


@triton.jit
def row_sums(x, out, n, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + row, tl.sum(tl.load(x + row * n + columns, columns < n, 0)))


def mine(x):
    out = x.new_empty(len(x))
    row_sums[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


rows = opforge.benchmark(
    {"mine": mine, "torch": lambda x: x.sum(1), "opforge": lambda x: opforge.reduce(x, "sum", 1)},
    inputs=lambda m, n: torch.randn(m, n, device="cuda"),
    problems={"m": [16, 4096], "n": [1000, 8192]},
    reference=lambda x: x.double().sum(1),
)
print(rows)
