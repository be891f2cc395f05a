"""Split-K's fused epilogues: activations, the experts' combine, and a whole GEMM."""

from functools import partial
from statistics import geometric_mean
from typing import Any

import split_k_gemm
import torch

import opforge
from benchmarks import harness, inductor
from benchmarks.ahead import compiles_ahead
from benchmarks.command.cli import main
from benchmarks.harness import rows_for
from benchmarks.record import note, table, target
from benchmarks.sanitize import sanitize
from benchmarks.shapes import SUITE
from benchmarks.split_k import EXTENTS, PLAIN
from opforge.profiler.results import Row

ACTIVATIONS = ("gelu", "silu")
TOKENS = (1, 64, 8192)


def _fused_problems(activation: str) -> list[list[Row]]:
    return [rows_for(f"{PLAIN}{activation}_f32_f32_f16", shape | {"bias": "n"}, ["torch_compile"]) for shape in SUITE]


@compiles_ahead(lambda: inductor.jobs(rows for activation in ACTIVATIONS for rows in _fused_problems(activation)))
def activations() -> None:
    plain = [harness.measure(rows_for(f"{PLAIN}f32_f32_f16", shape))["opforge"].microseconds for shape in SUITE]
    columns = {"plain": plain}
    for activation in ACTIVATIONS:
        results = [inductor.measure(rows) for rows in _fused_problems(activation)]
        columns[activation] = [result["opforge"].microseconds for result in results]
        columns[f"{activation}, torch.compile"] = [result["torch_compile"].microseconds for result in results]
    lines = [[*shape.values(), *times] for shape, *times in zip(SUITE, *columns.values(), strict=True)]
    table([*EXTENTS, *columns], lines)

    # Its tuner often misses on a shape that it gets right with the other activation, which costs about the same.
    theirs = [min(times) for times in zip(*(columns[f"{a}, torch.compile"] for a in ACTIVATIONS), strict=True)]
    sentences = []
    for activation in ACTIVATIONS:
        kept, gain = (
            geometric_mean(other / own for other, own in zip(others, columns[activation], strict=True))
            for others in (plain, theirs)
        )
        target(f"bias and {activation} keep 0.95x the plain speed", f"{kept:.3f}x", kept >= 0.95)
        target(f"bias and {activation} at 1.5x torch.compile", f"{gain:.2f}x", gain >= 1.5)
        sentences.append(f"With {activation} it keeps {kept:.2f}x the plain speed, and is {gain:.2f}x torch.compile.")
    note(" ".join(sentences))


def _combine_problems() -> list[list[Row]]:
    experts = {"n": 6144, "partitions": 8, "weights": "mk"}
    return [rows_for(f"{PLAIN}bf16_f32_bf16", {"m": m, **experts}, ["torch", "torch_compile"]) for m in TOKENS]


@compiles_ahead(lambda: inductor.jobs(_combine_problems()))
def combine() -> None:
    results = [inductor.measure(rows, floor=True) for rows in _combine_problems()]
    lines = []
    for tokens, result in zip(TOKENS, results, strict=True):
        ours, eager, compiled = (result[name].microseconds for name in ("opforge", "torch", "torch_compile"))
        lines.append([tokens, ours, eager, compiled, harness.floor_of(result["opforge"])])
        claim = f"the combine is no slower than torch.compile at {tokens} tokens"
        target(claim, f"{ours:.2f} us against {compiled:.2f}", ours <= compiled)
    table(["tokens", "opforge", "torch", "torch.compile", "floor"], lines)
    harness.reaches_the_floor(f"the combine at {TOKENS[-1]} tokens", [results[-1]["opforge"]], 90)


@compiles_ahead(lambda: [partial(_gemm_line, *shape) for shape in split_k_gemm.SHAPES])
def gemm() -> None:
    heading = ["m x n x k", "partitions", "bmm alone", "+ opforge", "+ opforge, no pdl", "+ torch", "cuBLAS"]
    table(heading, [_gemm_line(*shape) for shape in split_k_gemm.SHAPES])


def _gemm_line(m: int, n: int, k: int) -> list[Any]:
    """opforge and torch each have the partition count that suits them best."""
    problem = {"m": m, "n": n, "k": k}
    ours = split_k_gemm.best_count(split_k_gemm.with_opforge, problem)
    theirs = split_k_gemm.best_count(split_k_gemm.with_torch, problem)
    producer = {"bmm": lambda a, b, bias: split_k_gemm.partial_products(a, b, ours)}
    whole = {
        "opforge": partial(split_k_gemm.with_opforge, partitions=ours),
        "no pdl": partial(split_k_gemm.with_opforge, partitions=ours, pdl=False),
        "torch": partial(split_k_gemm.with_torch, partitions=theirs),
        "cuBLAS": split_k_gemm.with_cublas,
    }
    times = harness.microseconds(producer, split_k_gemm.inputs, problem)
    # cuBLAS may split too, and round its partitions to bf16.
    times |= harness.microseconds(whole, split_k_gemm.inputs, problem, reference=split_k_gemm.exact, atol=0.03)
    return [harness.shape_text((m, n, k)), ours, *times.values()]


def memory() -> None:
    w, bias = torch.randn(8, 2048, 4096, device="cuda"), torch.randn(4096, device="cuda")
    extra = harness.extra_device_bytes(lambda: opforge.split_k_reduce(w, bias=bias, activation="gelu", out_dtype="f16"))
    target("no device memory beyond the output", f"{extra} bytes", extra == 0)


def sanitizer() -> None:
    sanitize([PLAIN + name for name in ("swiglu_bf16_f32_e4m3", "gelu_f32_f32_f16")])


if __name__ == "__main__":
    main("epilogues")
