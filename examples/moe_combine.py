"""The last step of a mixture-of-experts layer: each token's expert outputs, weighted and summed.

Run: python examples/moe_combine.py
"""

import torch
from machine import DEVICE, NOTICE, ON_GPU

import opforge

TOPK, HIDDEN, TOKENS = (8, 6144, (1, 64, 8192)) if ON_GPU else (8, 64, (1, 4))


def with_opforge(experts, weights):
    return opforge.split_k_reduce(experts, axis=1, weights=weights)


def with_torch(experts, weights):
    return (experts * weights[..., None]).sum(1).to(experts.dtype)


def inputs(tokens):
    experts = torch.randn(tokens, TOPK, HIDDEN, device=DEVICE, dtype=torch.bfloat16)
    return experts, torch.randn(tokens, TOPK, device=DEVICE).softmax(1)


def main():
    print(f"{NOTICE}. bf16, topk {TOPK}, hidden {HIDDEN}.\n")
    options = {"options": {"coordinate_descent_tuning": True}} if ON_GPU else {"backend": "eager"}
    compiled = torch.compile(with_torch, dynamic=False, **options)
    candidates = {"opforge": with_opforge, "torch": with_torch, "torch.compile": compiled}
    print(opforge.benchmark(candidates, inputs, {"tokens": TOKENS}, reference="torch", name="moe_combine"))


if __name__ == "__main__":
    main()
