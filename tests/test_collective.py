"""Local teams: on the emulator, a thread for each rank."""

import time
from dataclasses import replace

import numpy as np
import pytest
from helpers import as_in_check, assert_same_bits, dtype, each_member, exhaustive, json_rows, numbered, random

import opforge
from opforge import Team
from opforge.generator import Plan, Target
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection, run_checks

SMALL_BUFFER = 64 << 10
X = np.ones((2, 3, 8), np.float32)
PLAIN = opforge.find("tile_sum,tile_max,tile_min,tile_allgather")


@pytest.fixture
def arrays(device):
    """NumPy to and from what a member can take: on a GPU, copying NumPy arrays would wait for the other members."""
    if device.is_host:
        return np.asarray, np.asarray
    torch = pytest.importorskip("torch")
    return (lambda array: torch.as_tensor(array).cuda()), lambda tensor: tensor.cpu().numpy()


@pytest.mark.parametrize(
    "name", [as_in_check("sum_allreduce_bf16"), "allgather_f32", exhaustive("split_k_allreduce_swiglu_f16_f32_e4m3")]
)
def test_every_configuration_equals_the_reference_under_guard_bytes(device, name):
    op = opforge.get(f"tile_{name}")
    assert run_checks(device, Selection(definition_of(op), op.configurations)) == []


@pytest.mark.parametrize("number", numbered(PLAIN, every=4))
def test_every_operation_equals_numpy_with_2_3_4_and_8_ranks(device, number):
    """The emulator takes two configurations of each, in rotation."""
    op, definition = PLAIN[number], definition_of(PLAIN[number])
    listed = op.configurations
    listed = [listed[(number + step) % len(listed)] for step in (0, 5)] if device.is_host else listed
    loader.load(device, Selection(definition, listed).kernels)
    for ranks in (2, 3, 4, 8):
        with Team.local(ranks, buffer_bytes=SMALL_BUFFER) as team:
            for shape in ((5, 77), (37, 1000)):
                x = random((ranks, *shape), definition.element.name)
                x[ranks - 1, 0, :3], x[0, 1, :2] = (np.nan, np.inf, -np.inf), np.nan
                expected = (
                    getattr(x.astype(np.float32), definition.operator)(0) if definition.operator else np.vstack(x)
                )
                for configuration in listed:
                    assert_same_bits(op(x, team=team, config=configuration), expected)


@pytest.mark.parametrize("ranks", [3, 8])
def test_no_call_takes_what_an_earlier_one_left_in_an_inbox(device, ranks):
    """Like calls follow one another, so only the count tells their letters apart. The longest take several pieces."""
    rng, configurations = np.random.default_rng(0), ("one_shot_eager", "two_shot_eager", "one_shot_block")
    with Team.local(ranks) as team:
        for length in (*rng.choice((0, 5, 256, 1000), 14), 66_000 if ranks == 3 else 34_000):
            config = configurations[rng.integers(3)] if length <= 1000 else None
            for each in [config] * rng.integers(1, 5) if config else configurations:
                x = rng.standard_normal((ranks, length), np.float32)
                assert_same_bits(team.allreduce(x, config=each), sum(x[1:], x[0]))


@pytest.mark.parametrize("name", ["tile_sum_allreduce_f32", "tile_split_k_allreduce_f32_f32_f32"])
@pytest.mark.parametrize(("arch", "most_blocks", "warpgroup_blocks"), [(90, 32, 2), (110, 24, 1), (120, 24, 1)])
def test_the_grid_counts_on_no_more_barriers_than_a_multiprocessor_has(name, arch, most_blocks, warpgroup_blocks):
    definition, target = definition_of(opforge.get(name)), Target("any", arch, 20, 4 << 20, most_blocks)
    call = definition.example(ranks=4, m=1024, n=4096, partitions=1)
    problem = definition.problem(**call)
    for configuration in definition.configurations:
        (launch,) = definition.plan(configuration, problem, target).launches
        assert np.prod(launch.grid) <= 20 * launch.needs_resident
        if not configuration.eager:
            assert np.prod(launch.grid) == 20 * (warpgroup_blocks if configuration.scope == "warpgroup" else 2)


