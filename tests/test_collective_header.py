"""The collective header's functions, in a kernel that includes nothing else of opforge."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory
from helpers import assert_same_bits, exhaustive, random

import opforge
from opforge.generator import Definition, Entry, Family, Field, Launch, Parameters, Plan, Problem, Tensor, element_type

SCOPES = {"thread": 1, "warp": 32, "warpgroup": 128, "block": 256}
NUMBERS = ("m", "n", "rows", "columns", "tiles_down", "tiles_across", "src_by_column", "dst_by_column", "misuse")
UNTOUCHED = -7


@dataclass(frozen=True)
class Tiles(Problem):
    numbers: dict


class EveryCall(Definition):
    template, configurations, description = Path(__file__).parent / "plugins" / "tiles.cu.j2", tuple(SCOPES), ""
    updated = ("team",)

    def __init__(self, name):
        self.name, self.elements, self.header = (
            f"tiles_{name}",
            [element_type(name)],
            opforge.device_header("collective"),
        )
        fields = [
            Field.pointer("team", None, writable=True),
            Field.pointer("x", name),
            Field.pointer("out", name, writable=True),
        ]
        parameters = Parameters("Arguments", fields + [Field.value(number, "s32") for number in NUMBERS])
        self.entry = Entry("kernel", "every_call", parameters, 256, ranks_along_x=True)

    def entries(self, configuration):
        return [self.entry]

    def tilers(self, configuration):
        return {}

    def check_calls(self):
        return []

    def problem(self, x, team, boundary, by_column=(0, 0), misuse=0):
        ranks, down, across, *tile = x.shape
        out = Tensor.dense(x.element, (ranks, down, across, 15, *tile))
        numbers = dict(zip(NUMBERS, (*boundary, *tile, down, across, *by_column, misuse), strict=True))
        return Tiles({"x": x, "team": team, "out": out}, numbers)

    def plan(self, scope, problem, target):
        ranks, down, across, *_ = problem.tensors["x"].shape
        grid = ranks, -(-down * across * SCOPES[scope] // 256)
        return Plan(
            [Launch(self.entry, grid, {"x": "x", "out": "out", "team": "team", **problem.numbers}, block=(64, 2, 2))]
        )


DEFINITIONS = [EveryCall(name) for name in ("f16", "bf16", "f32")]
MANIFEST = opforge.Manifest()
MANIFEST.register(Family("tiles", [], lambda: DEFINITIONS))


@pytest.mark.parametrize(
    ("scope", "name"),
    [
        exhaustive("thread", "f32"),
        ("warp", "f16"),
        exhaustive("warpgroup", "bf16"),
        ("block", "f32"),
        exhaustive("block", "bf16"),
    ],
)
@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_every_operation_and_algorithm_on_ragged_tiles(device, scope, name, ranks):
    x = random((ranks, 2, 3, 8, 16), name)
    x[1, 0, 0, 0, 0] = np.nan
    wide = x.astype(np.float32)
    total, largest, least = wide.sum(0), wide.max(0), wide.min(0)
    with opforge.Team.local(ranks, timeout=20) as team:
        for boundary, by_column in (((16, 48), (0, 0)), ((13, 21), (0, 1)), ((8, 43), (1, 1)), ((11, 40), (1, 0))):
            out = MANIFEST.get(f"tiles_{name}")(x, team, boundary, by_column, config=scope)
            rows, columns = np.arange(16).reshape(2, 1, 8, 1), np.arange(48).reshape(3, 1, 16)
            inside = (rows < boundary[0]) & (columns < boundary[1])
            # The gathered tiles are read out along rows, two to a band.
            senders = (0, 4, 1, 5, 2, 6, 3, 7) if by_column[1] else range(8)
            for rank in range(ranks):
                expected = [total, total, largest, least, *([total, largest, least] if rank == 1 else [UNTOUCHED] * 3)]
                expected += [wide[sender] if sender < ranks else UNTOUCHED for sender in senders]
                for number, values in enumerate(expected):
                    assert_same_bits(out[rank, :, :, number], np.where(inside, values, UNTOUCHED))


@pytest.mark.parametrize(
    ("misuse", "message"),
    list(
        enumerate(
            [
                "root that is out",
                "not in the team's buffer",
                "overlaps src",
                "no room",
                "4096 calling",
                "disagree",
                "overlaps src",
                "overlaps src",
            ],
            1,
        )
    ),
)
def test_misuse_inside_a_kernel_is_reported(device, misuse, message):
    with pytest.raises(ValueError, match=message), opforge.Team.local(2, timeout=20) as team:
        MANIFEST.get("tiles_f32")(random((2, 1, 1, 2, 4)), team, (2, 4), misuse=misuse, config="block")


def test_tiles_side_by_side_in_one_matrix_do_not_overlap(device):
    with opforge.Team.local(2, timeout=20) as team:
        out = MANIFEST.get("tiles_f32")(np.ones((2, 1, 1, 2, 4), "f"), team, (2, 4), misuse=9, config="block")
    assert (out[:, 0, 0, 0] == [2, 2, 4, 4]).all()


FENCED = {"st.release.sys", "ld.acquire.sys"}
EAGER = FENCED | {"st.relaxed.sys", "ld.relaxed.sys"}


@pytest.mark.parametrize(
    ("name", "config", "accesses"),
    [
        exhaustive("tiles_bf16", "warpgroup", FENCED),
        ("tile_sum_allreduce_bf16", "two_shot_block", FENCED),
        ("tile_allgather_f32", "one_shot_thread", FENCED),
        exhaustive("tile_split_k_allreduce_f32_f32_bf16", "one_shot_warp", FENCED),
        ("tile_sum_allreduce_bf16", "one_shot_eager", EAGER),
        exhaustive("tile_split_k_allreduce_f32_f32_bf16", "two_shot_eager", EAGER),
    ],
)
def test_the_ptx_has_system_scope_and_no_read_only_loads(name, config, accesses):
    source = (MANIFEST if name == "tiles_bf16" else opforge).get(name).source(config)
    headers = find_nvidia_header_directory("cudart")
    options = [b"-arch=compute_90", b"-std=c++17", b"-default-device", f"-I{headers}".encode()]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, len(options), options) == (0,)
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    kernels = ptx.decode().split(".entry")[1:]
    assert kernels
    for kernel in kernels:
        ordered = re.findall(r"\b(?:ld|st)\.(?:acquire|release|relaxed)\.\w+", kernel)
        assert set(ordered) == accesses
        assert "%globaltimer" in kernel and not re.search(r"ld\.global\S*\.nc", kernel)
