"""Collectives on a local team. The ranks share one GPU, so these figures say nothing of NVLink."""

import opforge
from benchmarks import harness
from benchmarks.harness import measure, rows_for, table, target

RANKS = 8
ALLREDUCE = "tile_sum_allreduce_bf16"
SMALL, LARGE = 16 << 10, 64 << 20
GEMMS = [(1, 4096, 8), (16, 4096, 8), (16, 7168, 16), (64, 4096, 4), (512, 4096, 3)]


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

    sanitize([ALLREDUCE, "tile_allgather_f32", "tile_split_k_allreduce_f32_f32_bf16"], ["memcheck"])


if __name__ == "__main__":
    harness.main(__doc__, {"speed": speed, "fused": fused, "memory": memory, "sanitizer": sanitizer})
