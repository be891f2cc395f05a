"""The last step of a mixture-of-experts layer: each token's expert outputs, weighted and summed.

Run: python examples/moe_combine.py
"""

import torch
from timing import DEVICE, NOTICE, ON_GPU, microseconds

import opforge

TOPK, HIDDEN, TOKENS = (8, 6144, (1, 64, 8192)) if ON_GPU else (8, 64, (1, 4))


def with_opforge(experts, weights):
    return opforge.split_k_reduce(experts, axis=1, weights=weights)


def with_torch(experts, weights):
    return (experts * weights[..., None]).sum(1).to(experts.dtype)


def main():
    print(f"{NOTICE}. bf16, topk {TOPK}, hidden {HIDDEN}; microseconds.\n")
    print("| tokens | opforge | torch | torch.compile |\n|--:|--:|--:|--:|")
    options = {"coordinate_descent_tuning": True}
    compiled = torch.compile(with_torch, dynamic=False, **({"options": options} if ON_GPU else {"backend": "eager"}))
    torch.manual_seed(0)
    for tokens in TOKENS:
        experts = torch.randn(tokens, TOPK, HIDDEN, device=DEVICE, dtype=torch.bfloat16)
        weights = torch.randn(tokens, TOPK, device=DEVICE).softmax(1)
        torch.testing.assert_close(with_opforge(experts, weights), with_torch(experts, weights))
        times = [microseconds(function, experts, weights) for function in (with_opforge, with_torch, compiled)]
        print(f"| {tokens} | {' | '.join(f'{t:.2f}' for t in times)} |")


if __name__ == "__main__":
    main()
