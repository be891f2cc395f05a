"""opforge.epilogue: add and RMSNorm against torch.compile and other libraries, and common chains by the floor."""

import math
from collections.abc import Callable
from functools import partial
from random import Random
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

import opforge
from benchmarks import harness, inductor
from benchmarks.ahead import Job, compiles_ahead
from benchmarks.command.cli import main
from benchmarks.harness import rows_for, shape_text
from benchmarks.record import OPTIONS, note, print_table, table, target
from benchmarks.sanitize import sanitize
from opforge.profiler.results import Row

Shape = tuple[int, int, int]
EXTENTS = ("m", "n", "partitions")
PREFIX = "reduce_add_linear_combination_"
# NumPy takes seconds over each larger problem. A row's bits do not depend on how many there are.
MOST_VERIFIED_ELEMENTS = 1 << 22

# The best time that FlashInfer 0.7.8, vLLM 0.36 or a fused trial took on an H200.
ADD_AND_NORM = {
    (1, 4096, 1): 1.43,
    (16, 4096, 1): 2.27,
    (128, 7168, 1): 3.55,
    (1024, 4096, 1): 9.35,
    (8192, 7168, 1): 115.6,
    (32768, 2048, 1): 128.8,
    (1, 4096, 8): 2.22,
    (16, 4096, 8): 2.71,
    (64, 4096, 4): 3.19,
    (1, 7168, 16): 2.84,
    (16, 7168, 16): 4.59,
    (256, 4096, 4): 8.42,
}
TO_FP8_BLOCKS = dict(zip(ADD_AND_NORM, (1.47, 2.08, 4.09, 11.41, 134.4, 150.2), strict=False))
OUTPUTS = {"bf16": ADD_AND_NORM, "FP8 blocks": TO_FP8_BLOCKS}


class Chain(NamedTuple):
    label: str
    operation: str
    shape: Shape
    combine: str | None = None

    def rows(self) -> list[Row]:
        return rows_for(PREFIX + self.operation, dict(zip(EXTENTS, self.shape, strict=True), combine=self.combine))


CHAINS = (
    Chain("add, RMSNorm, FP8 by row", "residual_rmsnorm_rowwise_bf16_f32_e4m3", (4096, 4096, 1)),
    Chain("add, RMSNorm, FP8 by row", "residual_rmsnorm_rowwise_bf16_f32_e4m3", (4096, 7168, 1)),
    Chain("add, RMSNorm, FP8 by block", "residual_rmsnorm_block128_bf16_f32_e4m3", (4096, 4096, 1)),
    Chain("add, RMSNorm, FP8 by block", "residual_rmsnorm_block128_bf16_f32_e4m3", (4096, 7168, 1)),
    Chain("swiglu to bf16", "swiglu_epilogue_bf16_f32_bf16", (2048, 28672, 1)),
    Chain("swiglu to FP8 by block", "swiglu_block128_bf16_f32_e4m3", (2048, 28672, 1)),
    Chain("swiglu to FP8 by row", "swiglu_rowwise_bf16_f32_e4m3", (2048, 28672, 1)),
    Chain("swiglu to FP8 by row", "swiglu_rowwise_bf16_f32_e4m3", (8192, 8192, 1)),
    Chain("the experts' gather", "epilogue_bf16_f32_bf16", (1024, 7168, 8), "gather"),
    Chain("the experts' gather", "epilogue_bf16_f32_bf16", (4096, 4096, 2), "gather"),
)


def _add_and_norm(m: int, n: int, partitions: int) -> list[Row]:
    name = f"{PREFIX}residual_rmsnorm_{'bf16' if partitions == 1 else 'f32'}_f32_bf16"
    return rows_for(name, {"m": m, "n": n, "partitions": partitions}, ["torch_compile"])


