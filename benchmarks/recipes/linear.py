"""A linear layer's forward and backward pass, with all its casts: the example's recipes, bf16 and torch.compile."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import torch
from fp8_layer import Current, Fp8Linear
from fp8_training import DEVICE, RECIPES
from torch import Tensor

from benchmarks import harness
from benchmarks.record import attempt, check, table, target
from opforge.manifest.loader import core_count


class Shape(NamedTuple):
    tokens: int
    inputs: int
    outputs: int

    def __str__(self) -> str:
        return " x ".join(map(str, self))

    def tensors(self) -> dict[str, tuple[int, int]]:
        tokens, inputs, outputs = self
        return {"input": (tokens, inputs), "weight": (outputs, inputs), "gradient": (tokens, outputs)}


SPEEDUPS = {Shape(2048, 4096, 4096): 1.10, Shape(8192, 4096, 14336): 1.03}
"""The targets for current scaling, over torch.compile under graphs."""
COMPILE_SETTINGS = {
    "torch.compile, default": {},
    "torch.compile, descent+pdl": {"coordinate_descent_tuning": True, "triton.enable_pdl": True},
}
COMPILED = "torch.compile's FP8"
"""The better of those."""
PASSES, TURNS = 12, 3
# Rounding to k fraction bits leaves a relative error of about 0.21 * 2^-k, so e5m2 times e4m3 has 0.059.
MOST_ERROR = 0.07


def torch_cast(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    limit = torch.finfo(dtype).max
    scale = limit / x.abs().amax().float().clamp(min=1e-12)
    out = (x.float() * scale).clamp(-limit, limit).to(dtype)
    return out, out.t().contiguous(), 1 / scale


class CompiledCurrent(Current):
    """The example's GEMMs, behind casts from torch.compile, which is free to write both ways round in one kernel."""

    def __init__(self, setting: str) -> None:
        torch._dynamo.config.recompile_limit = 256  # Every shape and setting compiles the same function anew.
        self.compiled = torch.compile(torch_cast, fullgraph=True, dynamic=False, options=COMPILE_SETTINGS[setting])

    def cast(self, x: Tensor, role: str, dbias: bool = False) -> tuple[Any, Any, None]:
        out, out_t, scale = self.compiled(x.detach(), torch.float8_e5m2 if role == "gradient" else torch.float8_e4m3fn)
        return (out, scale), (out_t, scale), None


def tune_in_turns(lock: Any) -> None:
    """Processes compile at once, but Inductor times each candidate with the GPU to itself, and caches the best."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    bench = CachingAutotuner.bench

    def bench_alone(*arguments: Any, **keywords: Any) -> Any:
        with lock:
            return bench(*arguments, **keywords)

    CachingAutotuner.bench = bench_alone


@torch.no_grad()
def compile_cast(setting: str, role: str, shape: tuple[int, int]) -> None:
    CompiledCurrent(setting).cast(torch.randn(shape, device=DEVICE, dtype=torch.bfloat16), role)


def fill_torch_compile_cache() -> None:
    jobs = [
        (setting, *each) for setting, shape in product(COMPILE_SETTINGS, SPEEDUPS) for each in shape.tensors().items()
    ]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(core_count(), len(jobs)), context, tune_in_turns, (context.Lock(),)) as pool:
        futures = [pool.submit(compile_cast, *job) for job in jobs]
        import_module("torch._inductor.compile_fx")  # It takes seconds, and this process has only to wait.
        for job, future in zip(jobs, futures, strict=True):
            with attempt(f"compiling {job}"):
                future.result()


def make_layer(name: str, weight: torch.nn.Parameter) -> torch.nn.Linear:
    outputs, inputs = weight.shape
    if name == "bf16":
        layer = torch.nn.Linear(inputs, outputs, bias=False, device="meta")
    elif name in RECIPES:
        layer = Fp8Linear(inputs, outputs, bias=False, device="meta", recipe=name)
    else:
        layer = Fp8Linear(inputs, outputs, bias=False, device="meta")
        layer.recipe = CompiledCurrent(name)
    layer.weight = weight
    return layer


def both_passes(layer: torch.nn.Linear, x: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), gradient)


def several_passes(layer: torch.nn.Linear, x: Tensor, gradient: Tensor) -> Tensor:
    """So that the start of a replay counts for little. One row shows that they ran."""
    for _ in range(PASSES - 1):
        both_passes(layer, x, gradient)
    return both_passes(layer, x, gradient)[0][0]


def as_a_model(layers: list[torch.nn.Linear], x: Tensor, gradient: Tensor) -> Tensor:
    """One backward call serves all the layers. For each, handing over to autograd's thread would outweigh the GEMMs."""
    inputs = [x.detach().requires_grad_() for _ in layers]
    outputs = [layer(own) for layer, own in zip(layers, inputs, strict=True)]
    torch.autograd.grad(outputs, [*inputs, *(layer.weight for layer in layers)], [gradient] * len(layers))
    return outputs[-1][0].detach()


