"""A kernel of your own, tile_allreduce.cu, that computes a tile and all-reduces it from inside.

python examples/tile_allreduce.py                           four ranks on one GPU; with none, it only compiles
torchrun --nproc-per-node=gpu examples/tile_allreduce.py    a rank on each GPU
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from cuda.core import Device, LaunchConfig, Program, ProgramOptions, launch

import opforge

M, N, K = 50, 72, 96
source = (
    Path(__file__)
    .with_suffix(".cu")
    .read_text()
    .replace('#include "collective.cuh"', opforge.device_header("collective"))
)
if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (7, 5):
    Program(source, "c++", ProgramOptions(arch="sm_90", std="c++17")).compile("cubin")
    print("The kernel compiles. Running it takes a GPU of sm_75 or later.")
    sys.exit()

gpu = Device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
gpu.set_current()
torch.cuda.set_device(gpu.device_id)
kernel = (
    Program(source, "c++", ProgramOptions(arch=f"sm_{gpu.arch}", std="c++17"))
    .compile("cubin")
    .get_kernel("gemm_allreduce")
)

if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    team = opforge.Team.from_process_group(transport="peer")
    members = [team]
else:
    team = opforge.Team.local(4)
    members = [team.member(rank) for rank in range(team.ranks)]

with team:
    torch.manual_seed(0)
    a, b = torch.randn(team.ranks, M, K).cuda(), torch.randn(team.ranks, K, N).cuda()
    results, streams = torch.zeros(len(members), M, N, device="cuda"), [gpu.create_stream() for _ in members]
    torch.cuda.synchronize()
    config = LaunchConfig(grid=(-(-N // 16), -(-M // 16)), block=(16, 16))
    for member, c, stream in zip(members, results, streams, strict=True):
        pointers = member.handle, a[member.rank].data_ptr(), b[member.rank].data_ptr(), c.data_ptr()
        launch(stream, config, kernel, *pointers, *map(np.int32, (M, N, K)))
    team.synchronize()

error = (results - (a.double() @ b.double()).sum(0)).abs().max().item()
print(f"{team}: largest error {error:.1e}")
assert error < 1e-3
