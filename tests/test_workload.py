"""OPFORGE_RECORD, and the commands that take its list."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import F32, PLAIN, json_rows

import opforge
from opforge.manifest import tuning
from opforge.manifest.call_text import call_from_text, call_text
from opforge.manifest.operation import definition_of
from opforge.manifest.registry import families
from opforge.profiler.space import default_arguments, example_call

PROGRAM = """
import numpy as np, opforge
w = np.ones((4, 40, 72), np.float32)
for m in (17, 18, 17, 40):
    opforge.split_k_reduce(w[:, :m].copy())
opforge.split_k_reduce(w[:, :5, 1::2])
opforge.epilogue(w[:, :3], activation="relu", norm="layer", norm_weight=w[0, 0].astype(np.float16))
"""


def recorded(path="calls.csv"):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def recording(cli, monkeypatch):
    monkeypatch.setenv("OPFORGE_RECORD", str(Path("calls.csv").resolve()))


def test_a_recorded_program_is_profiled_built_and_then_never_compiles(device, cli, python, tmp_path):
    for _ in range(2):
        python("-c", PROGRAM, OPFORGE_RECORD="calls.csv")
    rows = recorded()
    assert [(row["m"], row["n"], row["partitions"]) for row in rows] == [
        *(("17", "72", "4"), ("40", "72", "4")),
        *(("5", "36", "4"), ("12", "72", "1")),
    ]
    assert rows[2]["kernels"].endswith("/strided")

    cli("profile --testlist-file=calls.csv --configs=default --profiling-enabled=false --json=r.jsonl")
    profiled = json_rows("r.jsonl")
    assert [(row["disposition"], row["problem_class"]) for row in profiled] == [
        ("passed", row["class"]) for row in rows
    ]
    assert ["recorded call" in row["arguments"] for row in profiled] == [False, False, True, True]

    # Tuning moves the strided call to a kernel that neither the record nor the flags would name.
    other = next(c for c in opforge.get(F32).configurations if c.vector == 1 and str(c) not in rows[2]["kernels"])
    tuning.add_winners(
        tmp_path / "table.json", [tuning.Winner(device.target.name, F32, rows[2]["class"], str(other), "", 1)]
    )
    settings = {
        "OPFORGE_CACHE_DIR": str(tmp_path / "cache"),
        "OPFORGE_TUNING": "table.json",
        "OPFORGE_COMPILE": "never",
    }
    assert "forbids compiling" in python("-c", PROGRAM, status=1, **settings).stderr
    built = python("-m", "opforge", "build", "--testlist-file=calls.csv", *["--arch=host"] * device.is_host, **settings)
    assert int(built.stdout.split()[0]) == len({row["kernels"] for row in rows}) + 1
    python("-c", PROGRAM, **settings)


def test_processes_share_the_file(cli, recording):
    programs = [subprocess.Popen([sys.executable, "-c", PROGRAM]) for _ in range(3)]
    assert [program.wait() for program in programs] == [0] * 3 and len(recorded()) == 4


def test_each_form_of_call_has_a_row_in_the_file_that_was_first_named(cli, python):
    program = """
