"""A Llama decode step with one opforge launch between each GEMM and the next, beside eager torch and torch.compile.

All three run under a CUDA graph, on the same weights and KV cache, with the same attention kernel. Their logits are
held against the plain model's in f32. Run: python examples/decode_step.py --model=8b --batch=1
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import llama
import torch
from decode_timing import Replay, in_turns, print_profile
from llama import Model
from timing import DEVICE, NOTICE, ON_GPU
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


def compiled_step(model: Model, setting: str) -> Callable[[], Tensor]:
    torch._dynamo.config.recompile_limit = 256  # Every shape and setting compiles the same two functions anew.
    compiled = partial(torch.compile, fullgraph=True, dynamic=False, options=COMPILE_SETTINGS[setting])
    return partial(llama.step, model, attend, compiled(llama.before_attention), compiled(llama.after_attention))


def triton_choices(model: Model) -> dict[str, list[Gemm]]:
    """For each of the step's GEMMs that has any."""
    weights = model.layers[0]._asdict() | {"head": model.head}
    choices = {name: split_k_choices(model.batch, *weights[name].shape) for name in Gemms._fields}
    return {name: found for name, found in choices.items() if found}


def tune(model: Model) -> tuple[Gemms, dict[str, dict[Gemm, float]]]:
    """Picks each GEMM in turn by the time of the whole step, since under pdl a kernel's cost depends on its neighbours.

    Also returns the step's time with each GEMM that was tried.
    """
    choices = triton_choices(model)
    gemms = Gemms(**{name: found[0] for name, found in choices.items()})
    trials: dict[str, dict[Gemm, float]] = {name: {} for name in Gemms._fields}
    first = Replay(partial(opforge_step, model, gemms))  # The trials borrow its memory, one at a time.

    def fastest(name: str, candidates: list[Gemm]) -> Gemms:
        steps = {gemm: partial(opforge_step, model, gemms._replace(**{name: gemm})) for gemm in candidates}
        replays = {gemm: Replay(step, first.graph.pool()) for gemm, step in steps.items()}
        times = in_turns(replays, rounds=3, repeats=2)
        trials[name] |= times
        return gemms._replace(**{name: min(times, key=times.__getitem__)})

    for name, found in choices.items():
        gemms = fastest(name, found)
        gemms = fastest(name, [*getattr(gemms, name).variations(), CUBLAS])
    return gemms, trials


def describe(gemm: Gemm) -> str:
    return "cuBLAS" if gemm is CUBLAS else str(gemm)


class Result(NamedTuple):
    microseconds: float
    error: float  # of the worst sequence's logits, relative to their norm
    is_right: bool


def compare(model: Model, replays: Mapping[str, Replay]) -> dict[str, Result]:
    """Logits are right if they are within twice the error that bf16 costs the plain model."""
    times = in_turns(replays, rounds=9 if ON_GPU else 1, repeats=7)
    exact = llama.step(model, dtype=torch.float32)

    def error(logits: Tensor) -> float:
        return ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()

    limit = 2 * error(llama.step(model))
    errors = {name: error(replay.logits) for name, replay in replays.items()}
    return {name: Result(times[name], errors[name], errors[name] <= limit) for name in replays}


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
    replays = {name: Replay(step) for name, step in steps.items()}
    results = compare(model, replays)
    print("\n| step | microseconds | error of the logits |\n|---|--:|--:|")
    for name, result in results.items():
        print(f"| {name} | {result.microseconds:.1f} | {result.error:.4f} |")
    if options.profile and ON_GPU:
        for name, replay in replays.items():
            print(f"\n{name}")
            print_profile(replay)
    if wrong := [name for name, result in results.items() if not result.is_right]:
        raise SystemExit(f"Wrong logits from: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