@pytest.mark.gpu
def test_a_plan_that_counts_on_more_blocks_than_the_driver_allows_is_refused(monkeypatch):
    monkeypatch.delenv("OPFORGE_DEVICE")
    op = opforge.Manifest().get("tile_sum_allreduce_f32")  # Of its own, since it keeps the plans.
    monkeypatch.setattr(definition_of(op), "_resident_blocks", lambda configuration, target: 5)
    with pytest.raises(ValueError, match=r"needs 5 of its blocks .* holds [1-4]"), Team.local(2) as team:
        op(X, team=team, config="one_shot_warpgroup")


def test_sums_go_in_rank_order_in_f32(device):
    with Team.local(4) as team:
        assert (team.allreduce(np.array([256, 1, 1, -256], dtype("bf16"))) == 2).all()
        assert team.reduce(np.array([1e8, 1, -1e8, 1], np.float32), root=3) == 1


def test_in_place_and_strided_outputs(device):
    x = random((3, 40, 1000))
    total = x.sum(0)
    with Team.local(3, buffer_bytes=SMALL_BUFFER) as team:
        assert_same_bits(team.allreduce(x, out=np.empty(x.shape, "f", "F")), total)
        assert team.allreduce(x, out=x) is x
    assert_same_bits(x, total)


def test_gathered_tiles_follow_the_contiguous_dimension_and_wrap(device):
    x = random((4, 3, 8))
    a, b, c, d = x
    with Team.local(4) as team:
        for out, expected in (
            (np.empty((4, 3, 32), "f"), np.hstack(x)),
            (np.empty((4, 6, 16), "f"), np.block([[a, b], [c, d]])),
            (np.empty((4, 16, 6), "f").transpose(0, 2, 1), np.block([[a, c], [b, d]])),
            (np.empty((4, 4, 3, 8), "f"), x),
        ):
            assert_same_bits(team.allgather(x, out), expected)


def test_the_fused_form_gives_the_bits_of_its_parts(device):
    workspace, bias, source = random((3, 5, 7, 24), "bf16"), random(24), random((7, 24), "bf16", 1)
    epilogue = {"bias": bias, "source": source, "alpha": 0.3, "beta": 2, "activation": "gelu", "out_dtype": "bf16"}
    with Team.local(3) as team:
        total = team.allreduce(np.stack([opforge.split_k_reduce(own, out_dtype="f32") for own in workspace]))
        assert_same_bits(team.split_k_reduce(workspace, **epilogue), opforge.split_k_reduce(total[:1], **epilogue))


def test_members_may_differ_in_layout_and_only_the_root_is_written(device, arrays):
    send, fetch = arrays
    x = random((2, 4, 6, 8))
    inputs = send(x[0]), send(x[1].T.copy()).swapaxes(0, 2)
    outs = [send(np.full((4, 6, 8), 9, "f")) for _ in inputs]
    sums = [send(np.zeros((6, 8), "f")) for _ in inputs]
    with Team.local(2, timeout=20) as team:
        for name, listed in (("tile_max_reduce_f32", outs), ("tile_split_k_allreduce_f32_f32_f32", sums)):
            for own, out in zip(inputs, listed, strict=True):
                opforge.get(name).bind(own, team=team.member(0), out=out)  # Loads each layout's kernel beforehand.
        each_member(team, device, lambda m, stream: m.reduce(inputs[m.rank], "max", 1, outs[m.rank], stream=stream))
        each_member(team, device, lambda m, stream: m.split_k_reduce(inputs[m.rank], out=sums[m.rank], stream=stream))
    assert (fetch(outs[0]) == 9).all() and (fetch(outs[1]) == x.max(0)).all()
    assert all((fetch(each) == x.sum(1).sum(0)).all() for each in sums)


