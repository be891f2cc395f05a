"""How far each family's default configuration is behind its best, on random problems, and where."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import harness, shapes
from benchmarks.command.cli import main
from benchmarks.record import OPTIONS, print_table, target
from opforge.manifest.call import device_for_host_arrays
from opforge.profiler.bench import call_of
from opforge.profiler.results import Row

PROBLEMS, MOST_GAP = 40, 0.05


class Family(NamedTuple):
    operations: Sequence[str]
    """They take turns at the problems."""
    draw: Callable[[int, int], Sequence[Mapping[str, int]]]


FAMILIES = {
    "split_k": Family(["reduce_add_linear_combination_f32_f32_f16"], shapes.random_shapes),
    "epilogue": Family(
        [
            "reduce_add_linear_combination_residual_rmsnorm_bf16_f32_bf16",
            "reduce_add_linear_combination_residual_rmsnorm_block128_bf16_f32_e4m3",
            "reduce_add_linear_combination_swiglu_epilogue_f32_f32_bf16",
        ],
        shapes.random_rows,
    ),
    "attention_merge": Family(["attention_merge_bf16_f32_bf16"], shapes.random_merges),
    "axis_reduce": Family(["axis_reduce_sum_bf16_f32_bf16"], shapes.random_reductions),
    "cast_transpose": Family(
        [
            "cast_transpose_bf16_e4m3",
            "cast_transpose_dbias_dgelu_tanh_bf16_e4m3",
            "quantize_transpose_vector_blockwise_bf16_e4m3",
        ],
        shapes.random_matrices,
    ),
    "collective": Family(
        ["tile_sum_allreduce_bf16", "tile_allgather_bf16", "tile_allreduce_residual_rmsnorm_bf16_f32_bf16"],
        shapes.random_exchanges,
    ),
}


class Gap(NamedTuple):
    default: Row
    best: Row

    @property
    def share(self) -> float:
        return self.default.microseconds / self.best.microseconds - 1


def gap_at(operation: str, problem: Mapping[str, int]) -> Gap:
    """The best of many noisy times is too low, so one that seems to win is timed again beside the default."""
    gap = _gap_among(operation, problem, configs=None)
    if gap.share > MOST_GAP / 2:
        return _gap_among(operation, problem, configs=[gap.default.configuration, gap.best.configuration])
    return gap


def _gap_among(operation: str, problem: Mapping[str, int], configs: Sequence[str] | None) -> Gap:
    rows = harness.profiled(operation, problem, configs=configs, floor=False, verification_enabled=False)
    ranked = [row for row in rows if row.is_ranked]
    return Gap(next(row for row in ranked if row.is_default), min(ranked, key=lambda row: row.microseconds))


def why_chosen(row: Row) -> str:
    definition, call = call_of(row)
    return definition.choose(definition.problem(**call), device_for_host_arrays().target).reason


def survey(kind: str) -> None:
    operations, draw = FAMILIES[kind]
    problems = draw(PROBLEMS, OPTIONS.seed)
    gaps = [gap_at(operations[turn % len(operations)], problem) for turn, problem in enumerate(problems)]
    gaps.sort(key=lambda gap: -gap.share)
    lines = []
    for gap in (gap for gap in gaps if gap.share > MOST_GAP):
        default, best = gap
        times = default.configuration, default.microseconds, best.configuration, best.microseconds
        lines.append([default.operation, default.problem_text, *times, f"{gap.share:.1%}", why_chosen(default)])
    if lines:
        print_table(["operation", "problem", "default", "us", "best", "us", "behind", "the rule's reason"], lines)
    mean = geometric_mean(1 + gap.share for gap in gaps) - 1
    worst = gaps[0].share
    figure = f"{worst:.1%} at worst, and {mean:.1%} in the geometric mean"
    target(f"{kind}: the default is within {MOST_GAP:.0%} of the best", figure, worst <= MOST_GAP)
    if kind == "split_k":
        target(f"{kind}: within 15% at worst, and 5% in the mean", figure, worst <= 0.15 and mean <= 0.05)


split_k = partial(survey, "split_k")
epilogue = partial(survey, "epilogue")
attention_merge = partial(survey, "attention_merge")
axis_reduce = partial(survey, "axis_reduce")
cast_transpose = partial(survey, "cast_transpose")
collective = partial(survey, "collective")


if __name__ == "__main__":
    main("defaults")
