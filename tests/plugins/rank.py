"""One rank of test_process_group.py: python rank.py SCENARIO[,SCENARIO] DEVICE TRANSPORT"""

import os
import sys
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import opforge

scenarios, device, transport = sys.argv[1:]
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
x = torch.randn(ranks, 4, 37, 600, generator=torch.Generator().manual_seed(0)).to(device)
own = x[rank]


def make_team(timeout=60, group=None):
    team = opforge.Team.from_process_group(group, timeout=timeout, buffer_bytes=256 << 10, transport=transport)
    assert (team.transport, team.rank, team.ranks) == (transport, dist.get_rank(group), dist.get_world_size(group))
    return team


def results():
    with make_team() as team:
        for dtype in (torch.float32, torch.bfloat16):
            wide = x.to(dtype).float()
            assert torch.equal(team.allreduce(own.to(dtype)), sum(wide).to(dtype))
            assert torch.equal(team.allreduce(own.to(dtype).mT, "min"), wide.amin(0).to(dtype).mT)
        held = own.clone()
        assert team.allreduce(held, out=held) is held and torch.equal(held, sum(x))
        assert team.reduce(own, "max", 1, held) is held and torch.equal(held, x.amax(0) if rank == 1 else sum(x))
        assert (team.reduce(own[0, 0, 0]) is None) == (rank != 0) and team.allreduce(own[:0]).numel() == 0
        assert torch.equal(team.allgather(own), x.flatten(0, 1))
        assert torch.equal(team.allgather(own[0], x.new_empty(37, 600 * ranks)), torch.cat(list(x[:, 0]), 1))
        assert torch.equal(team.allgather(own[0, :1, 1]), x[:, 0, 0, 1])
        epilogue = {"bias": x[0, 0, 0], "alpha": 0.3, "activation": "silu", "out_dtype": "bf16"}
        total = sum(sum(each) for each in x)
        assert torch.equal(team.split_k_reduce(own, **epilogue), opforge.split_k_reduce(total[None], **epilogue))
        narrow = x[:, 0, :3].bfloat16()  # Its type is the working type, which the f32 sums would not give.
        normed = team.epilogue(narrow[rank], norm="rms", normed=True, out_dtype="f32").normed
        assert torch.equal(normed, opforge.epilogue(narrow, axis=0, norm="rms").out)
        with pytest.raises(ValueError, match="root is 5"):
            team.reduce(own, root=5)
        with pytest.raises(ValueError, match="no configuration"):
            team.allreduce(own, config="bogus")
        with pytest.raises(ValueError, match="out overlaps x"):
            team.allreduce(held[:3], out=held[1:])
    with pytest.raises(ValueError, match="closed"):
        team.allreduce(own)

    for odd in (own[:2], own.half()):
        with pytest.raises(ValueError, match="disagree"), make_team() as team:
            team.allreduce(odd if rank == 1 else own)
    with pytest.raises(ValueError, match="disagree on buffer_bytes"):
        opforge.Team.from_process_group(buffer_bytes=(rank + 1) << 16)

    in_the_heap()

    pair = dist.new_group([ranks - 2, ranks - 1])
    if rank >= ranks - 2:
        with make_team(group=pair) as team:
            assert torch.equal(team.allreduce(own), x[-2] + x[-1])
    falls_back = pytest.warns(UserWarning, match="process_group transport: a rank has no GPU")
    # Even after a team that left a rank out.
    with falls_back if device == "cpu" else nullcontext(), opforge.Team.from_process_group() as team:
        assert torch.equal(team.allreduce(own), sum(x))


def in_the_heap():
    with make_team() as team:
        held, out = team.empty(own.shape, torch.float32), team.empty(own.shape, "f32")
        assert held.device == own.device
        held.copy_(own)
        assert torch.equal(team.allreduce(held), sum(x)) and torch.equal(team.allgather(held), x.flatten(0, 1))
        assert torch.equal(team.allreduce(held, out=out), sum(x))
        normed = team.epilogue(held, norm="rms", config="two_shot_block_row_t128_g2").out
        assert torch.equal(normed, opforge.epilogue(x, axis=0, norm="rms").out)
        assert torch.equal(team.allreduce(held, "max", out=held), x.amax(0))
        with pytest.raises(MemoryError, match="no room for 1,073,741,824 bytes"):
            team.empty(1 << 28, "f32")
        with pytest.raises(ValueError, match=r"ranks 0 and 1 disagree .* shape \(8,\), and .* shape \(9,\)"):
            team.empty(8 + (rank == 1), "f32")
        # One rank is slow to let an array go, and all must still put the next at one place.
        lingering = out if rank == 1 else None
        del out
        assert torch.equal(team.allreduce(team.empty(own.shape, "f32").copy_(own)), sum(x))
        del lingering
    for other in (lambda team: team.empty(own.shape, "f32"), lambda team: own):
        with pytest.raises(ValueError, match=r"disagree.*heap"), make_team() as team:
            arrays = team.empty(own.shape, "f32"), other(team)
            team.allreduce(arrays[rank == 1])
    with pytest.raises(ValueError, match="disagree on heap_bytes"):
        opforge.Team.from_process_group(heap_bytes=(rank + 1) << 16)


def killed():
    with make_team() as team:
        team.allreduce(own)  # Compiles, so that the deadline can be short.
    team = make_team(timeout=5)
    team.allreduce(own)
    team.synchronize()
    if rank == 1:
        os.kill(os.getpid(), 9)
    with pytest.raises(RuntimeError, match="rank 1 did not come"), team:
        team.allreduce(own)
    assert own.sum().isfinite()


def late():
    """Rank 1 comes after the others have given up, and must not go on alone."""
    time.sleep(4 * (rank == 1))
    with pytest.raises(RuntimeError, match="rank 1 did not come"):
        make_team(timeout=2)
    with make_team() as team:
        assert torch.equal(team.allreduce(own), sum(x))


for scenario in scenarios.split(","):
    globals()[scenario]()
print("done", flush=True)
os._exit(0)  # Tearing the group down would wait for a rank that is gone.