def _random_shapes() -> list[Shape]:
    """Every fourth width is any number; the others are multiples of 64, as models' are."""
    rng = Random(OPTIONS.seed)
    widths = [rng.randint(256, 12288) // step * step for step in (64, 64, 64, 1) * 5]
    return [(round(2 ** rng.uniform(0, 12)), n, rng.choice((1, 1, 2, 4, 7))) for n in widths]


@compiles_ahead(lambda: inductor.jobs(_add_and_norm(*shape) for shape in ADD_AND_NORM))
def torch_compile() -> None:
    ratios = _against_torch_compile(list(ADD_AND_NORM), show=table)
    mean = geometric_mean(ratios)
    note(f"The geometric mean is {mean:.1f}x torch.compile.")
    target("add and RMSNorm at 1.7x torch.compile", f"{mean:.2f}x", mean >= 1.7)


@compiles_ahead(lambda: inductor.jobs(_add_and_norm(*shape) for shape in _random_shapes()))
def random() -> None:
    ratios = _against_torch_compile(_random_shapes(), show=print_table)
    note(f"On {len(ratios)} random shapes, it is {min(ratios):.2f}x torch.compile at worst.")


def _against_torch_compile(shapes: list[Shape], show: Callable[..., Any]) -> list[float]:
    lines, ratios = [], []
    for shape in shapes:
        result = inductor.measure(_add_and_norm(*shape), floor=True, verify=math.prod(shape) <= MOST_VERIFIED_ELEMENTS)
        theirs, ours = result["torch_compile"], result["opforge"]
        lines.append([*shape, theirs.microseconds, ours.microseconds, harness.floor_of(ours)])
        ratio = theirs.microseconds / ours.microseconds
        ratios.append(ratio)
        target(f"{shape_text(shape)}: no slower than torch.compile", f"{ratio:.2f}x", ratio >= 1)
    show([*EXTENTS, "torch.compile", "opforge", "floor"], lines)
    return ratios


def _as_a_model_calls_it(m: int, n: int, partitions: int, to_fp8: bool) -> float:
    """The residual is updated in place, as the other kernels do it, and the weight is declared constant."""

    def inputs() -> tuple[torch.Tensor, ...]:
        residual = torch.randn(m, n, device="cuda", dtype=torch.bfloat16)
        return torch.randn_like(residual) if partitions == 1 else torch.randn(partitions, m, n, device="cuda"), residual

    weight = torch.randn(n, device="cuda", dtype=torch.bfloat16)
    stages = {
        "axis": None if partitions == 1 else 0,
        "norm": "rms",
        "norm_weight": weight,
        "constant": ("norm_weight",),
    }
    stages |= {"out_dtype": "e4m3", "block": (1, 128)} if to_fp8 else {}

    def run(x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return opforge.epilogue(x, residual=residual, residual_out=residual, **stages).out

    return harness.microseconds({"opforge": run}, inputs)["opforge"]


def _library_jobs() -> list[Job]:
    return [
        partial(_as_a_model_calls_it, *shape, to_fp8=others is TO_FP8_BLOCKS)
        for others in OUTPUTS.values()
        for shape in others
    ]


@compiles_ahead(_library_jobs)
def libraries() -> None:
    lines: dict[Shape, list[Any]] = {shape: [*shape] for shape in ADD_AND_NORM}
    for output, others in OUTPUTS.items():
        for shape, line in lines.items():
            if shape not in others:
                line += [None, None]
                continue
            ours, theirs = _as_a_model_calls_it(*shape, to_fp8=others is TO_FP8_BLOCKS), others[shape]
            line += [str(theirs), ours]
            if harness.is_on_h200():
                claim = f"{shape_text(shape)} to {output}: no slower than the best other"
                target(claim, f"{ours:.2f} us against {theirs}", ours <= theirs)
    table([*EXTENTS, "other, H200", "opforge", "other, H200, to FP8 blocks", "opforge"], lines.values())


@compiles_ahead(lambda: harness.jobs(chain.rows() for chain in CHAINS))
def chains() -> None:
    rows = [harness.measure(chain.rows(), floor=True, verify=False)["opforge"] for chain in CHAINS]
    lines = [[c.label, *c.shape, *harness.beside_the_floor(row)] for c, row in zip(CHAINS, rows, strict=True)]
    table(["chain", *EXTENTS, "opforge", "floor", "share"], lines)
    harness.reaches_the_floor("common chains from 64 MB", rows, 90)


def memory() -> None:
    x = torch.randn(64, 32768, device="cuda").bfloat16()
    extra = harness.extra_device_bytes(
        lambda: opforge.epilogue(x, residual=x, norm="rms", out_dtype="e4m3", block="row")
    )
    target("no device memory beyond the outputs", f"{extra} bytes", extra == 0)


def sanitizer() -> None:
    names = "residual_rmsnorm_bf16_f32_bf16", "gelu_residual_layernorm_block64_each_f32_f32_e4m3"
    sanitize([PREFIX + name for name in names])


if __name__ == "__main__":
    main("rows")