def in_turns(
    candidates: dict[str, Callable[..., Tensor]], inputs: tuple[Tensor, ...], graphs: bool
) -> dict[str, float]:
    """Microseconds a pass. They take turns, so that a drifting clock favours none."""
    settings = {"cache": "warm", "use_cuda_graphs": graphs}
    turns = [harness.microseconds(candidates, lambda: inputs, **settings) for _ in range(TURNS)]
    return {name: median(turn[name] for turn in turns) / PASSES for name in candidates}


def relative_error(got: Tensor, expected: Tensor) -> float:
    return ((got.float() - expected.float()).norm() / expected.float().norm()).item()


def measure(shape: Shape) -> tuple[dict[str, float], dict[str, float]]:
    """Each layer's microseconds under graphs, and eagerly."""
    x, weight, gradient = (torch.randn(each, device=DEVICE, dtype=torch.bfloat16) for each in shape.tensors().values())
    x.requires_grad_()
    weight = torch.nn.Parameter(weight)
    expected = both_passes(make_layer("bf16", weight), x, gradient)
    errors, candidates, models = {}, {}, {}
    for name in ("bf16", *COMPILE_SETTINGS, *RECIPES):
        with attempt(f"{shape}: {name}"):
            layer = make_layer(name, weight)
            errors[name] = max(map(relative_error, both_passes(layer, x, gradient), expected))
            candidates[name] = partial(several_passes, layer)
            if name not in COMPILE_SETTINGS:
                models[name] = partial(
                    as_a_model, [make_layer(name, torch.nn.Parameter(weight)) for _ in range(PASSES)]
                )

    wrong = [name for name, error in errors.items() if not error < MOST_ERROR]
    check(f"{shape}: the output and gradients are bf16's, but for rounding", f"wrong in {wrong or 'none'}", not wrong)
    return in_turns(candidates, (x, gradient), True), in_turns(models, (x, gradient), False)


def speed() -> None:
    fill_torch_compile_cache()
    columns, lines = ["bf16", COMPILED, *RECIPES], []
    for shape, least in SPEEDUPS.items():
        in_graphs, eagerly = measure(shape)
        in_graphs[COMPILED] = min(in_graphs[setting] for setting in COMPILE_SETTINGS)
        for how, times in (("under graphs", in_graphs), ("eager", eagerly)):
            lines.append([str(shape), how, *(f"{times[name]:.0f}" if name in times else None for name in columns)])

        speedup = eagerly["bf16"] / eagerly["current"]
        target(f"{shape}: eagerly, current scaling is faster than bf16", f"{speedup:.3f}x", speedup > 1)
        speedup = in_graphs[COMPILED] / in_graphs["current"]
        claim = f"{shape}: under graphs, current scaling at {least:.2f}x torch.compile"
        target(claim, f"{speedup:.3f}x", speedup >= least)
    table(["tokens x inputs x outputs", "run", *columns], lines)
