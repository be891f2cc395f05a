"""`team.empty`, and collectives on its arrays."""

import gc
import weakref

import numpy as np
import pytest
from helpers import assert_same_bits, dtype, each_member, exhaustive, json_rows, random

import opforge
from opforge import Team
from opforge.generator import render
from opforge.manifest import loader, tuning
from opforge.manifest.operation import definition_of, named_configuration

KIB = 1 << 10
SMALL = {"buffer_bytes": 32 * KIB, "heap_bytes": 1024 * KIB, "timeout": 20}
ALLREDUCE = "tile_sum_allreduce_f32"


def holding(team, values):
    """A new array in the heap: NumPy's on the emulator, and torch's on a GPU."""
    array = team.empty(values.shape, "f32")
    fill(array, values)
    return array


def fill(array, values):
    array[...] = values if isinstance(array, np.ndarray) else array.new_tensor(values)


def fetch(array):
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def ordinary_like(array, shape=None):
    shape = shape or array.shape
    return np.zeros(shape, array.dtype) if isinstance(array, np.ndarray) else array.new_zeros(shape)


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def load(device, name, config):
    """On a GPU, a member that loaded a kernel would wait for the others, which wait for it."""
    op = opforge.get(name)
    loader.load(device, render.kernels(definition_of(op), named_configuration(op, config)))


@pytest.fixture(autouse=True)
def needs_torch_on_a_gpu(request):
    if request.node.get_closest_marker("gpu"):
        pytest.importorskip("torch")


@pytest.fixture
def entries(monkeypatch):
    """The kernel of each plan that is made."""
    names, launchers = [], loader.launchers

    def noting(device, definition, configuration, plan, pdl):
        names.extend(launch.entry.name for launch in plan.launches)
        return launchers(device, definition, configuration, plan, pdl)

    monkeypatch.setattr(loader, "launchers", noting)
    return names


def buffer_of(device, team):
    return device.read(team.handle + (1 << 20), team.buffer_bytes)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_an_allreduce_within_the_heap_leaves_the_buffer_alone(device, ranks):
    values = random((ranks, 90, 1000))
    with Team.local(ranks, **SMALL) as team:
        x, out = holding(team, values), team.empty(values.shape, "f32")
        device.fill(team.handle + (1 << 20), 7, team.buffer_bytes)
        assert team.allreduce(x, out=out) is out
        assert_same_bits(fetch(out), sum(values[1:], values[0]))
        assert_same_bits(fetch(x), values)
        assert_same_bits(fetch(team.allreduce(x, "max", out=x)), values.max(0))
        assert (buffer_of(device, team) == 7).all()
        team.allreduce(ordinary_like(x))
        team.synchronize()
        assert (buffer_of(device, team) != 7).any()


@pytest.mark.parametrize(
    "config",
    [
        "one_shot_block",
        "two_shot_block",
        "two_shot_eager",
        *map(exhaustive, ("one_shot_thread", "two_shot_warp", "two_shot_warpgroup", "two_shot_thread")),
    ],
)
def test_members_get_the_same_bits_wherever_out_lies(device, config):
    """Each writes its x again as soon as a call has ended, and one has a strided out."""
    ranks, shape = 3, (21, 1000)
    load(device, ALLREDUCE, config)
    with Team.local(ranks, **SMALL) as team:
        members = [team.member(rank) for rank in range(ranks)]
        xs, in_heap = ([member.empty(shape, "f32") for member in members] for _ in range(2))
        wide = [ordinary_like(xs[0], (21, 2000))[:, ::2]]
        for seed, outs in enumerate((in_heap, xs, wide + [ordinary_like(x) for x in xs[1:]], in_heap)):
            values = random((ranks, *shape), seed=seed)
            for x, own in zip(xs, values, strict=True):
                fill(x, own)

            def call(member, stream, outs=outs):
                member.allreduce(xs[member.rank], out=outs[member.rank], config=config, stream=stream)

            assert each_member(team, device, call) == [None] * ranks
            for out in outs:
                assert_same_bits(fetch(out), sum(values[1:], values[0]))


