"""Teams of real processes, over gloo on loopback. On a GPU they share it, and map each other's memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import exhaustive, json_rows

import opforge

torch = pytest.importorskip("torch")
RANK = Path(__file__).parent / "plugins" / "rank.py"
SETTINGS = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
ON_CPU = ("cpu", "process_group")
TRANSPORTS = [ON_CPU, *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("peer", "process_group"))]


def settings(place):
    return SETTINGS | ({"CUDA_VISIBLE_DEVICES": ""} if place == "cpu" else {"OPFORGE_DEVICE": ""})


def torchrun(python, ranks, place, *arguments):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return python(*launcher, *arguments, **settings(place)).stdout


@pytest.mark.parametrize("ranks", [exhaustive(2), 3])
@pytest.mark.parametrize(("place", "transport"), TRANSPORTS)
def test_every_call_gives_the_same_bits_and_disagreement_is_an_error(python, ranks, place, transport):
    assert torchrun(python, ranks, place, RANK, "results", place, transport).count("done") == ranks


@pytest.mark.parametrize(
    ("scenario", "place", "transport"),
    [("late,killed", *ON_CPU), pytest.param("killed", "cuda", "peer", marks=pytest.mark.gpu)],
)
def test_a_rank_that_is_late_or_killed_is_named(scenario, place, transport):
    # As torchrun does, but it would stop the survivors.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "3"}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"} | settings(place)
    command = [sys.executable, RANK, scenario, place, transport]
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True)
        for rank in range(3)
    ]
    try:
        assert [process.communicate(timeout=200)[0] for process in processes][::2] == ["done\n"] * 2
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("place", [exhaustive("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_profiler_runs_on_the_real_ranks(python, tmp_path, place):
    flags = "profile --operation=collective --m=3 --n=104 --heap=none,both --configs=default --json=r.jsonl"
    assert torchrun(python, 2, place, "-m", "--", "opforge", *flags.split()).count("10 passed") == 1
    for row in json_rows(tmp_path / "r.jsonl"):
        assert row["arguments"]["ranks"] == 2 and row["runtime_ms"] > 0
        assert (row["configuration"] == "process_group") == (place == "cpu")


@pytest.mark.parametrize(("place", "ranks"), [exhaustive("cpu", 2), pytest.param("cuda", 3, marks=pytest.mark.gpu)])
def test_the_self_test(python, place, ranks):
    printed = torchrun(python, ranks, place, "-m", "opforge", "self-test", f"--calls={40 if place == 'cpu' else 200}")
    assert printed.count("all right") == ranks and ("peer transport" in printed) == (place == "cuda")
    assert printed.count("the peer protocol went untested, since this rank has no GPU") == ranks * (place == "cpu")


@pytest.mark.gpu
def test_the_example_under_torchrun(python):
    example = Path(__file__).parent.parent / "examples" / "tile_allreduce.py"
    assert torchrun(python, 2, "cuda", example).count("largest error") == 2


def test_with_no_process_group():
    with pytest.raises(ValueError, match="call init_process_group first"):
        opforge.Team.from_process_group()
