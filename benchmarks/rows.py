"""opforge.epilogue: add and RMSNorm against torch.compile and other libraries, and common chains by the floor."""

import random
from statistics import geometric_mean

import opforge
from benchmarks import harness
from benchmarks.harness import beside_the_floor, measure, rows_for, table, target
from opforge.manifest import loader
from opforge.profiler.bench import call_of
from opforge.profiler.results import Row
from opforge.runtime.device import open_device

PREFIX = "reduce_add_linear_combination_"
# NumPy takes seconds over each larger problem. A row's bits do not depend on how many there are.
MOST_VERIFIED_ELEMENTS = 1 << 22

# (m, n, partitions), and the best time that FlashInfer 0.7.8, vLLM 0.36 or a fused trial took on an H200.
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
CHAINS = (
    ("residual_rmsnorm_rowwise_bf16_f32_e4m3", {"m": 4096, "n": 4096}),
    ("residual_rmsnorm_rowwise_bf16_f32_e4m3", {"m": 4096, "n": 7168}),
    ("residual_rmsnorm_block128_bf16_f32_e4m3", {"m": 4096, "n": 4096}),
    ("residual_rmsnorm_block128_bf16_f32_e4m3", {"m": 4096, "n": 7168}),
    ("swiglu_epilogue_bf16_f32_bf16", {"m": 2048, "n": 28672}),
    ("swiglu_block128_bf16_f32_e4m3", {"m": 2048, "n": 28672}),
    ("swiglu_rowwise_bf16_f32_e4m3", {"m": 2048, "n": 28672}),
    ("swiglu_rowwise_bf16_f32_e4m3", {"m": 8192, "n": 8192}),
    ("epilogue_bf16_f32_bf16", {"m": 1024, "n": 7168, "partitions": 8, "combine": "gather"}),
    ("epilogue_bf16_f32_bf16", {"m": 4096, "n": 4096, "partitions": 2, "combine": "gather"}),
)


def _add_and_norm(m: int, n: int, partitions: int, peers: tuple[str, ...] = ()) -> list[Row]:
    name = f"{PREFIX}residual_rmsnorm_{'bf16' if partitions == 1 else 'f32'}_f32_bf16"
    return rows_for(name, {"m": m, "n": n, "partitions": partitions}, peers)


def _random_shapes() -> list[tuple[int, int, int]]:
    """Every fourth width is any number; the others are multiples of 64, as models' are."""
    rng = random.Random(harness.OPTIONS.seed)
    widths = [rng.randint(256, 12288) // step * step for step in (64, 64, 64, 1) * 5]
    return [(round(2 ** rng.uniform(0, 12)), n, rng.choice((1, 1, 2, 4, 7))) for n in widths]


def _measure_all(problems: list[list[Row]]) -> list[dict[str, Row]]:
    gpu, kernels = open_device(0), []
    for ours, *_ in problems:
        definition, call = call_of(ours)
        problem = definition.problem(**call)
        configuration = definition.choose(problem, gpu.target).configuration
        kernels += loader.plan_kernels(definition, configuration, definition.plan(configuration, problem, gpu.target))
    loader.load(gpu, kernels)
    harness.fill_torch_compile_cache(row for rows in problems for row in rows)
    sizes = [rows[0].arguments["m"] * rows[0].arguments["n"] * rows[0].arguments["partitions"] for rows in problems]
    return [measure(rows, True, size <= MOST_VERIFIED_ELEMENTS) for rows, size in zip(problems, sizes, strict=True)]


def against_torch_compile() -> None:
    shapes = [*ADD_AND_NORM, *_random_shapes()]
    results = _measure_all([_add_and_norm(*shape, ("torch_compile",)) for shape in shapes])
    ratios = [r["torch_compile"].microseconds / r["opforge"].microseconds for r in results]
    lines = [
        [*shape, r["torch_compile"].microseconds, *beside_the_floor(r["opforge"])]
        for shape, r in zip(shapes, results, strict=True)
    ]
    table(["m", "n", "partitions", "torch.compile", "opforge", "floor", "share"], lines)
    mean = geometric_mean(ratios[: len(ADD_AND_NORM)])
    target("add and RMSNorm at 1.7x torch.compile", f"{mean:.2f}x", mean >= 1.7)
    slower = {shape: f"{ratio:.2f}x" for shape, ratio in zip(shapes, ratios, strict=True) if ratio < 1}
    target("slower than torch.compile on no shape", str(slower or f"least {min(ratios):.2f}x"), not slower)


def against_libraries() -> None:
    name = f"{PREFIX}residual_rmsnorm_block128_bf16_f32_e4m3"
    jobs = {
        "bf16": (ADD_AND_NORM, [_add_and_norm(*shape) for shape in ADD_AND_NORM]),
        "FP8 blocks": (TO_FP8_BLOCKS, [rows_for(name, {"m": m, "n": n}) for m, n, _ in TO_FP8_BLOCKS]),
    }
    for label, (theirs, problems) in jobs.items():
        ours = dict(zip(theirs, (r["opforge"] for r in _measure_all(problems)), strict=True))
        lines = [[*shape, theirs[shape], *beside_the_floor(row), row.configuration] for shape, row in ours.items()]
        table(["m", "n", "partitions", "best other, on an H200", f"to {label}", "floor", "share", "in"], lines)
        if "H200" in open_device(0).target.name:
            slower = [shape for shape, row in ours.items() if row.microseconds > theirs[shape]]
            target(f"to {label}: no slower than the best other", f"slower at {slower or 'none'}", not slower)


def chains() -> None:
    rows = [r["opforge"] for r in _measure_all([rows_for(PREFIX + name, arguments) for name, arguments in CHAINS])]
    lines = [
        [name, *list(row.arguments.values())[:3], *beside_the_floor(row)]
        for (name, _), row in zip(CHAINS, rows, strict=True)
    ]
    table(["chain", "m", "n", "partitions", "opforge", "floor", "share"], lines)
    harness.reaches_the_floor("common chains from 64 MB", rows, 90)


def memory() -> None:
    import torch

    x = torch.randn(64, 32768, device="cuda").bfloat16()
    extra = harness.extra_device_bytes(
        lambda: opforge.epilogue(x, residual=x, norm="rms", out_dtype="e4m3", block="row")
    )
    target("no device memory beyond the outputs", f"{extra} bytes", extra == 0)


def sanitizer() -> None:
    from benchmarks.sanitize import sanitize

    names = "residual_rmsnorm_bf16_f32_bf16", "gelu_residual_layernorm_block64_each_f32_f32_e4m3"
    sanitize([PREFIX + name for name in names])


if __name__ == "__main__":
    parts = {
        "libraries": against_libraries,
        "chains": chains,
        "memory": memory,
        "torch_compile": against_torch_compile,
        "sanitizer": sanitizer,
    }
    harness.main(__doc__, parts)