def test_a_member_may_overwrite_its_x_as_soon_as_its_call_returns():
    """On the emulator's threads, which run at their own pace."""

    def rounds(member, stream):
        x, out = member.empty(30_000, "f32"), member.empty(30_000, "f32")
        totals = []
        for number in range(12):
            x[:] = number + member.rank
            config = ("one_shot_block", "two_shot_block")[number % 2]
            totals.append(np.unique(member.allreduce(x, out=(None, out, x)[number % 3], config=config)).tolist())
        return totals

    with Team.local(3, **SMALL) as team:
        assert each_member(team, team._seat.peers.device, rounds) == [[[3 * n + 3] for n in range(12)]] * 3


@pytest.mark.parametrize("config", ["one_shot_block", "two_shot_block"])
def test_a_reduce_may_overwrite_the_roots_x(device, config):
    values = random((3, 20_000))
    load(device, "tile_min_reduce_f32", config)
    with Team.local(3, **SMALL) as team:
        x = holding(team, values)
        outs = [None, x[1], None]
        each_member(team, device, lambda m, s: m.reduce(x[m.rank], "min", 1, outs[m.rank], config=config, stream=s))
    assert_same_bits(fetch(x), [values[0], values.min(0), values[2]])


def test_every_collective_takes_the_heaps_arrays(device):
    values = random((2, 4, 6, 64))
    with Team.local(2, **SMALL) as team:
        x = holding(team, values)
        assert_same_bits(fetch(team.allgather(x, config="one_shot_block")), np.vstack(values))
        assert_same_bits(fetch(team.reduce(x, root=1)), values.sum(0))
        assert_same_bits(fetch(team.split_k_reduce(x)), team.split_k_reduce(values))
        out = team.empty(x.shape, "f32")
        assert_same_bits(fetch(team.epilogue(x, norm="rms", out=out).out), team.epilogue(values, norm="rms").out)


@pytest.mark.parametrize(
    ("stages", "name", "width", "config"),
    [
        ("rmsnorm", "f32", 1000, "two_shot_block_row_t128_g2"),
        ("swiglu_epilogue", "f16", 48, "two_shot_block_tile_t32_g1"),
        exhaustive("swiglu_epilogue", "f32", 4144, "two_shot_block_tile_t128_g2"),
        exhaustive("layernorm", "f16", 40_000, "two_shot_block_row_t256_g16_loop"),
    ],
)
def test_an_epilogue_reads_the_other_ranks_x_where_it_lies(device, entries, stages, name, width, config):
    """One rank's out is strided, and without a gate another's is its x."""
    op, values = opforge.get(f"tile_allreduce_{stages}_{name}_f32_{name}"), random((3, 9, width), name)
    with Team.local(3, heap_bytes=1024 * KIB, buffer_bytes=256 * KIB) as team:
        expected = op(values, team=team).out[0]
        x = team.empty(values.shape, name)
        fill(x, values)
        outs = [ordinary_like(x, expected.shape[::-1]).T, ordinary_like(x, expected.shape), x[2]]
        if "swiglu" in stages:
            outs[2] = ordinary_like(x, expected.shape)
        entries.clear()
        streams = [None if device.is_host else pytest.importorskip("torch").cuda.Stream() for _ in outs]
        launches = [
            op.bind(x[rank], team=team.member(rank), out=outs[rank], config=config, stream=streams[rank])
            for rank in range(3)
        ]
        each_member(team, device, lambda member, _: launches[member.rank]())
    assert len(entries) == 3 and all(entry.endswith("_from_heap") for entry in entries)
    for out in outs:
        assert_same_bits(fetch(out), expected)


