"""`opforge profile`: its flags and the files that it writes."""

import csv
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import F32, PLAIN, json_rows

from opforge.generator import Target
from opforge.profiler.environment import describe_device
from opforge.profiler.timing import launches_per_replay
from opforge.runtime.device import open_device

SMALL = f"profile --kernels={F32} --configs=registers_t256_v4_r1_d4 --m=2 --n=8 --partitions=3 --profiling-duration=1"


def csv_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_csv_has_cutlass_profilers_columns_then_ours(device, cli):
    output = cli(f"{SMALL} --n=8,7 --beta=0.5 --cache=cold,warm --output=run --tags=commit:abc").output
    assert output.count("host emulator") == device.is_host
    rows = csv_rows("run.split_k.csv")
    assert ",".join(rows[0]) == (
        "commit,Problem,Provider,OperationKind,Operation,Disposition,Status,m,n,partitions,alpha,beta,bias,weights,"
        "batch_count,Bytes,Flops,Flops/Byte,Runtime,GB/s,GFLOPs,Configuration,Device,Cache,Noise,PercentOfFloor,PDL"
    )
    assert [(r["Problem"], r["Cache"], r["Disposition"]) for r in rows] == [
        ("1", "cold", "passed"),
        ("1", "warm", "passed"),
        ("2", "cold", "not_supported"),
        ("2", "warm", "not_supported"),
    ]
    first = rows[0]
    assert (first["Bytes"], first["Device"], bool(first["PercentOfFloor"])) == (
        "320",
        device.target.name,
        not device.is_host,
    )
    assert float(first["GB/s"]) == pytest.approx(320 / float(first["Runtime"]) / 1e6, rel=1e-4)


@pytest.mark.parametrize(
    "provider", ["torch", *(pytest.param(p, marks=pytest.mark.gpu) for p in ("cupy", "torch_compile"))]
)
def test_a_peer_is_verified_and_timed(device, cli, provider):
    pytest.importorskip(provider.removesuffix("_compile"))
    if device.is_host and provider != "torch":
        pytest.skip(f"{provider} is measured on a GPU only")
    cli(f"{SMALL} --kernels={PLAIN}f32_f32_f16 --providers={provider} --alpha=1.5 --beta=0.5 --json=r.jsonl")
    assert [(row["disposition"], row["runtime_ms"] > 0) for row in json_rows("r.jsonl")] == [("passed", True)] * 2


@pytest.mark.gpu
def test_a_cold_figure_stays_under_the_peak_rate(cli):
    pdl = "true,false" if open_device(0).target.arch >= 90 else "false"
    cli(f"profile --device=0 --kernels={F32} --m=512 --n=1024 --partitions=7 --pdl={pdl} --json=r.jsonl")
    for row in json_rows("r.jsonl"):
        assert row["bytes"] / min(row["runtime_ms"], row["floor_ms"]) / 1e6 < row["environment"]["peak_gb_per_s"]


def test_scheduling_flags(device, cli):
    flags = "--warmup-iterations=3 --profiling-iterations=7 --min-iterations=2 --sleep-duration=1 --workspace-count=2"
    cli(f"{SMALL} {flags} --llc-capacity=64 --use-cuda-graphs=false --pdl=false --json=r.jsonl")
    (row,) = json_rows("r.jsonl")
    assert row["samples"] >= 1 and row["runtime_ms"] > 0 and not row["pdl"]


@pytest.mark.parametrize(
    ("flags", "disposition", "timed"),
    [
        ("--verification-enabled=0", "not_verified", True),
        ("--verification-enabled --profiling-enabled false", "passed", False),
        ("--mode=trace", "not_verified", False),
    ],
)
def test_switches(cli, flags, disposition, timed):
    assert cli(f"{SMALL} {flags} --json=r.jsonl --verbose=false").stdout == ""
    assert [(row["disposition"], bool(row["runtime_ms"])) for row in json_rows("r.jsonl")] == [(disposition, timed)]


def test_modes_that_launch_nothing(cli):
    lines = cli(f"{SMALL} --mode=dry_run --m=1:5:2,9 --split_k_slices=2:3 --output=run").stdout.splitlines()
    assert [line.split()[1:4:2] for line in lines] == [
        [f"m={m}", f"partitions={p}"] for m in (1, 3, 5, 9) for p in (2, 3)
    ]
    assert cli(f"{SMALL} --mode=enumerate").stdout == F32 + "\n"
    assert cli("profile --device-info").stdout.startswith("host")
    assert list(Path().iterdir()) == []


def test_complex_scalars_and_invalid_problems(cli):
    cli(f"{SMALL} --kernels=tion_cf32 --configs=default --alpha=1.5-2j --json=r.jsonl")
    assert {(row["operation"][-4:], row["disposition"]) for row in json_rows("r.jsonl")} == {
        ("_f32", "invalid_problem"),
        ("cf32", "passed"),
    }
    assert "must be real" in cli(f"{SMALL} --alpha=1j", 1).stderr


