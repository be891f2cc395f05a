"""Which transport a team gets on machines that are not here: two ranks' answers and their GPUs are stood in for."""

import warnings
from types import SimpleNamespace

import pytest

import opforge
from opforge.runtime.device import Buffer, open_device
from opforge.runtime.heap import abandoned
from opforge.teams import joining

torch = pytest.importorskip("torch")
roll_call = pytest.importorskip("opforge.teams.roll_call")


class ReachedRendezvous(Exception):
    pass


@pytest.fixture
def node(monkeypatch):
    """Rank 0 of two. Rank 1 answers as rank 0 does, but for `other`."""
    node = SimpleNamespace(other={"uuid": "GPU 1"}, has_atomics=True, answer=lambda said: said)

    class RollCall(roll_call.RollCall):
        rank, ranks, timeout = 0, 2, 1

        def __init__(self, group, timeout):
            pass

        def __call__(self, said):
            return [said, said | node.other if isinstance(said, dict) else node.answer(said)]

    def properties(ordinal=0):
        return SimpleNamespace(uuid=f"GPU {ordinal}", name="X", multi_processor_count=8)

    def allocate(*arguments):
        raise ReachedRendezvous

    symmetric = node.symmetric = SimpleNamespace(_SymmetricMemory=SimpleNamespace(empty_strided_p2p=allocate))
    gpu = SimpleNamespace(has_native_atomics_with=lambda ordinal: node.has_atomics)
    monkeypatch.setattr("opforge.teams.roll_call.RollCall", RollCall)
    monkeypatch.setattr(joining, "why_no_gpu", lambda: None)
    monkeypatch.setattr(joining, "open_device", lambda ordinal: gpu)
    monkeypatch.setattr(joining, "import_module", lambda name: torch if name == "torch" else symmetric)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield node
    torch.distributed.destroy_process_group()


def test_like_gpus_with_native_atomics_share_memory(node):
    with pytest.raises(ReachedRendezvous):
        opforge.Team.from_process_group()


@pytest.mark.parametrize(
    ("other", "has_atomics", "reason"),
    [
        ({}, False, "a link to rank 1's GPU has no native atomics"),
        ({"uuid": "GPU 5"}, True, "rank 1's GPU is hidden"),
        ({"uuid": None}, True, "a rank has no GPU"),
        ({"host": "elsewhere"}, True, "several nodes"),
        ({"model": ["Y", 8]}, True, "several models"),
    ],
)
def test_a_fall_back_warns_with_its_reason(node, other, has_atomics, reason):
    node.other |= other
    node.has_atomics = has_atomics
    with pytest.warns(UserWarning, match=reason) as caught:
        assert opforge.Team.from_process_group().transport == "process_group"
    assert [warning.filename for warning in caught] == [__file__]


def test_asking_for_the_process_group_gives_no_warning(node):
    with warnings.catch_warnings(action="error"):
        assert opforge.Team.from_process_group(transport="process_group").transport == "process_group"


def test_insisting_on_peers_goes_ahead_without_native_atomics_but_warns(node):
    node.has_atomics = False
    with pytest.warns(UserWarning, match="does not promise.*no native atomics"), pytest.raises(ReachedRendezvous):
        opforge.Team.from_process_group(transport="peer")


@pytest.mark.parametrize(("version", "hangs"), [("2.13.0+cu130", True), ("2.16.0", False), ("3.0.0a0", False)])
def test_a_team_that_left_a_rank_out_matters_only_to_an_older_torch(node, monkeypatch, version, hangs):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(joining, "_rendezvous_made", 1)
    node.other["rendezvous"] = 0 if hangs else None
    refused = pytest.raises(opforge.OpforgeError, match="cannot be used: some ranks have joined more teams")
    with refused if hangs else pytest.raises(ReachedRendezvous):
        opforge.Team.from_process_group(transport="peer")


@pytest.fixture
def team(node, monkeypatch):
    """Rank 0 of two, whose symmetric memory is the host's. `node.made` has both ranks' tensors of each rendezvous."""
    node.made = []

    def rendezvous(memory, group):
        node.made.append((memory, torch.empty_like(memory)))
        return SimpleNamespace(buffer_ptrs=[each.data_ptr() for each in node.made[-1]])

    node.symmetric.rendezvous = rendezvous
    node.symmetric._SymmetricMemory.empty_strided_p2p = lambda shape, _, dtype, device: torch.empty(shape, dtype=dtype)
    monkeypatch.setattr(joining, "_rendezvous_made", 0)
    monkeypatch.setattr(joining, "_why_no_atomics", lambda ordinal, uuids: None)
    monkeypatch.setattr(joining, "open_device", lambda ordinal: open_device(None))
    monkeypatch.setattr(torch, "__version__", "2.13.0")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda ordinal: None)
    with opforge.Team.from_process_group(heap_bytes=1 << 20) as team:
        yield team


def test_the_first_array_maps_every_ranks_heap(node, team):
    heap = team._seat.peers.heap
    assert len(node.made) == 1
    blocks = [heap.take(300, 0, "an array") for _ in range(2)]
    _, (own, other) = node.made
    assert own.nbytes == 1 << 20 and blocks[1].address == own.data_ptr() + 512
    located = heap.locate(team._seat.layout, {"x": blocks[1].address})
    assert located.places == (("x", (0, 512)),) and located.heap_offsets == (0, other.data_ptr() - own.data_ptr())


def test_a_heap_is_refused_where_its_rendezvous_would_hang(node, team):
    node.answer = lambda said: said + 1 if type(said) is int else said
    with pytest.raises(opforge.OpforgeError, match="cannot make its heap: some ranks have joined more teams"):
        team.empty(8, "f32")


def test_another_ranks_lack_of_memory_is_named(node, team):
    node.answer = lambda said: "rank 1: out of memory" if said is None else said
    with pytest.raises(MemoryError, match="heap_bytes of 1,048,576 a rank cannot be had: rank 1: out of memory"):
        team.empty(8, "f32")


def test_a_team_of_either_transport_frees_what_earlier_ones_left(node, team):
    for transport in ("process_group", "peer"):
        abandoned.append([Buffer(0)])
        opforge.Team.from_process_group(transport=transport).close()
        assert not abandoned