@pytest.mark.parametrize("config", ["one_shot_block", "two_shot_thread", "one_shot_eager", "two_shot_eager"])
def test_a_rank_that_never_comes_is_named_and_the_device_stays_usable(device, arrays, config):
    send, fetch = arrays
    x, outs, team = send(X[0]), [send(X[0].copy()) for _ in range(3)], Team.local(3, timeout=1.5)
    opforge.get("tile_sum_allreduce_f32").bind(x, team=team.member(0), config=config)
    each_member(team, device, lambda m, stream: m.allreduce(x, out=outs[m.rank], stream=stream, config=config), (0, 2))
    for call in (team.synchronize, lambda: team.member(1).allreduce(x)):
        with pytest.raises(RuntimeError, match=r"rank 1 did not come within the timeout of 1\.5 s"):
            call()
    assert np.isnan(fetch(outs[0])).all() and np.isnan(fetch(outs[2])).all()
    team.close()
    with Team.local(2) as team:
        assert (team.allreduce(X) == 2).all()


@pytest.mark.parametrize("config", ["one_shot_eager", "two_shot_eager"])
def test_a_rank_that_dies_after_the_roll_call_is_named_rather_than_the_root(device, arrays, monkeypatch, config):
    (x, *outs), team = (arrays[0](X[0].copy()) for _ in range(4)), Team.local(3, timeout=1)
    op = opforge.Manifest().get("tile_sum_allreduce_f32")  # Of its own, since it keeps the plans.
    whole_plan = definition_of(op).plan

    def plan(configuration, problem, target):
        (launch,) = whole_plan(configuration, problem, target).launches
        return Plan([replace(launch, grid=(1, 1)) if problem.team.rank == 2 else launch])

    def call(member, stream):
        time.sleep(0.2 * (member.rank == 0))
        op(x, team=member, out=outs[member.rank], config=config, stream=stream)

    monkeypatch.setattr(definition_of(op), "plan", plan)
    op.bind(x, team=team.member(0), config=config)
    each_member(team, device, call, (1, 2, 0))
    with pytest.raises(RuntimeError, match="rank 2 did not come"):
        team.synchronize()
    team.close()


@pytest.mark.parametrize(("shape", "name"), [((8, 3), "f32"), ((0,), "f32"), ((300, 800), "f32"), ((3, 8), "f16")])
def test_ranks_that_disagree_get_an_error_at_once(device, arrays, shape, name):
    inputs, team = [arrays[0](X[0]), arrays[0](random(shape, name))], Team.local(2, timeout=1e5)
    calls = [
        opforge.get(f"tile_sum_allreduce_{element}").bind(x, team=team.member(rank), stream=stream)
        for rank, (x, element) in enumerate(zip(inputs, ("f32", name), strict=True))
        for stream in [None if device.is_host else pytest.importorskip("torch").cuda.Stream()]
    ]
    each_member(team, device, lambda member, stream: calls[member.rank]())
    with pytest.raises(ValueError, match=r"ranks [01] and [01] disagree"):
        team.synchronize()
    team.close()


