"""A Llama decode step with one opforge launch between each GEMM and the next, beside eager torch and torch.compile.

All three run under a CUDA graph, on the same weights and KV cache, with the same attention kernel. Their logits are
held against the plain model's in f32. Run: python examples/decode_step.py --model=8b --batch=1
"""

import argparse
import math
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import llama
import torch
from decode_profile import print_profile
from llama import Model
from machine import DEVICE, NOTICE, ON_GPU
from torch import Tensor
from torch.nn import functional

import opforge

if ON_GPU:
    from decode_kernels import attend, split_k_choices
else:
    from llama import attend

# Inductor's options. At batch 1, coordinate descent also turns each GEMM into a reduction, which fuses with the rest.
COMPILE_SETTINGS = {
    "default": {},
    "pdl": {"triton.enable_pdl": True},
    "descent": {"coordinate_descent_tuning": True},
    "descent+pdl": {"coordinate_descent_tuning": True, "triton.enable_pdl": True},
    "max-autotune": {"max_autotune": True, "coordinate_descent_tuning": True},
    "max-autotune+pdl": {"max_autotune": True, "coordinate_descent_tuning": True, "triton.enable_pdl": True},
}

# From x and a weight: their product, (m, n), or its f32 partitions, (partitions, m, n).
Gemm = Callable[[Tensor, Tensor], Tensor]
Step = Callable[[], Tensor]
CUBLAS: Gemm = functional.linear


class Gemms(NamedTuple):
    qkv: Gemm = CUBLAS
    output: Gemm = CUBLAS
    gate_up: Gemm = CUBLAS
    down: Gemm = CUBLAS
    head: Gemm = CUBLAS


def finish(product: Tensor, **stages: Any) -> Any:
    """Adds up the partitions, if there are any, and runs the stages, all in one launch."""
    axis = 0 if product.ndim == 3 else None
    return opforge.epilogue(product, axis=axis, out_dtype=torch.bfloat16, **stages)


def summed(product: Tensor) -> Tensor:
    return finish(product).out if product.ndim == 3 else product


def norm_stage(weight: Tensor) -> dict[str, Any]:
    """No kernel writes a weight, so it may be fetched while the GEMM still runs."""
    return {"norm": "rms", "norm_weight": weight, "eps": llama.EPS, "constant": ("norm_weight",)}


def opforge_step(model: Model, gemms: Gemms) -> Tensor:
    norms = [layer.attention_norm for layer in model.layers] + [model.final_norm]
    residual = functional.embedding(model.tokens, model.embedding)
    x = finish(residual, **norm_stage(norms[0])).out
    for layer, cache, next_norm in zip(model.layers, model.caches, norms[1:], strict=True):
        attended = attend(summed(gemms.qkv(x, layer.qkv)), cache)
        added = finish(gemms.output(attended, layer.output), residual=residual, **norm_stage(layer.mlp_norm))
        gated = finish(gemms.gate_up(added.out, layer.gate_up), activation="swiglu")
        added = finish(gemms.down(gated.out, layer.down), residual=added.residual, **norm_stage(next_norm))
        x, residual = added.out, added.residual
    return summed(gemms.head(x, model.head))


def eager_step(model: Model) -> Tensor:
    return llama.step(model, attend)


def compiled_step(model: Model, setting: str) -> Step:
    torch._dynamo.config.recompile_limit = 256  # Every shape and setting compiles the same two functions anew.
    compiled = partial(torch.compile, fullgraph=True, dynamic=False, options=COMPILE_SETTINGS[setting])
    return partial(llama.step, model, attend, compiled(llama.before_attention), compiled(llama.after_attention))


def triton_choices(model: Model) -> dict[str, list[Gemm]]:
    """For each of the step's GEMMs that has any."""
    weights = model.layers[0]._asdict() | {"head": model.head}
    choices = {name: split_k_choices(model.batch, *weights[name].shape) for name in Gemms._fields}
    return {name: found for name, found in choices.items() if found}


def microseconds(steps: Mapping[str, Step], rounds: int = 1, duration_ms: float = 10) -> dict[str, float]:
    """The steps take turns, so that a drifting clock favours none. One that cannot run takes for ever."""
    # A step reads many times L2's size, so it finds L2 cold with no copies to rotate through.
    settings: dict[str, Any] = {"cache": "warm", "floor": False, "profiling_duration": duration_ms}
    rows = opforge.benchmark(steps, lambda turn: (), {"turn": range(rounds)}, **settings)
    times = {name: [row["runtime_ms"] or math.inf for row in rows if row["provider"] == name] for name in steps}
    return {name: 1e3 * median(taken) for name, taken in times.items()}