import os, numpy as np, opforge
x = np.ones((4, 6, 128), np.float32)
opforge.reduce(x, "max", axis=2)
os.mkdir("elsewhere"), os.chdir("elsewhere")
opforge.reduce(x, "max", axis=2, keepdims=False, out=np.empty((4, 6), np.float32))
opforge.reduce(x, "max", axis=2, keepdims=True)
opforge.reduce(x.reshape(24, 128), "max", axis=1)
"""
    python("-c", program, OPFORGE_RECORD="calls.csv")
    assert len(recorded()) == 3 and len({(row["class"], row["kernels"]) for row in recorded()}) == 1


def test_the_profilers_own_calls_are_left_out(cli, recording):
    cli(f"profile --kernels={F32} --configs=default --m=1 --n=8 --in-process")
    assert not Path("calls.csv").exists()


@pytest.mark.parametrize("path", ["absent/calls.csv", ".", "notes.csv"])
def test_a_file_that_cannot_be_added_to_gives_one_warning(cli, monkeypatch, path):
    Path("notes.csv").write_text("a,b\n1,2\n")
    monkeypatch.setenv("OPFORGE_RECORD", str(Path(path).resolve()))
    with pytest.warns(UserWarning, match="cannot be added to") as warned:
        assert all((opforge.split_k_reduce(np.ones((2, n), np.float32)) == 2).all() for n in (8, 800))
    assert len(warned) == 1 and Path("notes.csv").read_text() == "a,b\n1,2\n"


def test_an_edited_row_goes_by_its_flags_however_it_is_saved(cli, recording):
    opforge.split_k_reduce(np.ones((3, 7, 32), np.float32)[:, :, ::2])
    (row,) = recorded()
    with open("edited.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([map(str.title, row), row.values(), (row | {"m": 9}).values()])
    lines = cli("profile --testlist-file=edited.csv --configs=default --mode=dry_run").stdout.splitlines()
    assert [(line.split()[1], "recorded call" in line) for line in lines] == [("m=7", True), ("m=9", False)]
    Path("torn.csv").write_text(Path("calls.csv").read_text().replace("shape", "shap"))
    assert "line 2: the recorded call cannot be read" in cli("build --testlist-file=torn.csv", 2).stderr


def test_a_teams_calls_are_recorded_by_their_flags(cli, recording):
    with opforge.Team.local(2) as team:
        team.allreduce(np.ones((2, 3, 8), np.float32))
    assert [(row["ranks"], row["m"], row["n"], row["call"]) for row in recorded()] == [("2", "3", "8", "")]
    assert "ranks=2 m=3 n=8" in cli("profile --testlist-file=calls.csv --mode=dry_run").stdout


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (PLAIN + "swiglu_f32_f32_f16", {"m": 3, "n": 16, "partitions": 5, "alpha": 0.5, "beta": 2, "bias": "m"}),
        (F32, {"m": 3, "n": 16, "partitions": 5, "weights": "mk", "batch_count": 2}),
        (PLAIN + "swiglu_rowwise_bf16_f32_e4m3", {"m": 3, "n": 32, "partitions": 4, "combine": "gather", "bias": "n"}),
        ("axis_reduce_sum_f32_f32_f32", {"outer": 3, "length": 5, "inner": 7}),
        ("attention_merge_bf16_f32_bf16", {"tokens": 3, "splits": 5, "heads": 2, "base": "2", "outermost": "tokens"}),
        ("quantize_transpose_nvfp4_bf16_e2m1", {"m": 32, "groups": 3, "order": "columns", "scale_layout": "torch"}),
        ("quantize_transpose_rowwise_bf16_e4m3", {"m": 32, "groups": 3, "grouping": "offsets"}),
        ("tile_split_k_allreduce_swiglu_f32_f32_bf16", {"ranks": 2, "m": 3, "n": 16, "partitions": 5}),
        ("tile_allreduce_residual_rmsnorm_bf16_f32_bf16", {"ranks": 2, "m": 3, "n": 16, "partitions": 5}),
    ],
)
def test_a_problem_gives_its_flags_back(name, flags):
    operation = opforge.get(name)
    definition, defaults = definition_of(operation), default_arguments(operation.kind)
    found = definition.flag_values(definition.problem(**example_call(definition, defaults | flags)))
    assert {key: str(value) for key, value in (defaults | found).items()} == {
        key: str(value) for key, value in (defaults | flags).items()
    }


@pytest.mark.parametrize("kind", [kind for kind in families() if kind != "collective"])
def test_any_call_comes_back_from_its_text(kind):
    definition = next(iter(families()[kind].definitions()))
    for call in definition.check_calls():
        assert definition.problem(**call_from_text(call_text(call))).tensors == definition.problem(**call).tensors


def test_a_stored_record_version_1(cli):
    stored = Path(__file__).parent / "formats" / "calls-1.csv"
    assert cli(f"profile --testlist-file={stored} --configs=default --mode=dry_run").stdout.count("recorded call") == 2


def test_build_takes_problem_flags_and_a_card(cli):
    assert cli(f"build --kernels={F32} --m=16 --n=4096 --partitions=8 --arch=sm_80").stdout.startswith("1 kernels")
    assert "sm_90" in cli(f"build --kernels={F32} --m=16 --target=h100").stdout
    assert "on NVIDIA L4" in cli("show quantize_transpose_rowwise_bf16_e4m3 --target=L4").stdout
    assert "nearest: H200" in cli(f"build --kernels={F32} --target=H2000", 2).stderr
