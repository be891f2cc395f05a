"""Trains a byte-level transformer on Python's standard library: in bf16, then with each FP8 recipe of fp8_layer.py.

Every run starts from the same weights and sees the same batches, so the losses differ by the arithmetic alone.
"""

import argparse
import math
import sysconfig
import time
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fp8_layer import Fp8Linear
from torch import nn

CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
ON_GPU = CAPABILITY >= (8, 9)
DEVICE = "cuda" if ON_GPU else "cpu"
RECIPES = ("current", "row", "blockwise") if CAPABILITY == (9, 0) else ("current", "row")

WIDTH, LAYERS, HEADS = (1024, 4, 16) if ON_GPU else (32, 1, 2)
BATCH, CONTEXT = (128, 128) if ON_GPU else (4, 16)
STEPS = 300 if ON_GPU else 20
# Well short of instability, where any rounding would send a run its own way and the losses would differ by chance.
LEARNING_RATE = 0.4 / WIDTH
HELD_OUT_BATCHES = 16 if ON_GPU else 4


class Block(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.qkv = linear(WIDTH, 3 * WIDTH)
        self.projection = linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH, eps=1e-6), linear(WIDTH, 4 * WIDTH), nn.GELU(), linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """`linear` makes the blocks' layers. The head stays in bf16, as is usual."""

    def __init__(self, linear):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block(linear) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH, eps=1e-6), nn.Linear(WIDTH, 256))

    def forward(self, windows):
        """The loss in predicting each byte of the windows from those before it, in nats."""
        logits = self.head(self.blocks(self.embedding(windows[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


@cache
def texts():
    """The bytes to train on, and those of every tenth module, which are held out."""
    modules = [path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    held_out = modules[::10]
    del modules[::10]
    return [torch.frombuffer(bytearray().join(part), dtype=torch.uint8).to(DEVICE) for part in (modules, held_out)]


def batches(text, count):
    """Windows at random places, which are the same on every call."""
    starts = torch.randint(len(text) - CONTEXT, (count, BATCH, 1), generator=torch.Generator().manual_seed(0))
    return text[starts.to(DEVICE) + torch.arange(CONTEXT + 1, device=DEVICE)]


def learning_rate(step, steps):
    """It rises for the first tenth of the run, and falls as a cosine."""
    warmup = min(1, 10 * (step + 1) / steps)
    return LEARNING_RATE * warmup * (1 + math.cos(math.pi * step / steps)) / 2


def clock():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Run(NamedTuple):
    loss: float
    step_milliseconds: float


def train(recipe, steps=STEPS):
    """`recipe` is "bf16" or one of RECIPES. The model is in bf16, and the optimiser keeps its weights in f32."""
    training, held_out = texts()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = Transformer(nn.Linear if recipe == "bf16" else partial(Fp8Linear, recipe=recipe)).bfloat16()
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    optimiser = torch.optim.AdamW(masters, betas=(0.9, 0.95), fused=True)

    untimed = steps // 10  # The first steps compile the kernels.
    for step, windows in enumerate(batches(training, steps)):
        if step == untimed:
            start = clock()
        for master, gradient in zip(masters, torch.autograd.grad(model(windows.long()), weights), strict=True):
            master.grad = gradient.float()
        nn.utils.clip_grad_norm_(masters, 1.0)
        optimiser.param_groups[0]["lr"] = learning_rate(step, steps)
        optimiser.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.detach().copy_(master)
    step_seconds = (clock() - start) / (steps - untimed)

    with torch.no_grad():
        losses = [model(windows.long()) for windows in batches(held_out, HELD_OUT_BATCHES)]
    return Run(torch.stack(losses).mean().item(), step_seconds * 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help="how many each run takes; %(default)s by default")
    steps = parser.parse_args().steps
    if steps < 10:
        parser.error("--steps must be 10 or more")
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU with FP8 GEMMs: a tiny model, whose times mean nothing")
    if "blockwise" not in RECIPES:
        print("The blockwise recipe is left out, since torch has its GEMMs for sm_90 alone.")

    print("| recipe | held-out loss | of bf16's | ms a step |\n|---|--:|--:|--:|")
    runs = {}
    for recipe in ("bf16", *RECIPES):
        run = runs[recipe] = train(recipe, steps)
        share = run.loss / runs["bf16"].loss
        print(f"| {recipe} | {run.loss:.4f} | {share:.4f} | {run.step_milliseconds:.2f} |", flush=True)
    assert runs["bf16"].loss < 0.8 * math.log(256), "the model has learnt little more than a uniform guess"
    assert all(abs(run.loss / runs["bf16"].loss - 1) < 0.05 for run in runs.values()), "a recipe strays from bf16"


if __name__ == "__main__":
    main()
