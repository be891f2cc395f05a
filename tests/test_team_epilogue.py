"""A team's epilogue, against its parts: each rank's sums, their all-reduce, and the rest on every rank."""

import numpy as np
import pytest
from helpers import assert_same_bits, random
from test_collective import arrays, each_member  # noqa: F401

import opforge
from opforge import Team
from opforge.generator import Target, Tensor
from opforge.generator.team import TeamMemory
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection, run_checks
from opforge.runtime.device import open_device

NAME = "tile_allreduce_residual_rmsnorm_bf16_f32_bf16"
OWN = ("axis", "index", "weights", "row_scale", "column_scale")
H200 = Target("H200", 90, 132, 50 << 20, 32)


def assert_equals_its_parts(team, x, config=None, **keywords):
    result = team.epilogue(x, config=config, **keywords)
    own = {name: keywords.pop(name) for name in OWN if name in keywords}
    shares = [{name: value if name == "axis" else value[rank] for name, value in own.items()} for rank in range(len(x))]
    rows = [opforge.epilogue(each, out_dtype="f32", **share).out for each, share in zip(x, shares, strict=True)]
    sums = sum(rows, np.float32(0))
    residual = keywords.pop("residual", None)
    for rank in range(team.ranks):
        own_residual = residual[rank] if np.ndim(residual) > sums.ndim else residual
        expected = opforge.epilogue(sums, residual=own_residual, **{"out_dtype": result.out.dtype} | keywords)
        for got, wanted in zip(result, expected, strict=True):
            assert (got is None) == (wanted is None)
            if wanted is not None:
                assert got[rank].strides == wanted.strides
                assert_same_bits(got[rank], wanted)


def add_and_norm(ranks, m, n, seed=0):
    keywords = {"residual": random((ranks, m, n), "bf16", seed + 1), "norm": "rms", "norm_weight": random(n, "bf16")}
    return {"x": random((ranks, m, n), "bf16", seed), **keywords}


@pytest.mark.gpu
@pytest.mark.parametrize("op", opforge.find("tile_allreduce_"), ids=lambda op: op.name)
def test_every_configuration_equals_the_reference_under_guard_bytes(op):
    gpu, definition = open_device(0), definition_of(op)
    problems = [definition.problem(**call) for call in definition.check_calls()]
    runs = [(c, problem) for c in op.configurations for problem in problems if not definition.refusal(c, problem)]
    kernels = [loader.plan_kernels(definition, c, definition.plan(c, problem, gpu.target)) for c, problem in runs]
    loader.load(gpu, list({kernel for each in kernels for kernel in each}))  # At once, on every core.
    assert run_checks(gpu, Selection(definition, op.configurations)) == []


def test_calls_of_every_pattern_share_a_team_with_the_plain_all_reduce(device):
    """Like calls follow one another, so only the counts tell their letters apart."""
    rng, calls = np.random.default_rng(0), 0
    fused = "one_shot_eager_row_t128_g1", "two_shot_eager_row_t128_g1", "two_shot_eager_row_t256_g2_x4"
    if device.target.arch >= 90:
        fused += "one_shot_eager_row_t64_g1_c8", "two_shot_eager_row_t64_g1_c8"
    with Team.local(3, buffer_bytes=64 << 10) as team:
        for config in rng.choice([*fused, "two_shot_block_row_t32_g1", "one_shot_eager", "two_shot_eager"], 24):
            for _ in range(rng.integers(1, 5)):
                calls += 1
                if "row" in config:
                    assert_equals_its_parts(team, config=config, **add_and_norm(3, 5, 200, calls))
                else:
                    x = rng.standard_normal((3, 1000 if calls % 2 else 36_000 * ("two" in config)), np.float32)
                    assert_same_bits(team.allreduce(x, config=config), sum(x[1:], x[0]))