@pytest.mark.parametrize(
    "calls",
    [
        (("sum", "one_shot_eager"), ("max", "one_shot_eager")),
        (("sum", "two_shot_eager"), ("max", "two_shot_eager")),
        (("sum", "one_shot_eager"), ("sum", "two_shot_eager")),
        (("sum", "two_shot_eager"), ("sum", "two_shot_warp")),
    ],
)
def test_eager_ranks_that_disagree_write_no_number(device, arrays, calls):
    send, fetch = arrays
    x, outs, team = send(X[0]), [send(X[0].copy()) for _ in calls], Team.local(2, timeout=1e5)
    for operator, config in calls:
        opforge.get(f"tile_{operator}_allreduce_f32").bind(x, team=team.member(0), config=config)

    def call(member, stream):
        operator, config = calls[member.rank]
        member.allreduce(x, operator, outs[member.rank], stream=stream, config=config)

    each_member(team, device, call)
    with pytest.raises(ValueError, match=r"ranks [01] and [01] disagree"):
        team.synchronize()
    assert all(np.isnan(fetch(out)).all() for out in outs)
    team.close()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda team: team.reduce(X, root=2), ValueError, "root is 2; the team has ranks 0 to 1"),
        (lambda team: team.reduce(X, root=-1), ValueError, "root is -1"),
        (lambda team: team.allreduce(X, root=0), ValueError, "root goes with a reduce"),
        (lambda team: team.allreduce(X, "mean"), ValueError, "nearest: m"),
        (lambda team: team.allreduce(X.astype("i")), TypeError, "x holds s32"),
        (lambda team: team.allreduce(X[0]), ValueError, "first axis of its 2 ranks"),
        (lambda team: team.allreduce(list(X)), TypeError, "x is a list"),
        (lambda team: team.allreduce(X, out=X[:, :2].copy()), ValueError, "out has shape"),
        (lambda team: team.allreduce(X, out=X[::-1]), ValueError, "out overlaps x"),
        (lambda team: team.allgather(X, np.ones((2, 4, 12), "f")), ValueError, r"exactly 2 tiles of shape \(3, 8\)"),
        (lambda team: team.split_k_reduce(X.astype("d")), TypeError, "takes f32, f16 or bf16"),
        (lambda team: team.split_k_reduce(X, beta=1), ValueError, "no source"),
        (lambda team: team.split_k_reduce(X, gamma=1), TypeError, "gamma"),
        (lambda team: team.member(2), ValueError, "rank is 2"),
        (lambda team: team.close() or team.allreduce(X), ValueError, "the team is closed"),
        (lambda team: opforge.get("tile_allgather_f32")(X, team=2), TypeError, "pass an opforge.Team"),
        (lambda team: Team.local(9), ValueError, "2 to 8"),
        (lambda team: Team.local(2, timeout=float("nan")), ValueError, "timeout is nan"),
        (lambda team: Team.local(2, buffer_bytes=1000), ValueError, "multiple of 32 KiB"),
    ],
)
def test_a_wrong_call_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught, Team.local(2) as team:
        call(team)
    assert isinstance(caught.value, opforge.OpforgeError)


def test_a_bound_call_on_a_closed_team_is_refused():
    with Team.local(2) as team:
        launch = opforge.get("tile_sum_allreduce_f32").bind(X, team=team)
        assert (launch() == 2).all()
    with pytest.raises(ValueError, match="closed"):
        launch()


def test_torch_compile_breaks_its_graph_at_a_collective(device):
    torch = pytest.importorskip("torch")
    x, op = torch.ones(2, 8, device="cpu" if device.is_host else "cuda"), opforge.get("tile_sum_allreduce_f32")
    with Team.local(2) as team:
        for call in (team.allreduce, lambda x: op(x, team=team)):
            assert (torch.compile(lambda x, call=call: call(x + 1) * 2, backend="aot_eager")(x) == 8).all()


def test_the_profiler_makes_a_local_team_and_says_so(device, cli):
    printed = cli("profile --operation=collective --ranks=3 --configs=default --json=r.jsonl").output
    assert [row["disposition"] for row in json_rows("r.jsonl")] == ["passed"] * 5
    assert ("threads of the emulator" if device.is_host else "share one GPU") in printed


@pytest.mark.gpu
def test_calls_on_two_streams_and_in_a_graph_do_not_overlap():
    torch = pytest.importorskip("torch")
    x, streams, graph = (
        torch.ones(4, 300_000, device="cuda"),
        [torch.cuda.Stream() for _ in "ab"],
        torch.cuda.CUDAGraph(),
    )
    inputs = x, x + 1
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OPFORGE_DEVICE")
        team = Team.local(4, timeout=5)
    with team:
        with torch.cuda.graph(graph):
            replayed = team.allreduce(x)
        results = [team.allreduce(inputs[n % 2], stream=streams[n % 2]) for n in range(200)]
        team.synchronize()
        assert all((result == 4 * (1 + n % 2)).all() for n, result in enumerate(results))
        for value in range(100):
            x.fill_(value)
            graph.replay()
            assert (replayed == 4 * value).all()


@pytest.mark.gpu
def test_ten_thousand_calls_with_changing_shapes_late_ranks_and_graph_replays(python):
    pytest.importorskip("torch")
    assert "all right" in python("-m", "opforge", "self-test", OPFORGE_DEVICE="").stdout
