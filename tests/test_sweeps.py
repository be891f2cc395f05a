"""Sweeps that meet trouble, and sweeps that are shared out."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import F32, FAULTY, exhaustive, json_rows

from opforge.profiler.space import Shard
from opforge.profiler.worker import Worker

FLAGS = f"profile --kernels={F32} --configs=registers_t256_v4_r1_d4 --n=8 --partitions=3 --profiling-duration=1"
COMMAND = [sys.executable, "-m", "opforge", *FLAGS.split(), "--json=r.jsonl"]


def sizes(*paths):
    return sorted(row["arguments"]["m"] for path in paths for row in json_rows(path))


def test_bad_kernels_are_recorded_and_the_rest_run(device, python, tmp_path):
    flags = "--kernels=faulty --configs=first,crashes,wrong,unwritten,overruns,uncompilable,last"
    flags += " --json=r.jsonl --junit-output=r --save-workspace=incorrect"
    python("-m", "opforge", "profile", f"--plugin={FAULTY}", *flags.split(), status=1)
    rows = {row["configuration"]: row for row in json_rows(tmp_path / "r.jsonl")}
    assert {name: (row["disposition"], bool(row["runtime_ms"])) for name, row in rows.items()} == {
        "first": ("passed", True),
        "crashes": ("failed", False),
        "wrong": ("incorrect", False),
        "unwritten": ("incorrect", False),
        "overruns": ("incorrect", False),
        "uncompilable": ("failed", False),
        "last": ("passed", True),
    }
    assert "outside out" in rows["overruns"]["status"] and "no_such_function" in rows["uncompilable"]["status"]
    suite = ElementTree.parse(tmp_path / "r.faulty.junit.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["7", "3", "2"]
    assert len(list(tmp_path.glob("*.npz"))) == 3


def test_epsilon_admits_a_small_error(python):
    flags = "--kernels=faulty --configs=wrong --epsilon=0.001"
    assert "1 passed" in python("-m", "opforge", "profile", f"--plugin={FAULTY}", *flags.split()).stdout


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), exhaustive(signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_sweep_resumes(cli, stop, status):
    # A shell's background job ignores SIGINT, and its children would too.
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [*COMMAND, "--m=1:40", "--profiling-duration=200"]
    sweep = subprocess.Popen(command, start_new_session=True, preexec_fn=restore)
    while not Path("r.jsonl").exists() or Path("r.jsonl").read_text().count("\n") < 3:
        assert sweep.poll() is None
        time.sleep(0.05)
    try:
        for flag in ("", "--append", "--resume"):
            assert "another sweep is writing r.jsonl" in cli(f"{FLAGS} --json=r.jsonl {flag}", 2).stderr
    finally:
        os.killpg(sweep.pid, stop)
    assert sweep.wait() == status
    kept = Path("r.jsonl").read_text()
    assert kept.count("\n") < 40
    cli(f"{FLAGS} --m=1:40 --json=r.jsonl --resume --output=run")
    assert Path("r.jsonl").read_text().startswith(kept) and sizes("r.jsonl") == list(range(1, 41))
    assert len(Path("run.split_k.csv").read_text().splitlines()) == 41


def test_reruns_keep_every_earlier_file(cli):
    for m in (1, 2, 3):
        cli(f"{FLAGS} --m={m} --json=r.jsonl --output=r --junit-output=r")
    assert [sizes(f"r.jsonl{backup}") for backup in (".~1~", "~", "")] == [[1], [2], [3]]
    kinds = ("r.jsonl", "r.split_k.csv", "r.split_k.junit.xml")
    assert {path.name for path in Path().iterdir()} == {name + end for name in kinds for end in ("", "~", ".~1~")}


@pytest.mark.parametrize(
    ("stop", "second_row"),
    [(signal.SIGKILL, "passed"), exhaustive(signal.SIGTERM, "passed"), (signal.SIGSEGV, "failed")],
)
def test_resume_retries_a_row_whose_worker_was_killed_but_not_one_that_crashed(cli, monkeypatch, stop, second_row):
    submit = Worker.submit

    def stop_at_second_row(worker, rows):
        if rows[0].arguments["m"] == 2:
            os.kill(worker.process.pid, stop)
            worker.process.wait()
        submit(worker, rows)

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "submit", stop_at_second_row)
        cli(f"{FLAGS} --m=1:2 --json=r.jsonl", 1)
    cli(f"{FLAGS} --m=1:2 --json=r.jsonl --resume", 1 if second_row == "failed" else 0)
    assert [row["disposition"] for row in json_rows("r.jsonl")] == ["passed", second_row]


def test_files_from_before_an_argument_existed_go_on(cli):
    cli(f"{FLAGS} --m=1 --json=r.jsonl")
    Path("r.jsonl").write_text(Path("r.jsonl").read_text().replace(', "batch_count": 1', ""))
    old_csv = (Path(__file__).parent / "formats" / "results-1.split_k.csv").read_text()
    Path("old.split_k.csv").write_text(old_csv)
    assert "differ in 'batch_count'" in cli(f"{FLAGS} --batch_count=1,2 --output=old --append", 2).stderr
    assert "1 from the earlier run" in cli(f"{FLAGS} --m=1:2 --json=r.jsonl --resume --output=old --append").stdout
    assert ["batch_count" in row["arguments"] for row in json_rows("r.jsonl")] == [False, True]
    header, _, added = Path("old.split_k.csv").read_text().splitlines()
    assert dict(zip(header.split(","), added.split(","), strict=True))["Bytes"] == "256"


def test_a_full_disk_loses_only_the_row_in_hand(cli):
    cli(f"{FLAGS} --m=1")
    # 200 KB leaves room for the emulator's library, which passes through a file.
    limited, tags = ["prlimit", "--fsize=200000", *COMMAND], "--tags=padding:" + "x" * 60_000
    done = subprocess.run([*limited, "--m=1:5", tags], capture_output=True, text=True)
    assert done.returncode == 1 and "r.jsonl" in done.stderr and "Traceback" not in done.stderr
    assert sizes("r.jsonl") == [1, 2, 3]
    cli(f"{FLAGS} --m=1:5 --json=r.jsonl --resume {tags}")
    assert sizes("r.jsonl") == [1, 2, 3, 4, 5]


def test_resume_drops_a_torn_row_and_leaves_a_foreign_file_alone(cli):
    cli(f"{FLAGS} --m=1:3 --json=r.jsonl")
    Path("r.jsonl").write_bytes(Path("r.jsonl").read_bytes()[:-30])
    assert "torn row" in cli("report r.jsonl --output=r.html", 2).stderr
    assert "2 from the earlier run" in cli(f"{FLAGS} --m=1:3 --json=r.jsonl --resume").stdout
    assert sizes("r.jsonl") == [1, 2, 3]
    Path("notes.txt").write_text("mine")
    assert "not an opforge result file" in cli(f"{FLAGS} --json=notes.txt --resume", 2).stderr
    assert Path("notes.txt").read_text() == "mine"


def test_shards_and_devices_cover_the_sweep_once(cli, monkeypatch):
    cli(f"{FLAGS} --m=1:5 --shard=0/2 --json=a.jsonl --devices=host,host")
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    cli(f"{FLAGS} --m=1:5 --json=a.jsonl")
    assert (sizes("a.jsonl"), sizes("a.shard1.jsonl")) == ([1, 3, 5], [2, 4])


def test_a_slurm_array_is_a_set_of_shards(monkeypatch):
    for name, value in {"ID": 7, "COUNT": 4, "MIN": 3, "MAX": 9, "STEP": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert Shard.from_environment() == Shard(2, 4, automatic=True)
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "20")
    with pytest.raises(ValueError, match="not evenly spaced"):
        Shard.from_environment()


def test_a_hung_kernel_is_given_up_on(python, tmp_path):
    flags = [f"--plugin={FAULTY}", "--kernels=faulty", "--configs=hangs,last"]
    python("-m", "opforge", "build", *flags, "--arch=host")  # So that no row's time goes on compiling.
    python("-m", "opforge", "profile", *flags, "--json=r.jsonl", "--row-timeout=5", status=1)
    assert [row["status"] for row in json_rows(tmp_path / "r.jsonl")] == ["it ran past --row-timeout", "success"]


def test_sweeps_that_append_at_once_keep_every_row(cli):
    sweeps = [subprocess.Popen([*COMMAND, f"--m={first}:20:2", "--append", "--output=run"]) for first in (1, 2)]
    assert [sweep.wait() for sweep in sweeps] == [0, 0]
    assert sizes("r.jsonl") == list(range(1, 21)) and len(Path("run.split_k.csv").read_text().splitlines()) == 21


def test_resume_refuses_other_settings(cli):
    cli(f"{FLAGS} --m=1 --json=r.jsonl")
    for flag in ("--seed=5", "--tags=rev:b", "--verification-enabled=false"):
        assert f"another {flag.split('=')[0]}" in cli(f"{FLAGS} --m=1:2 --json=r.jsonl --resume {flag}", 2).stderr
