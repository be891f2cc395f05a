"""The problems that the benchmarks use, as profiler arguments."""

import math
import random

SUITE = [
    {"m": m, "n": n, "partitions": partitions}
    for m, n, partitions in (
        *((1, 4096, 16), (16, 384, 8), (16, 4096, 8), (16, 7168, 16), (64, 4096, 8), (512, 4096, 3), (16, 16, 64)),
        *((137, 24, 16), (4096, 24, 16), (4096, 16, 32), (512, 8, 128), (64, 64, 512), (128, 128, 64)),
        *((64, 576, 128), (256, 256, 16), (256, 256, 128), (1024, 1024, 8), (512, 4608, 8), (4096, 4096, 4)),
        (5120, 4096, 16),
    )
]


def random_shapes(count: int, seed: int) -> list[dict[str, int]]:
    """Log-uniform, with odd partition counts and at most 2^26 elements. Three widths in four are multiples of 8."""
    rng = random.Random(seed)
    shapes: list[dict[str, int]] = []
    while len(shapes) < count:
        m, n, partitions = _log_uniform(rng, 1, 4096), _log_uniform(rng, 8, 8192), _log_uniform(rng, 3, 511) | 1
        if m * n * partitions <= 2**26:
            shapes.append({"m": m, "n": n if len(shapes) % 4 == 3 else n // 8 * 8, "partitions": partitions})
    return shapes


REDUCE_SUITE = [
    {"outer": outer, "length": length, "inner": inner}
    for outer, length, inner in (
        *((1, 67108864, 1), (16384, 4096, 1), (1, 16384, 4096), (1048576, 32, 1), (1, 1048576, 32), (32, 1048576, 1)),
        *((4194304, 5, 1), (4096, 4099, 1), (1024, 1024, 1), (1, 1024, 1024), (64, 512, 1024), (8192, 8, 6144)),
    )
]


def random_reductions(count: int, seed: int) -> list[dict[str, int]]:
    """Rows, columns and middle axes in turn, of 2^16 to 2^26 elements. Every other one has ragged extents."""
    rng = random.Random(seed)
    shapes: list[dict[str, int]] = []
    while len(shapes) < count:
        extents = [_log_uniform(rng, 2, 2**18) for _ in range(3)]
        outer, length, inner = extents if len(shapes) % 2 else (-(-extent // 8) * 8 for extent in extents)
        outer, inner = ((outer, 1), (1, inner), (outer, inner))[len(shapes) % 3]
        if 2**16 <= outer * length * inner <= 2**26:
            shapes.append({"outer": outer, "length": length, "inner": inner})
    return shapes


def random_rows(count: int, seed: int) -> list[dict[str, int]]:
    return _drawn(count, seed, 2**26, {"n": 128}, m=(1, 16384), n=(128, 32768), partitions=(1, 16))


def random_merges(count: int, seed: int) -> list[dict[str, int]]:
    return _drawn(
        count, seed, 2**26, {"head_dim": 32}, tokens=(1, 4096), splits=(2, 256), heads=(4, 128), head_dim=(64, 512)
    )


def random_matrices(count: int, seed: int) -> list[dict[str, int]]:
    """Every fourth is ragged."""
    aligned, ragged = (
        _drawn(count, seed, 2**26, steps, m=(64, 32768), n=(256, 16384)) for steps in ({"m": 16, "n": 128}, {})
    )
    return [(ragged if place % 4 == 3 else aligned)[place] for place in range(count)]


def random_exchanges(count: int, seed: int) -> list[dict[str, int]]:
    return _drawn(count, seed, 2**25, {"n": 128}, ranks=(2, 8), m=(1, 2048), n=(512, 16384))


def _drawn(
    count: int, seed: int, most_elements: int, steps: dict[str, int], **ranges: tuple[int, int]
) -> list[dict[str, int]]:
    """Each extent is log-uniform in its range, and rounded up to its step if it has one."""
    rng = random.Random(seed)
    shapes: list[dict[str, int]] = []
    while len(shapes) < count:
        shape = {name: _log_uniform(rng, *limits) for name, limits in ranges.items()}
        for name, step in steps.items():
            shape[name] += -shape[name] % step
        if math.prod(shape.values()) <= most_elements:
            shapes.append(shape)
    return shapes


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))