def test_the_kernel_follows_from_where_each_call_has_its_arrays(device, entries):
    """One shape and one layout throughout, so only the places tell the plans apart."""
    op, values = opforge.Manifest().get(ALLREDUCE), random((2, 64))
    with Team.local(2, **SMALL) as team:
        x, out = holding(team, values), team.empty(values.shape, "f32")
        wide = ordinary_like(x, (2, team.heap_bytes // 4))
        plain_x, plain_out = wide[:, :64], wide[:, 64:128]
        fill(plain_x, values)
        for source, to in [(plain_x, plain_out), (x, out), (x, plain_out), (plain_x, out)] * 2:
            fill(to, np.zeros_like(values))
            assert_same_bits(fetch(op(source, team=team, out=to, config="two_shot_block")), values.sum(0))
    assert entries == ["dense", "dense_within_heap", "dense_from_heap", "dense"]


def test_no_plan_serves_a_team_whose_heaps_lie_elsewhere(device):
    """The teams' buffers, and the arrays' places, are alike."""
    load(device, ALLREDUCE, "two_shot_block")
    values = random((2, 4096))
    for heap_bytes in (64 * KIB, 128 * KIB):
        with Team.local(2, heap_bytes=heap_bytes, timeout=20) as team:
            x = holding(team, values)
            bystander = holding(team, np.ones((2, heap_bytes // 4 - 4096), "f"))
            own = list(x)

            def call(member, stream, own=own):
                member.allreduce(own[member.rank], out=own[member.rank], config="two_shot_block", stream=stream)

            assert each_member(team, device, call) == [None] * 2
        assert_same_bits(fetch(x), values.sum(0))
        assert (fetch(bystander) == 1).all()


@pytest.mark.parametrize("view", [np.s_[:, 3:11], np.s_[:, :, 8:], np.s_[:, 2, 1:], np.s_[:, :0], np.s_[:, 1, 1]])
def test_views_work_too(device, view):
    values = random((2, 12, 40))
    with Team.local(2, **SMALL) as team:
        x = holding(team, values)
        team.allreduce(x[view], out=x[view], config="two_shot_block")
    values[view] = values[view].sum(0)
    assert_same_bits(fetch(x), values)


def test_a_launch_that_was_bound_before_there_was_a_heap_still_runs():
    with Team.local(2, **SMALL) as team:
        early = opforge.get(ALLREDUCE).bind(np.ones((2, 8), "f"), team=team)
        x = holding(team, np.ones((2, 8), "f"))
        in_place = opforge.get(ALLREDUCE).bind(x, team=team, out=x, config="two_shot_block")
        assert (early() == 2).all() and (in_place() == 2).all() and (in_place() == 4).all()


def test_room_comes_back_when_an_array_and_its_views_are_gone(device):
    with Team.local(2, heap_bytes=64 * KIB) as team:
        first, second = team.empty((2, 32 * KIB), "s8"), team.empty((2, 31 * KIB), "s8")
        start, view = address(first), first[1, 5:]
        del first
        with pytest.raises(
            MemoryError, match=r"no room for 2,000 bytes .* of its 65,536, the largest free stretch is 1,024"
        ):
            team.empty((2, 1000), "bf16")
        del view
        assert address(team.empty((2, 1000), "bf16")) == start != address(second)


def test_arrays_are_aligned_and_apart_and_outlive_their_team(device):
    with Team.local(3, **SMALL) as team:
        arrays = [holding(team, np.full((3, *shape), 5 + n, "f")) for n, shape in enumerate([(), (0,), (65,), (3, 7)])]
    del team
    gc.collect()
    Team.local(2).close()
    for number, array in enumerate(arrays):
        assert address(array) % 256 == 0 and (fetch(array) == 5 + number).all()


def test_a_team_takes_its_heap_at_the_first_array_and_closing_frees_it(device, monkeypatch):
    held, allocate = weakref.WeakKeyDictionary(), device.allocate

    def noting(nbytes):
        held[buffer := allocate(nbytes)] = nbytes
        return buffer

    monkeypatch.setattr(device, "allocate", noting)
    with Team.local(2, heap_bytes=64 * KIB) as team:
        assert 128 * KIB not in held.values() and team.heap_bytes == 64 * KIB
        team.empty((2, 1), "f32")
        assert 128 * KIB in held.values()
    assert 128 * KIB not in held.values()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float32", "uint8"])
def test_a_torch_dtype_gives_a_tensor_that_no_default_device_moves(device, name):
    torch = pytest.importorskip("torch")
    with Team.local(2, **SMALL) as team, torch.device("meta"):
        whole, own = team.empty((2, 1, 5), getattr(torch, name)), team.member(1).empty([3, 5], getattr(torch, name))
    assert whole.dtype == own.dtype == getattr(torch, name) and whole.is_cpu == device.is_host
    assert whole.shape == (2, 1, 5) and own.is_contiguous() and own.data_ptr() == whole[1].data_ptr() + 256


def test_a_gemm_writes_straight_into_the_heap_eagerly_and_compiled(device):
    torch = pytest.importorskip("torch")
    place = "cpu" if device.is_host else "cuda"
    a, b = (torch.randint(-3, 4, (2, *shape), device=place).bfloat16() for shape in ((16, 8), (8, 64)))

    def layer(a, b):
        y = team.empty((2, 16, 64), torch.bfloat16)
        torch.bmm(a, b, out=y)
        return team.allreduce(y, out=y, config="two_shot_block") + 1

    with Team.local(2, **SMALL) as team:
        for function in (layer, torch.compile(layer, backend="aot_eager")):
            assert (function(a, b) == (a @ b).sum(0) + 1).all()


@pytest.mark.gpu
def test_a_numpy_dtype_gives_a_cupy_array(monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.delenv("OPFORGE_DEVICE")
    with Team.local(2, **SMALL) as team:
        x = team.empty((2, 4096), np.float16)
        x[...] = 3
        assert isinstance(x, cupy.ndarray) and (team.allreduce(x, out=x, config="two_shot_block") == 6).all()


@pytest.mark.gpu
def test_a_graph_replays_a_gemm_and_its_allreduce(monkeypatch):
    import torch

    monkeypatch.delenv("OPFORGE_DEVICE")
    a, b, graph = torch.ones(8, 256, 16, device="cuda"), torch.ones(8, 16, 4096, device="cuda"), torch.cuda.CUDAGraph()
    with Team.local(8, timeout=5) as team:
        y = team.empty((8, 256, 4096), torch.float32)
        team.allreduce(torch.bmm(a, b, out=y), out=y)
        with torch.cuda.graph(graph):
            team.allreduce(torch.bmm(a, b, out=y), out=y)
        for value in range(50):
            a.fill_(value)
            graph.replay()
            assert (y == 8 * 16 * value).all()


@pytest.mark.parametrize("config", ["one_shot_eager", "one_shot_block", "two_shot_block"])
@pytest.mark.parametrize("odd", ["another array", "a later slice", "an ordinary array", "a transpose", "another out"])
def test_ranks_with_arrays_at_different_places_get_an_error_and_no_number(device, config, odd):
    load(device, ALLREDUCE, config)
    team = Team.local(2, timeout=1e5, heap_bytes=64 * KIB)
    x, other, out = (holding(team, np.ones((2, 17, 16), "f")) for _ in range(3))
    odd_calls = {
        "another array": (other[1, :16], out[1, :16]),
        "a later slice": (x[1, 1:], out[1, :16]),
        "an ordinary array": (ordinary_like(x[1, :16]), out[1, :16]),
        "a transpose": (x[1, :16].T, out[1, :16]),
        "another out": (x[1, :16], other[1, :16]),
    }
    xs, outs = zip((x[0, :16], out[0, :16]), odd_calls[odd], strict=True)
    each_member(team, device, lambda m, stream: m.allreduce(xs[m.rank], out=outs[m.rank], config=config, stream=stream))
    with pytest.raises(ValueError, match=r"ranks [01] and [01] disagree .* places in the heap"):
        team.synchronize()
    assert all(np.isnan(fetch(each)).all() for each in outs)
    team.close()


@pytest.mark.parametrize("method", ["allgather", "reduce", "split_k_reduce", "epilogue"])
def test_every_collective_compares_the_places_of_its_input(method):
    team = Team.local(2, **SMALL)
    arrays = [holding(team, np.ones((2, 4, 16), "f")) for _ in range(2)]
    errors = each_member(team, team._seat.peers.device, lambda m, _: getattr(m, method)(arrays[m.rank][m.rank]))
    assert all(isinstance(error, ValueError) and "places in the heap" in str(error) for error in errors)


@pytest.mark.parametrize("config", ["one_shot_block", "two_shot_block"])
def test_an_absent_rank_leaves_nan_in_all_of_out(device, config):
    load(device, ALLREDUCE, config)
    team = Team.local(3, timeout=1, heap_bytes=1024 * KIB)
    x, out = (holding(team, np.ones((3, 70_000), "f")) for _ in range(2))
    each_member(team, device, lambda m, s: m.allreduce(x[m.rank], out=out[m.rank], config=config, stream=s), (0, 2))
    with pytest.raises(RuntimeError, match="rank 1 did not come"):
        team.synchronize()
    assert np.isnan(fetch(out)[::2]).all() and (fetch(out)[1] == 1).all()
    team.close()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda team: team.empty((3, 8), "f32"), ValueError, "first axis of its 2 ranks"),
        (lambda team: team.empty((), "f32"), ValueError, "first axis of its 2 ranks"),
        (lambda team: team.empty((2, -1), "f32"), ValueError, "none of them negative"),
        (lambda team: team.empty((2,) * 33, "f32"), ValueError, "up to 32 extents"),
        (lambda team: team.empty((2, 1.5), "f32"), TypeError, r"shape is \(2, 1.5\)"),
        (lambda team: team.empty("f32", (2, 8)), TypeError, "not a supported element type"),
        (lambda team: team.empty((2, 8), None), TypeError, "dtype is None"),
        (lambda team: team.empty((2, 8), np.uint16), TypeError, "not a supported element type"),
        (lambda team: team.empty((2, 1 << 40), "f32"), MemoryError, "more heap_bytes"),
        (lambda team: team.empty((2, 0, 1 << 70), "f32"), MemoryError, "no heap has room"),
        (lambda team: team.close() or team.empty((2, 8), "f32"), ValueError, "the team is closed"),
        (lambda team: team.allreduce(team.empty((2, 8), "f32")[::-1]), ValueError, "x is at different places"),
        (lambda team: team.allreduce(team.empty((2, 2, 8), "f32")[0]), ValueError, "x is at different places"),
        (lambda team: team.epilogue(team.empty((2, 2, 8), "f32")[0]), ValueError, "x is at different places"),
        (lambda team: team.member(0).allreduce(team.empty((2, 8), "f32")[1]), ValueError, "heap of rank 1, and this"),
        (lambda team: team.allreduce((x := team.empty((2, 16), "f32"))[:, :8], out=x[:, 4:12]), ValueError, "overlaps"),
        (lambda team: Team.local(2, heap_bytes=1000), ValueError, "heap_bytes is 1000; pass a multiple of 32 KiB"),
        (lambda team: Team.local(2, heap_bytes=1 << 41), ValueError, "up to 1024 GiB"),
    ],
)
def test_a_wrong_call_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught, Team.local(2) as team:
        call(team)
    assert isinstance(caught.value, opforge.OpforgeError)


def test_a_heap_that_the_device_has_no_room_for_leaves_the_team_usable(monkeypatch):
    def refuse(nbytes):
        raise opforge.errors.TooLargeError("no room")

    with Team.local(2) as team:
        monkeypatch.setattr(team._seat.peers.device, "allocate", refuse)
        with pytest.raises(MemoryError, match="heap_bytes of 268,435,456 a rank cannot be had: no room"):
            team.empty((2, 8), "f32")
        assert (team.allreduce(np.ones((2, 8), dtype("bf16"))) == 2).all()


def test_the_profiler_tells_the_places_apart_and_a_tuned_choice_serves_only_its_own(device, cli, monkeypatch, entries):
    problems = "--ranks=2 --m=2 --n=64 --heap=none,x,both"
    cli(f"profile --kernels={ALLREDUCE} {problems} --configs=two_shot_block --json=r.jsonl")
    rows = json_rows("r.jsonl")
    assert [row["disposition"] for row in rows] == ["passed"] * 3
    assert [row["problem_class"].partition("<=128")[2] for row in rows] == ["", " heap=x", " heap=both"]

    monkeypatch.setenv("OPFORGE_TUNING", "table.json")
    winner = tuning.Winner(device.target.name, ALLREDUCE, rows[2]["problem_class"], "two_shot_block", "", 1.0)
    tuning.add_winners(tuning.table_path(), [winner])
    with Team.local(2, **SMALL) as team:
        x, op = holding(team, np.ones((2, 2, 64), "f")), opforge.Manifest().get(ALLREDUCE)
        entries.clear()
        op(x, team=team, out=x)
        op(x, team=team)
    assert entries == ["dense_within_heap", "dense"]