@pytest.mark.parametrize(
    ("config", "m", "n"),
    [("two_shot_eager_row_t128_g1", 70, 264), ("two_shot_block_row_t32_g1", 150, 256), (None, 2, 33000)],
)
def test_more_rows_and_longer_rows_than_the_team_has_room_for(device, config, m, n):
    with Team.local(8 if config else 2, buffer_bytes=32 << 10) as team:
        assert_equals_its_parts(team, config=config, **add_and_norm(team.ranks, m, n))


def test_each_rank_gathers_and_scales_with_its_own_operands(device):
    index = np.random.default_rng(0).integers(-1, 8, (3, 5, 2), np.int32)
    own = {"index": index, "weights": random((3, 5, 2)), "row_scale": random((3, 5)), "column_scale": random((3, 300))}
    shared = {"alpha": 0.3, "bias": random(300), "activation": "swiglu", "residual": random((5, 150), "f16")}
    with Team.local(3) as team:
        quantised = {"out_dtype": "e4m3", "block": (1, 64), "scale_layout": "deepgemm"}
        assert_equals_its_parts(team, random((3, 7, 300), "f16"), **own, **shared, **quantised)


def test_partitions_lie_along_an_axis_of_one_ranks_x_and_ranks_are_added_in_order(device):
    x = np.zeros((4, 3, 2, 8), np.float32)
    x[:, :, 1] = np.array([1e8, 1, -1e8, 1])[:, None, None]
    with Team.local(4) as team:
        assert_same_bits(team.epilogue(x, axis=1).out, np.ones((4, 3, 8), np.float32))


def test_x_and_the_residual_may_be_overwritten(device):
    call = add_and_norm(2, 3, 200)
    with Team.local(2) as team:
        expected = team.epilogue(**call)
        result = team.epilogue(**call, out=call["x"], residual_out=call["residual"])
    assert result.out is call["x"] and result.residual is call["residual"]
    assert_same_bits(result.out, expected.out)
    assert_same_bits(result.residual, expected.residual)


def test_members_may_differ_in_layout_and_in_partitions(device, arrays):  # noqa: F811
    send, fetch = arrays
    first, second = random((2, 3, 520)), random((5, 3, 520), seed=1)
    inputs = send(first), send(second.T.copy()).swapaxes(0, 2)
    outs, op = [send(np.zeros((3, 520), "f")) for _ in inputs], opforge.get("tile_allreduce_rmsnorm_f32_f32_f32")
    with Team.local(2, timeout=20) as team:
        for x, out in zip(inputs, outs, strict=True):
            op.bind(x, axis=0, out=out, team=team.member(0))  # Loads each layout's kernel beforehand.
        each_member(
            team, device, lambda m, s: m.epilogue(inputs[m.rank], axis=0, norm="rms", out=outs[m.rank], stream=s)
        )
    for out in outs:
        assert_same_bits(fetch(out), opforge.epilogue(sum(first) + sum(second), norm="rms").out)


@pytest.mark.parametrize("config", [None, "two_shot_eager_row_t256_g2_x4", "two_shot_block_row_t32_g1"])
def test_a_rank_that_never_comes_is_named_and_the_others_get_nan(device, arrays, config):  # noqa: F811
    send, fetch = arrays
    x, *outs = (send(np.ones((3, 200), "f")) for _ in range(4))
    team, op = Team.local(3, timeout=0.3), opforge.get("tile_allreduce_rmsnorm_f32_f32_f32")
    op.bind(x, team=team.member(0), config=config)
    each_member(team, device, lambda m, stream: op(x, team=m, out=outs[m.rank], config=config, stream=stream), (0, 2))
    with pytest.raises(RuntimeError, match="rank 1 did not come"):
        team.synchronize()
    assert np.isnan(fetch(outs[0])).all() and np.isnan(fetch(outs[2])).all()
    team.close()


