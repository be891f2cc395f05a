"""Collectives on a local team. The ranks share one GPU, so these figures say nothing of NVLink."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import opforge
from benchmarks import harness
from benchmarks.ahead import compiles_ahead
from benchmarks.command.cli import main
from benchmarks.harness import rows_for
from benchmarks.record import note, print_table, table, target
from benchmarks.sanitize import sanitize
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.results import Row
from opforge.runtime.device import open_device

RANKS = 8
ALLREDUCE = "tile_sum_allreduce_bf16"
EPILOGUE = "tile_allreduce_residual_rmsnorm_bf16_f32_bf16"
SMALL, MEDIUM, LARGE = 16 << 10, 256 << 10, 64 << 20
BYTES_A_RANK = {
    ALLREDUCE: (SMALL, 64 << 10, MEDIUM, 4 << 20, LARGE),
    "tile_sum_reduce_bf16": (SMALL, 4 << 20),
    "tile_allgather_bf16": (SMALL, 4 << 20),
}
MOST_MICROSECONDS_IN_HEAP = {MEDIUM: 6.5, LARGE: 350}
COLUMNS = ["KiB a rank", "configuration", "opforge", "floor for x and out alone", "of that"]
DTYPES = ("bf16", "f32")
GEMMS = [(1, 4096, 8), (16, 4096, 8), (16, 7168, 16), (64, 4096, 4), (512, 4096, 3)]
ROWS = [(m, n) for n in (4096, 8192) for m in (1, 3, 8, 16, 256)] + [(1, 7168), (32, 7168), (2048, 4096)]


def _rows(name: str, nbytes: int, **flags: str) -> list[Row]:
    return rows_for(name, {"ranks": RANKS, "m": nbytes // 8192, "n": 4096, **flags})


def _plain_problems() -> dict[tuple[str, int], list[Row]]:
    return {(name, nbytes): _rows(name, nbytes) for name, sizes in BYTES_A_RANK.items() for nbytes in sizes}


def _heap_problems() -> dict[tuple[str, int], list[Row]]:
    sizes = BYTES_A_RANK[ALLREDUCE]
    return {(held, nbytes): _rows(ALLREDUCE, nbytes, heap=held) for held in ("both", "x") for nbytes in sizes}


def _tabulate(title: str, problems: dict[tuple[str, int], list[Row]]) -> dict[tuple[str, int], float]:
    ours = {case: harness.measure(rows, floor=True)["opforge"] for case, rows in problems.items()}
    lines = [
        [label, nbytes >> 10, row.configuration, *harness.beside_the_floor(row)]
        for (label, nbytes), row in ours.items()
    ]
    table([title, *COLUMNS], lines)
    return {case: row.microseconds for case, row in ours.items()}


@compiles_ahead(lambda: harness.jobs(_plain_problems().values()))
def speed() -> None:
    times = _tabulate("operation", _plain_problems())
    target("a 16 KB all-reduce in under 10 us", f"{times[ALLREDUCE, SMALL]:.2f} us", times[ALLREDUCE, SMALL] < 10)
    # Each byte is read and written three times: into the buffer, across the ranks, and out again.
    moved = 3 * RANKS * LARGE
    share = 100 * harness.floor_microseconds(moved, moved) / times[ALLREDUCE, LARGE]
    note(f"At 64 MiB a rank, the all-reduce runs at {share:.0f}% of the floor for the bytes that it moves.")
    target("64 MiB a rank at 70% of the floor for the bytes moved", f"{share:.1f}%", share >= 70)


@compiles_ahead(lambda: harness.jobs(_heap_problems().values()))
def heap() -> None:
    times = _tabulate("heap", _heap_problems())
    for nbytes, most in MOST_MICROSECONDS_IN_HEAP.items():
        taken = times["both", nbytes]
        target(
            f"{nbytes >> 10} KiB a rank within {most} us, with x and out in the heap", f"{taken:.2f} us", taken <= most
        )


@compiles_ahead(lambda: [_fused_lines])
def fused() -> None:
    lines = _fused_lines()
    table(["m", "n", "partitions", "split-K, then all-reduce", "fused"], lines)
    least = min(apart / together for *_, apart, together in lines)
    target("the fused form is faster than its two parts", f"least {least:.2f}x", least > 1)


def _fused_lines() -> list[list[Any]]:
    with opforge.Team.local(RANKS) as team:
        return [[*shape, *_fused_and_apart(team, *shape)] for shape in GEMMS]


def _fused_and_apart(team: opforge.Team, m: int, n: int, partitions: int) -> list[float]:
    def apart(workspaces: torch.Tensor) -> torch.Tensor:
        sums = opforge.split_k_reduce(workspaces, axis=1)
        return team.allreduce(sums, out=sums)

    def inputs() -> torch.Tensor:
        return torch.randn(RANKS, partitions, m, n, device="cuda")

    candidates = {"apart": apart, "fused": team.split_k_reduce}
    return list(harness.microseconds(candidates, inputs, reference=apart, rtol=0).values())


@compiles_ahead(lambda: [partial(_epilogue_times, dtype, m, n, [None]) for dtype in DTYPES for m, n in ROWS])
def epilogue() -> None:
    lines = []
    few_rows: list[float] = []
    many_rows: list[float] = []
    for m, n in ROWS:
        line: list[float] = [m, n]
        for dtype in DTYPES:
            apart, together = _epilogue_times(dtype, m, n, [None])
            line += [apart, together]
            (few_rows if m <= 256 else many_rows).append(apart / together)
        lines.append(line)
    table(["m", "n", "bf16, apart", "fused", "f32, apart", "fused"], lines)
    for claim, least in (
        ("is faster than its two parts, up to 256 rows", min(few_rows)),
        ("is no slower than its two parts, on more rows", min(many_rows)),
    ):
        target(f"team.epilogue {claim}", f"least {least:.2f}x", least > 1)


def epilogue_configurations() -> None:
    calls = [(dtype, m, n) for dtype in DTYPES for m, n in ROWS]
    _compile_epilogues(calls)
    lines = []
    for call in calls:
        names = [str(configuration) for configuration in _candidates(*call)[-1]]
        apart, *times = _epilogue_times(*call, names)
        lines += [[*call, apart, name, time] for name, time in zip(names, times, strict=True)]
    print_table(["x", "m", "n", "apart", "configuration, the default first", "fused"], lines)


def _candidates(dtype: str, m: int, n: int) -> tuple[Any, Any, list[Any]]:
    """The definition and the problem; the default, and the other configurations that have the same tile."""
    definition: Any = definition_of(opforge.get(f"tile_allreduce_residual_rmsnorm_{dtype}_f32_bf16"))
    problem = definition.problem(**definition.example(RANKS, m, n))
    default = definition.choose(problem, open_device(0).target).configuration
    alike = [c for c in definition.configurations if c != default and c.tiling.columns == default.tiling.columns]
    able = [c for c in alike if not definition.refusal(c, problem) and (c.eager == default.eager)]
    return definition, problem, [default, *able]


def _compile_epilogues(calls: list[tuple[str, int, int]]) -> None:
    """All at once, so that every core takes some."""
    device, kernels = open_device(0), []
    for definition, problem, configurations in (_candidates(*call) for call in calls):
        for each in configurations:
            kernels += loader.plan_kernels(definition, each, definition.plan(each, problem, device.target))
    loader.load(device, list(dict.fromkeys(kernels)))


def _epilogue_times(dtype: str, m: int, n: int, configs: Sequence[str | None]) -> list[float]:
    """The time of the two launches, and then of the fused form in each configuration; None is the default."""
    element = {"bf16": torch.bfloat16, "f32": torch.float32}[dtype]
    sums = torch.empty(RANKS, m, n, device="cuda", dtype=element)  # One for all copies, so that it stays in L2.
    weight = torch.randn(n, device="cuda", dtype=torch.bfloat16)
    norm: dict[str, Any] = {"norm": "rms", "norm_weight": weight, "constant": ("norm_weight",)}

    def inputs() -> tuple[torch.Tensor, ...]:
        return torch.randn_like(sums), torch.randn_like(sums, dtype=torch.bfloat16)

    def apart(x: torch.Tensor, residual: torch.Tensor) -> Any:
        return opforge.epilogue(team.allreduce(x, out=sums), residual=residual, **norm)

    def together(config: str | None, x: torch.Tensor, residual: torch.Tensor) -> Any:
        return team.epilogue(x, residual=residual, **norm, config=config)

    def on_one_rank(x: torch.Tensor, residual: torch.Tensor) -> Any:
        return opforge.epilogue(x[None].expand(RANKS, *x.shape), axis=1, residual=residual, **norm)

    with opforge.Team.local(RANKS, timeout=2) as team:
        chain = harness.microseconds({"apart": apart}, inputs)["apart"]
        fused = {config or "default": partial(together, config) for config in configs}
        return [chain, *harness.microseconds(fused, inputs, reference=on_one_rank, rtol=0).values()]


def memory() -> None:
    x = torch.ones(RANKS, LARGE // 4, device="cuda")
    opforge.Team.local(RANKS).close()  # The first host mapping costs the driver some memory of its own.
    before = harness.free_device_bytes()
    with opforge.Team.local(RANKS) as team:
        held = (before - harness.free_device_bytes()) / RANKS / 2**20
        extra = harness.extra_device_bytes(lambda: team.allreduce(x))
    target("a team holds 11 MiB a rank", f"{held:.2f} MiB", held <= 11.25)
    target("a call of 64 MB a rank takes no more", f"{extra} bytes", extra == 0)


def sanitizer() -> None:
    sanitize([ALLREDUCE, "tile_allgather_f32", "tile_split_k_allreduce_f32_f32_bf16"], ["memcheck"])
    sanitize([EPILOGUE])


if __name__ == "__main__":
    main("collective")