def tune(model: Model) -> tuple[Gemms, dict[str, dict[Gemm, float]]]:
    """Picks each GEMM in turn by the time of the whole step, since under pdl a kernel's cost depends on its neighbours.

    Also returns the step's time with each GEMM that was tried.
    """
    choices = triton_choices(model)
    gemms = Gemms(**{name: found[0] for name, found in choices.items()})
    trials: dict[str, dict[Gemm, float]] = {name: {} for name in Gemms._fields}

    def fastest(name: str, candidates: list[Gemm]) -> Gemms:
        steps = [partial(opforge_step, model, gemms._replace(**{name: gemm})) for gemm in candidates]
        timed = microseconds({str(number): step for number, step in enumerate(steps)}, duration_ms=2)
        times = dict(zip(candidates, timed.values(), strict=True))
        trials[name] |= times
        return gemms._replace(**{name: min(times, key=times.__getitem__)})

    for _ in range(2):  # The first picks were made beside neighbours that have changed since.
        for name, found in choices.items():
            gemms = fastest(name, [getattr(gemms, name), *found])
            if getattr(gemms, name) is not CUBLAS:
                gemms = fastest(name, [*getattr(gemms, name).variations(), CUBLAS])
    return gemms, trials


def describe(gemm: Gemm) -> str:
    return "cuBLAS" if gemm is CUBLAS else str(gemm)


class Result(NamedTuple):
    microseconds: float
    error: float  # of the worst sequence's logits, relative to their norm
    is_right: bool


def compare(model: Model, steps: Mapping[str, Step]) -> dict[str, Result]:
    """Logits are right if they are within twice the error that bf16 costs the plain model, eagerly and in a graph."""
    exact = llama.step(model, dtype=torch.float32)

    def error(logits: Tensor) -> float:
        return ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()

    plain = llama.step(model)
    allowed: dict[str, Any] = {"reference": lambda: exact, "rtol": 0, "atol": 2 * (plain - exact).abs().max().item()}
    checked = opforge.benchmark(steps, lambda: (), cache="warm", floor=False, **allowed)
    passed = {row["provider"] for row in checked if row["disposition"] == "passed"}
    if passed != steps.keys():
        print(checked)
    errors = {name: error(step()) for name, step in steps.items()}
    times = microseconds(steps, rounds=7 if ON_GPU else 1)
    limit = 2 * error(plain)
    return {name: Result(times[name], errors[name], name in passed and errors[name] <= limit) for name in steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=llama.SHAPES, default="8b" if ON_GPU else "tiny")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument(
        "--compile",
        nargs="*",
        choices=COMPILE_SETTINGS,
        default=["default", "descent+pdl"] if ON_GPU else [],
        help="the settings of torch.compile to time; each can take a minute or more to compile",
    )
    parser.add_argument("--profile", action="store_true", help="print the kernels of one layer, on a GPU")
    options = parser.parse_args()
    if options.batch < 1:
        parser.error(f"--batch must be at least 1, not {options.batch}")

    print(f"{NOTICE}. {llama.SHAPES[options.model]}, batch {options.batch}.\n")
    model = Model(llama.SHAPES[options.model], options.batch, DEVICE)
    gemms = tune(model)[0] if ON_GPU else Gemms()
    for name, gemm in gemms._asdict().items():
        print(f"{name}: {describe(gemm) if ON_GPU else 'torch'}")

    steps = {"eager torch": partial(eager_step, model)}
    steps |= {f"torch.compile, {setting}": compiled_step(model, setting) for setting in options.compile}
    steps["opforge"] = partial(opforge_step, model, gemms)
    results = compare(model, steps)
    print("\n| step | microseconds | error of the logits |\n|---|--:|--:|")
    for name, result in results.items():
        print(f"| {name} | {result.microseconds:.1f} | {result.error:.4f} |")
    if options.profile and ON_GPU:
        for name, step in steps.items():
            print(f"\n{name}")
            print_profile(step)
    if wrong := [name for name, result in results.items() if not result.is_right]:
        raise SystemExit(f"Wrong logits from: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