def test_ranks_that_disagree_get_an_error_and_no_number(device, arrays):  # noqa: F811
    send, fetch = arrays
    inputs, outs = ([send(np.ones(shape, "f")) for shape in ((3, 200), (2, 200))] for _ in range(2))
    team, op = Team.local(2, timeout=1e5), opforge.get("tile_allreduce_rmsnorm_f32_f32_f32")
    op.bind(inputs[0], team=team.member(0))
    each_member(team, device, lambda m, stream: op(inputs[m.rank], team=m, out=outs[m.rank], stream=stream))
    with pytest.raises(ValueError, match="disagree"):
        team.synchronize()
    assert all(np.isnan(fetch(out)).all() for out in outs)
    team.close()


@pytest.mark.parametrize(
    "name", [NAME, "tile_allreduce_swiglu_rowwise_f32_f32_s8", "tile_allreduce_epilogue_f16_f32_f16"]
)
@pytest.mark.parametrize(("ranks", "buffer_bytes"), [(2, 32 << 10), (3, 8 << 20), (8, 8 << 20)])
def test_the_default_takes_any_rows_fits_the_gpu_and_ignores_the_layout(name, ranks, buffer_bytes):
    definition, team = definition_of(opforge.get(name)), TeamMemory.local(ranks, buffer_bytes)
    for m in (0, 1, 7, 16, 300, 10**6):
        for n in (2, 1000, 4096, 7168, 20000, 5_000_000 // (m + 1) * 2):
            call = definition.example(ranks, m, n) | {"team": team}
            turned = call | {"x": Tensor(call["x"].element, (ranks, m, n), (1, ranks, ranks * m))}
            patterns = []
            for problem in (definition.problem(**call), definition.problem(**turned)):
                configuration = definition.choose(problem, H200).configuration
                assert definition.refusal(configuration, problem) is None
                (launch,) = definition.plan(configuration, problem, H200).launches
                assert np.prod(launch.grid) <= H200.multiprocessors * launch.needs_resident
                patterns.append((configuration, launch.grid, launch.arguments["call"], launch.arguments["slots"]))
            assert patterns[0] == patterns[1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"x": np.ones((3, 8), "f")}, "x has shape .* first axis of its 2 ranks"),
        ({"x": [np.ones(8, "f")] * 2}, "x is a list"),
        ({"column_scale": np.ones(8, "f")}, "column_scale has shape .* first axis of its 2 ranks"),
        ({"out": np.ones((3, 8), "f")}, "out has shape .* first axis of its 2 ranks"),
        ({"residual": np.ones((4, 3, 8), "f")}, "residual has shape .* first axis of its 2 ranks"),
        ({"bias": np.ones((2, 8), "f")}, "bias has shape"),
        ({"norm_weight": np.ones(8, "f")}, "there is no norm"),
        ({"x": np.ones((2, 1, 2000), "f"), "norm": "rms", "config": "two_shot_eager_row_t128_g1"}, "up to 1024"),
    ],
)
def test_a_wrong_call_names_its_cause(keywords, message):
    with pytest.raises(opforge.OpforgeError, match=message), Team.local(2) as team:
        team.epilogue(**{"x": np.ones((2, 3, 8), "f")} | keywords)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n"), [(1, 4096), (2, 8192), (16, 4096), (300, 7168), (3, 40000)])
def test_a_graph_replays_it_between_all_reduces(m, n, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.delenv("OPFORGE_DEVICE")
    x, graph = torch.ones(8, m, n, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    with Team.local(8, timeout=5) as team:
        team.epilogue(team.allreduce(x), residual=x, norm="rms")
        with torch.cuda.graph(graph):
            total = team.allreduce(x)
            result = team.epilogue(total, residual=x, norm="rms")
        for _ in range(20):
            x.normal_()
            graph.replay()
            expected = opforge.epilogue(total, axis=0, residual=x[5], norm="rms")
            assert torch.equal(result.out[5], expected.out) and torch.equal(result.residual[5], expected.residual)
