"""The split-K problems that the benchmarks use, as profiler arguments."""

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

    def draw(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    shapes: list[dict[str, int]] = []
    while len(shapes) < count:
        m, n, partitions = draw(1, 4096), draw(8, 8192), draw(3, 511) | 1
        if m * n * partitions <= 2**26:
            shapes.append({"m": m, "n": n if len(shapes) % 4 == 3 else n // 8 * 8, "partitions": partitions})
    return shapes