@pytest.mark.parametrize(
    ("dist", "holds"),
    [
        ("uniform,min:1,max:2", lambda w: w.min() >= 1 and w.max() <= 2 and (w % 0.25).any()),
        ("gaussian,mean:100,stddev:1,scale:2", lambda w: abs(w.mean() - 100) < 1 and not (w % 0.25).any()),
        ("sequential,start:1,delta:2", lambda w: (w.ravel() == 1 + 2 * np.arange(48)).all()),
        ("uniform,integer", lambda w: w.any() and not (w % 1).any()),
        ("identity", lambda w: (w == np.eye(2, 8)).all()),
    ],
)
def test_distributions_and_saved_workspaces(cli, dist, holds):
    cli(f"{SMALL} --dist={dist} --seed=5 --save-workspace=always")
    saved = np.load(next(Path().glob("*.npz")))
    assert holds(saved["workspace"]) and (saved["out"] == saved["out_reference"]).all()


def test_batches(device, cli):
    flags = "--batch-count=5 --beta=0.5 --bias=m --weights=none,km,mk --configs=default --save-workspace=always"
    cli(f"profile --kernels={F32} --m=2 --n=8 --partitions=3 {flags} --profiling-enabled=false --output=run")
    assert [(row["batch_count"], row["Disposition"]) for row in csv_rows("run.split_k.csv")] == [("5", "passed")] * 3
    saved = [np.load(path) for path in sorted(Path().glob("*.npz"))]
    assert [arrays["workspace"].shape for arrays in saved] == [(3, 5, 2, 8), (3, 5, 2, 8), (5, 2, 3, 8)]
    assert {arrays["out"].shape for arrays in saved} == {(5, 2, 8)}


def test_a_verification_with_no_finite_output_says_so(cli):
    result = cli(f"{SMALL} --alpha=1,1e38 --dist=uniform,min:2,max:3 --json=r.jsonl")
    finite, overflowed = json_rows("r.jsonl")
    assert (finite["disposition"], overflowed["disposition"]) == ("passed", "not_verified")
    assert "infinite or NaN" in overflowed["status"]
    assert "in 1 of 2 rows, every output is infinite or NaN" in result.stderr


def test_a_driver_may_report_no_memory_clock():
    assert launches_per_replay(1 << 10, 0.0) > launches_per_replay(1 << 26, 0.0) > 0
    gpu = SimpleNamespace(is_host=False, target=Target("GPU X", 121, 48, 1 << 24), peak_bytes_per_second=0.0)
    assert "peak_gb_per_s" not in describe_device(gpu)


def test_tags_stay_text(cli):
    cli(f"""{SMALL} --output=run --junit-output=run '--tags==a:=1+2,<b>:"x" & <y>\x01,shift:-5'""")
    (row,) = csv_rows("run.split_k.csv")
    assert (row["'=a"], row["<b>"], row["shift"]) == ("'=1+2", '"x" & <y>\x01', "-5")
    properties = ElementTree.parse("run.split_k.junit.xml").iterfind(".//property")
    assert {p.get("name"): p.get("value") for p in properties} == {
        "=a": "=1+2",
        "<b>": '"x" & <y>\ufffd',
        "shift": "-5",
    }


def test_append_keeps_rows_and_refuses_another_header(cli):
    cli(f"{SMALL} --output=run --json=r.jsonl")
    cli(f"{SMALL} --output=run --json=r.jsonl --append")
    before = Path("run.split_k.csv").read_bytes()
    assert len(csv_rows("run.split_k.csv")) == len(json_rows("r.jsonl")) == 2
    assert "differ in 'new'" in cli(f"{SMALL} --output=run --append --tags=new:1", 2).stderr
    assert Path("run.split_k.csv").read_bytes() == before
    cli(f"{SMALL} --json=r.jsonl")
    assert (len(json_rows("r.jsonl")), len(json_rows("r.jsonl~"))) == (1, 2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--kernel=x", "No such option"),
        ("--m=8:4", "going up"),
        ("--m=1:8:0", "going up"),
        ("--m=-1", "whole number"),
        ("--m=1.5", "whole number"),
        ("--m=", "whole number"),
        ("--alpha=nan", "finite"),
        ("--m=1:1000000000000", "limit"),
        ("--m=1:1000 --n=1:1000", "limit is 100,000"),
        ("--m=1000000 --n=1000000", "there is memory for"),
        ("--dist=cauchy", "not a distribution"),
        ("--dist=uniform,mean:1", "not a setting"),
        ("--providers=cublas", "use any of"),
        ("--cache=hot", "use any of"),
        ("--shard=2/2", "I from 0"),
        ("--tags=novalue", "column:value"),
        ("--tags=Runtime:1 --output=run", "another column"),
        ("--resume", "needs the --json"),
        ("--device=gpu", "GPU numbers"),
        ("--operation=conv2d", "the kinds are"),
        ("--json=absent/r.jsonl", "cannot be written"),
        ("--profiling-duration=nan", "not a number"),
        ("--plugin=absent.py", "does not exist"),
    ],
)
def test_a_wrong_call_exits_2_and_leaves_no_file(cli, flags, cause):
    assert cause in cli(f"{SMALL} {flags}", 2).stderr
    assert list(Path().iterdir()) == []


def test_collectives_run_only_when_asked_for(cli):
    assert "tile_" not in cli("profile --mode=enumerate").output
    assert "tile_sum_allreduce_bf16" in cli("profile --mode=enumerate --operation=collective").output
