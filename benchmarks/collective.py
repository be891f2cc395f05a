"""Collectives on a local team. The ranks share one GPU, so these figures say nothing of NVLink."""

from collections.abc import Callable
from functools import partial
from typing import Any

import opforge
from benchmarks import harness
from benchmarks.harness import measure, rows_for, table, target
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.runtime.device import open_device

RANKS = 8
ALLREDUCE = "tile_sum_allreduce_bf16"
EPILOGUE = "tile_allreduce_residual_rmsnorm_bf16_f32_bf16"
SMALL, LARGE = 16 << 10, 64 << 20
GEMMS = [(1, 4096, 8), (16, 4096, 8), (16, 7168, 16), (64, 4096, 4), (512, 4096, 3)]
ROWS = [(m, n) for n in (4096, 8192) for m in (1, 3, 8, 16, 64, 256)] + [(1, 7168), (32, 7168), (2048, 4096)]


def speed() -> None:
    print(f"\n{RANKS} ranks share one GPU, and are one launch.")
    lines = []
    for name, sizes in (
        (ALLREDUCE, (SMALL, 64 << 10, 256 << 10, 4 << 20, LARGE)),
        ("tile_sum_reduce_bf16", (SMALL, 4 << 20)),
        ("tile_allgather_bf16", (SMALL, 4 << 20)),
    ):
        for nbytes in sizes:
            row = measure(rows_for(name, {"ranks": RANKS, "m": nbytes // 8192, "n": 4096}), floor=True)["opforge"]
            lines.append([name, nbytes >> 10, row.configuration, *harness.beside_the_floor(row)])
            if (name, nbytes) == (ALLREDUCE, SMALL):
                target("a 16 KB all-reduce in under 10 us", f"{row.microseconds:.2f} us", row.microseconds < 10)
            if (name, nbytes) == (ALLREDUCE, LARGE):
                # Each byte is read and written three times: into the buffer, across the ranks, and out again.
                moved = 3 * RANKS * nbytes
                share = 100 * harness.floor_microseconds(moved, moved) / row.microseconds
                target("64 MB a rank at 70% of the floor for the bytes moved", f"{share:.1f}%", share >= 70)
    table(["operation", "KiB a rank", "configuration", "opforge", "floor for x and out alone", "of that"], lines)


def fused() -> None:
    with opforge.Team.local(RANKS) as team:
        lines = [[*shape, *_fused_and_apart(team, *shape)] for shape in GEMMS]
    table(["m", "n", "partitions", "split-K, then all-reduce", "fused"], lines)
    least = min(apart / together for *_, apart, together in lines)
    target("the fused form is faster than its two parts", f"least {least:.2f}x", least > 1)


def _fused_and_apart(team: opforge.Team, m: int, n: int, partitions: int) -> list[float]:
    import torch

    timer, nbytes = harness.bench(False).timer, 4 * RANKS * m * n * (partitions + 1)
    copies = timer.copies(nbytes)
    workspaces = torch.randn(copies, RANKS, partitions, m, n, device="cuda")
    outs = torch.empty(2, copies, RANKS, m, n, device="cuda")

    def apart(order: list[int], stream: int) -> None:
        for copy in order:
            sums = opforge.split_k_reduce(workspaces[copy], axis=1, out=outs[0, copy], stream=stream)
            team.allreduce(sums, out=sums, stream=stream)

    def together(order: list[int], stream: int) -> None:
        for copy in order:
            team.split_k_reduce(workspaces[copy], out=outs[1, copy], stream=stream)

    torch.cuda.synchronize()
    times = [timer.time(run, copies, nbytes, True).runtime_ms * 1e3 for run in (apart, together)]
    team.synchronize()
    if not torch.equal(*outs):
        target(f"the two agree at {m} x {n}", "they differ", False)
    return times


def epilogue() -> None:
    calls = [(dtype, m, n) for dtype in ("bf16", "f32") for m, n in ROWS]
    _compile_epilogues(calls)
    lines = []
    for call in calls:
        try:
            lines.append([*call, *_epilogue_times(*call)])
        except opforge.OpforgeError as error:
            target(f"team.epilogue runs at {call}", str(error)[:300], False)
    table(["x", "m", "n", "all-reduce, then epilogue", "fused", "default", "best", "configuration", "others"], lines)
    for claim, listed in (
        ("is faster than its two parts, up to 256 rows", [line for line in lines if line[1] <= 256]),
        ("is no slower than they are, on more", [line for line in lines if line[1] > 256]),
    ):
        least = min((apart / together for _, _, _, apart, together, *_ in listed), default=0)
        target(f"team.epilogue {claim}", f"least {least:.2f}x", least > 1)


def _candidates(dtype: str, m: int, n: int) -> tuple[Any, Any, list[Any]]:
    """The definition and the problem; the default, and the other configurations that have the same tile."""
    definition: Any = definition_of(opforge.get(f"tile_allreduce_residual_rmsnorm_{dtype}_f32_bf16"))
    problem = definition.problem(**definition.example(RANKS, m, n))
    default = definition.choose(problem, open_device(0).target).configuration
    alike = [c for c in definition.configurations if c != default and c.tiling.columns == default.tiling.columns]
    able = [c for c in alike if not definition.refusal(c, problem) and (m <= 32 or (c.two_shot and not c.eager))]
    return definition, problem, [default, *able]


def _compile_epilogues(calls: list[tuple[str, int, int]]) -> None:
    """All at once, so that every core takes some."""
    device, kernels = open_device(0), []
    for definition, problem, configurations in (_candidates(*call) for call in calls):
        for each in configurations:
            kernels += loader.plan_kernels(definition, each, definition.plan(each, problem, device.target))
    loader.load(device, list(dict.fromkeys(kernels)))


def _epilogue_times(dtype: str, m: int, n: int) -> list[Any]:
    import torch

    element = {"bf16": torch.bfloat16, "f32": torch.float32}[dtype]
    timer, nbytes = harness.bench(False).timer, RANKS * m * n * (element.itemsize + 6)
    copies = timer.copies(nbytes)
    x = torch.randn(copies, RANKS, m, n, device="cuda", dtype=element)
    residual = torch.randn_like(x, dtype=torch.bfloat16)
    out, residual_out = torch.empty_like(residual), torch.empty_like(residual)
    sums = torch.empty_like(x[0])  # One for all copies, so that it stays in L2, as a model's would.
    norm: dict[str, Any] = {"norm": "rms", "norm_weight": residual[0, 0, 0].clone(), "constant": ("norm_weight",)}
    arrays = [{"residual": residual[c], "residual_out": residual_out[c], "out": out[c], **norm} for c in range(copies)]
    expected = opforge.epilogue(x[0], axis=0, residual=residual[0, -1], **norm).out

    def apart(order: list[int], stream: int) -> None:
        for copy in order:
            opforge.epilogue(team.allreduce(x[copy], out=sums, stream=stream), **arrays[copy], stream=stream)

    def together(config: str, order: list[int], stream: int) -> None:
        for copy in order:
            team.epilogue(x[copy], **arrays[copy], config=config, stream=stream)

    def microseconds(run: Callable[..., None]) -> float:
        torch.cuda.synchronize()
        return timer.time(run, copies, nbytes, True).runtime_ms * 1e3

    times = {}
    with opforge.Team.local(RANKS, timeout=2) as team:
        apart([0], torch.cuda.current_stream().cuda_stream)  # Compiles, before any capture.
        chain = microseconds(apart)
        for config in map(str, _candidates(dtype, m, n)[-1]):
            out[0].zero_()
            team.epilogue(x[0], **arrays[0], config=config)
            team.synchronize()
            if not torch.equal(out[0, -1], expected):
                target(f"{config} is right at {dtype} {m} x {n}", "it differs", False)
            times[config] = microseconds(partial(together, config))
    default, best = next(iter(times)), min(times, key=times.__getitem__)
    others = ", ".join(f"{config} {time:.2f}" for config, time in times.items() if config not in (default, best))
    return [chain, times[default], default, times[best], best, others]


def memory() -> None:
    import torch

    x = torch.ones(RANKS, LARGE // 4, device="cuda")
    opforge.Team.local(RANKS).close()  # The first host mapping costs the driver some memory of its own.
    before = harness.free_device_bytes()
    with opforge.Team.local(RANKS) as team:
        held = (before - harness.free_device_bytes()) / RANKS / 2**20
        extra = harness.extra_device_bytes(lambda: team.allreduce(x))
    target("a team holds 11 MiB a rank", f"{held:.2f} MiB", held <= 11.25)
    target("a call of 64 MB a rank takes no more", f"{extra} bytes", extra == 0)


def sanitizer() -> None:
    from benchmarks.sanitize import sanitize

    sanitize([ALLREDUCE, "tile_allgather_f32", "tile_split_k_allreduce_f32_f32_bf16", EPILOGUE], ["memcheck"])


if __name__ == "__main__":
    harness.main(
        __doc__, {"speed": speed, "fused": fused, "epilogue": epilogue, "memory": memory, "sanitizer": sanitizer}
    )
