"""Verification stops planted errors, and its references need little memory."""

import tracemalloc

import numpy as np
import pytest
from helpers import PLAIN, dtype, random

import opforge
from opforge.generator import Interval
from opforge.manifest.operation import definition_of
from opforge.profiler.verify import find_fault, mismatches
from opforge.profiler.workspace import Workspace, traffic
from opforge.runtime.device import open_device

SPLIT_K = {"m": 16, "n": 256, "partitions": 2}
CAST = {"m": 70, "n": 64}
AXIS = {"outer": 512, "length": 40, "inner": 1}


def workspace_of(name, sizes, **changes):
    definition = definition_of(opforge.get(name))
    return Workspace(open_device(None), definition, {**definition.example(**sizes), **changes})


def plant(workspace, **outputs):
    """As if a kernel had written the reference's outputs, but for these."""
    for name, slots in workspace.outputs.items():
        slots.upload(np.ascontiguousarray(outputs.get(name, workspace.expected[name])))


def one_step(values, direction):
    """Each element's neighbour, away from zero or towards it."""
    return (
        (values.view(f"u{values.itemsize}").astype(np.int64) + direction)
        .astype(f"u{values.itemsize}")
        .view(values.dtype)
    )


@pytest.mark.parametrize(
    ("name", "sizes", "changes", "output"),
    [
        (PLAIN + "gelu_f32_f32_e4m3", SPLIT_K, {}, "out"),
        (PLAIN + "gelu_f32_f32_e4m3", SPLIT_K, {"scale": -24.0}, "out"),
        (PLAIN + "silu_f32_f32_s8", SPLIT_K, {}, "out"),
        (PLAIN + "tanh_f32_f32_f16", SPLIT_K, {}, "out"),
        (PLAIN + "swiglu_bf16_f32_bf16", SPLIT_K, {}, "out"),
        ("tile_split_k_allreduce_silu_f32_f32_bf16", SPLIT_K | {"ranks": 2}, {}, "out"),
        ("axis_reduce_sum_bf16_f32_bf16", AXIS, {}, "out"),
        ("axis_reduce_mean_f16_f32_f16", AXIS, {}, "out"),
        ("axis_reduce_prod_bf16_f32_bf16", AXIS, {}, "out"),
        ("attention_merge_bf16_f32_bf16", {"tokens": 8, "splits": 9, "heads": 8, "head_dim": 64}, {}, "out"),
        ("cast_transpose_gelu_bf16_e4m3", CAST, {}, "out"),
        ("cast_transpose_gelu_f32_e5m2", CAST, {"scale": -3.0}, "out_t"),
        ("cast_transpose_dgated_silu_bf16_bf16", CAST, {}, "out"),
        ("cast_transpose_dbias_dsilu_bf16_e4m3", CAST, {}, "dbias"),
    ],
)
@pytest.mark.parametrize("peer", [False, True])
def test_a_result_that_is_one_step_off_is_incorrect(name, sizes, changes, output, peer):
    workspace = workspace_of(name, sizes, **changes)
    plant(workspace)
    assert find_fault(workspace, peer=peer) is None
    expected = workspace.expected[output]
    # The bound on a smooth function is absolute near zero, where it may span a step.
    is_large = abs(expected.astype(np.float32)) >= 1 / 8
    for direction in (1, -1):
        plant(workspace, **{output: np.where(is_large, one_step(expected, direction), expected)})
        caught = int(find_fault(workspace, peer=peer).split()[0])
        # The others lie within the bound of a tie.
        assert caught >= (0.8 if peer else 0.98) * is_large.sum()


@pytest.mark.parametrize(
    ("name", "sizes"), [(PLAIN + "silu_f32_f32_f32", SPLIT_K), ("cast_transpose_silu_f32_f32", CAST)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_documented_bound_is_accepted_and_no_more(name, sizes, sign):
    workspace = workspace_of(name, sizes)
    y = workspace.expected["out"].astype(np.float64)
    for share, is_wrong in ((0.9, False), (1.25, True)):
        got = (y + sign * share * 2**-20 * (1 + abs(y))).astype(np.float32)
        assert (mismatches(got, workspace.expected["out"], workspace.own_tolerance["out"]) == is_wrong).all()


@pytest.mark.parametrize(
    ("name", "sizes"), [(PLAIN + "gelu_f32_f32_e4m3", SPLIT_K), ("cast_transpose_gelu_f32_e4m3", CAST)]
)
def test_amax_is_held_to_the_bound_of_the_largest_value(name, sizes):
    workspace = workspace_of(name, sizes)
    for factor, is_wrong in ((1 + 2**-21, False), (1 - 2**-21, False), (1 + 2**-19, True), (1 - 2**-19, True)):
        plant(workspace, amax=workspace.expected["amax"] * np.float32(factor))
        assert (find_fault(workspace) is not None) == is_wrong


@pytest.mark.parametrize("element", ["f16", "f32"])
def test_a_sum_in_index_order_along_a_broadcast_axis_is_right(element):
    definition = definition_of(opforge.get(f"axis_reduce_sum_{element}_f32_{element}"))
    inputs = {"x": np.broadcast_to(random((50, 1), element) / 2, (50, 30_000)), "axis": 1}
    got = np.cumsum(inputs["x"], 1, np.float32)[:, -1].astype(dtype(element))
    expected = definition.reference(**inputs)
    assert not mismatches(got, expected["out"], definition.tolerance(inputs, expected, peer=False)["out"]).any()


def test_an_interval_spans_a_step_only_near_a_tie():
    unrounded = np.array([17.001, 17.001, 17.1, np.inf, np.nan])
    expected = unrounded.astype(dtype("bf16"))
    allowed = Interval.around(unrounded, 0.01, dtype("e4m3"))
    assert mismatches(np.array([16, 18, 16, 448, 0], dtype("bf16")), expected, allowed).tolist() == [0, 0, 1, 1, 1]


def test_a_plain_number_still_allows_a_step_on_top():
    expected = np.array([16, 16], dtype("e4m3"))
    assert mismatches(np.array([18, 20], dtype("e4m3")), expected, 0.01).tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("axis_reduce_sum_bf16_f32_bf16", {"outer": 4096, "length": 4096, "inner": 1}),
        ("axis_reduce_prod_bf16_f32_bf16", {"outer": 1, "length": 2**24, "inner": 1}),
        ("axis_reduce_argmax_bf16_f32_s64", {"outer": 1, "length": 2**20, "inner": 16}),
        ("axis_reduce_any_bool_bool_bool", {"outer": 1, "length": 2**25, "inner": 1}),
        (PLAIN + "swiglu_bf16_f32_e4m3", {"m": 1, "n": 2**23, "partitions": 2}),
        ("cast_transpose_dbias_dsilu_bf16_e4m3", {"m": 64, "n": 2**18}),
        ("quantize_transpose_vector_blockwise_bf16_e4m3", {"m": 128, "n": 2**17}),
        ("attention_merge_bf16_f32_bf16", {"tokens": 512, "splits": 8, "heads": 32, "head_dim": 128}),
        ("tile_max_allreduce_bf16", {"ranks": 2, "m": 1, "n": 2**22}),
    ],
)
def test_verifying_takes_under_twice_the_problem_in_host_memory(name, sizes):
    workspace = workspace_of(name, sizes)
    read, written = traffic(workspace.definition, workspace.problem)
    first_input = next(iter(workspace.slots))
    tracemalloc.start()
    try:
        workspace.definition.condition(first_input, workspace.inputs[first_input].reshape(-1), workspace.problem)
        plant(workspace)
        assert find_fault(workspace) is None
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert read + peak < 2 * (read + written)
