"""Fused epilogues against the plain one and torch.compile, and the experts' combine against the floor."""

from statistics import geometric_mean

import opforge
from benchmarks import harness
from benchmarks.harness import measure, rows_for, table, target
from benchmarks.shapes import SUITE
from benchmarks.split_k import PLAIN

ACTIVATIONS = ("gelu", "silu")
PEERS = ("torch_compile",)


def activations() -> None:
    fused = {a: [rows_for(f"{PLAIN}{a}_f32_f32_f16", s | {"bias": "n"}, PEERS) for s in SUITE] for a in ACTIVATIONS}
    harness.fill_torch_compile_cache(row for problems in fused.values() for rows in problems for row in rows)
    plain = [measure(rows_for(f"{PLAIN}f32_f32_f16", shape))["opforge"].microseconds for shape in SUITE]
    columns = {"plain": plain}
    for activation, problems in fused.items():
        results = [measure(rows) for rows in problems]
        columns[activation] = [result["opforge"].microseconds for result in results]
        columns[f"{activation}, torch.compile"] = [result["torch_compile"].microseconds for result in results]
    # Its tuner often misses on a shape that it gets right with the other activation, which costs about the same.
    theirs = [min(times) for times in zip(*(columns[f"{a}, torch.compile"] for a in ACTIVATIONS), strict=True)]
    for activation in ACTIVATIONS:
        kept, gain = (
            geometric_mean(other / own for other, own in zip(others, columns[activation], strict=True))
            for others in (plain, theirs)
        )
        target(f"bias and {activation} keep 0.95x the plain speed", f"{kept:.3f}x", kept >= 0.95)
        target("and run at 1.5x the better torch.compile column", f"{gain:.2f}x", gain >= 1.5)
    table(
        ["m", "n", "partitions", *columns],
        ([*s.values(), *times] for s, *times in zip(SUITE, *columns.values(), strict=True)),
    )


def combine() -> None:
    name = f"{PLAIN}bf16_f32_bf16"
    problems = {t: rows_for(name, {"m": t, "n": 6144, "partitions": 8, "weights": "mk"}, PEERS) for t in (1, 64, 8192)}
    for tokens, rows in problems.items():
        result = measure(rows, floor=True)
        ours, share = result["opforge"].microseconds, result["opforge"].percent_of_floor or 0
        for peer in PEERS:
            theirs = result[peer].microseconds
            figure = f"{ours:.2f} us against {theirs:.2f}; {share:.0f}% of the floor"
            target(f"the combine is no slower than {peer} at {tokens} tokens", figure, ours <= theirs)
    target(f"and reaches 90% of the floor at {tokens}", f"{share:.1f}%", share >= 90)


def memory() -> None:
    import torch

    w, bias = torch.randn(8, 2048, 4096, device="cuda"), torch.randn(4096, device="cuda")
    extra = harness.extra_device_bytes(lambda: opforge.split_k_reduce(w, bias=bias, activation="gelu", out_dtype="f16"))
    target("no device memory beyond the output", f"{extra} bytes", extra == 0)


def sanitizer() -> None:
    from benchmarks.sanitize import sanitize

    sanitize([PLAIN + name for name in ("swiglu_bf16_f32_e4m3", "gelu_f32_f32_f16")])


if __name__ == "__main__":
    harness.main(__doc__, {"memory": memory, "activations": activations, "combine": combine, "sanitizer": sanitizer})
