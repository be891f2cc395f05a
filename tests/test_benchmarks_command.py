"""`python -m benchmarks`: running parts, saving and scoring their reports, and writing the page. Nothing is timed."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

import opforge
from opforge.profiler.results import Row, read_results

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT))

from benchmarks import harness, parts, record  # noqa: E402
from benchmarks.command import cli, page, results, runner  # noqa: E402
from benchmarks.command.results import Outcome, Results, Table, Target  # noqa: E402
from benchmarks.command.score import score  # noqa: E402
from benchmarks.known_misses import KNOWN_MISSES  # noqa: E402

H200 = "NVIDIA H200", {"torch": "2.11"}
# The real page, but with this as its usual setup.
PAGE = re.sub(r"(?<=<!-- usual setup -->)[^<]*", "NVIDIA H200, torch 2.11", cli.PAGE.read_text())
SPLIT_K = "reduce_add_linear_combination_f32_f32_f16"
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")

TOY_MODULE = """
import fcntl, os, subprocess, sys, time
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.ahead import compiles_ahead
from benchmarks.command.cli import main
from benchmarks.record import OPTIONS, check, table, target


def log(event):
    with open("events", "a") as file:
        print(event, file=file)


def problems():
    return [harness.rows_for("reduce_add_linear_combination_f32_f32_f16", {"m": 2, "n": 8, "partitions": 2})]


@compiles_ahead(lambda: [partial(log, "job"), partial(int, "a job that fails"), *harness.jobs(problems())])
def first():
    log("first begins")
    table(["seed", "opforge", "unmeasured"], [[OPTIONS.seed, 1.5, float("nan")]])
    harness.measure(problems()[0])
    target("a listed one", "slow", False)
    log("first ends")


def second():
    log("second")
    target("quick", "1 us", True)


def crashes():
    table(["before the crash"], [[1]])
    os._exit(7)


def raises():
    raise KeyError("planted")


def hangs():
    lock = open("lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    target("before it hangs", "1 us", True)
    subprocess.run([sys.executable, "-c", "import time; time.sleep(600)"], pass_fds=[lock.fileno()])


if __name__ == "__main__":
    main("toy")
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy of the command and the page. Gives a function that runs Python there."""
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "performance.md").write_text(PAGE)
    (tmp_path / "benchmarks" / "toy.py").write_text(TOY_MODULE)

    def run(arguments, status, short="", long=""):
        listed = [f"Part('toy.{name}', SHORT, 1)" for name in short.split()]
        listed += [f"Part('toy.{name}', LONG, 1)" for name in long.split()]
        with open(tmp_path / "benchmarks" / "parts.py", "a") as file:
            print(f"PARTS = [{', '.join(listed)}] or PARTS", file=file)
        with open(tmp_path / "benchmarks" / "known_misses.py", "a") as file:
            print("KNOWN_MISSES['toy.first'] = {'a listed one': 'A cause.'}", file=file)
        command = [sys.executable, "-m", *arguments.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def finished(*targets, shown=()):
    return Outcome(list(shown), list(targets), why_unfinished=None)


def speed(claim, met):
    return Target(claim, "the figure", met, is_excusable=True)


def wrong(claim):
    return Target(claim, "the figure", False, is_excusable=False)


def test_the_short_form_compiles_then_runs_its_parts_in_turn_and_saves_them(checkout, tmp_path):
    said = checkout("benchmarks --seed=5 --json=rows.jsonl", 0, short="first second", long="crashes")
    assert (tmp_path / "events").read_text().splitlines() == ["job", "first begins", "first ends", "second"]
    assert "Known misses:\n  toy.first: a listed one: slow" in said
    assert "| toy.second |" in said

    (path,) = (tmp_path / "build" / "benchmarks").iterdir()
    saved = results.read(path)
    assert list(saved.outcomes) == ["toy.first", "toy.second"]
    assert saved.short_form_seconds is not None
    assert saved.outcomes["toy.first"].shown == [Table(["seed", "opforge", "unmeasured"], [[5, 1.5, None]])]
    assert [row.disposition for row in read_results([tmp_path / "rows.jsonl"])] == ["passed"]
    assert (tmp_path / "docs" / "performance.md").read_text() == PAGE, "the emulator's times reached the page"


def test_a_part_that_dies_is_named_and_the_rest_go_on(checkout, tmp_path):
    said = checkout("benchmarks --long --results=saved", 1, short="crashes raises missing", long="second")
    failures = said[said.index("FAILED:") :]
    assert "toy.crashes: its process ended with status 7" in failures
    assert "toy.raises: the part runs: KeyError('planted')" in failures
    assert "toy.missing: the part runs: AttributeError" in failures

    saved = results.read(tmp_path / "saved")
    assert saved.outcomes["toy.crashes"].shown == [Table(["before the crash"], [[1]])]
    assert not saved.outcomes["toy.second"].faults
    assert saved.short_form_seconds is None


def test_the_deadline_stops_a_part_and_its_children_and_loses_nothing_earlier(checkout, tmp_path):
    said = checkout("benchmarks --deadline=15 --results=saved", 1, short="second hangs raises")
    outcomes = results.read(tmp_path / "saved").outcomes
    assert not outcomes["toy.second"].faults
    assert [target.claim for target in outcomes["toy.hangs"].targets] == ["before it hangs"]
    assert "toy.hangs: it was stopped after" in said
    assert outcomes["toy.raises"].faults == ["the deadline came before its turn"]
    with open(tmp_path / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The part's child would still hold it.


def test_a_module_runs_the_parts_that_are_named(checkout, tmp_path):
    checkout("benchmarks.toy --only=second --results=saved", 0, short="crashes", long="second")
    assert list(results.read(tmp_path / "saved").outcomes) == ["toy.second"]
    assert "File exists" in checkout("benchmarks.toy --only=second --results=saved", 2, long="second")
    assert "there is no part 'toy.sec'" in checkout("benchmarks.toy --only=sec", 2, long="second")


def test_a_module_stands_for_its_parts_but_those_on_request():
    assert [part.name for part in parts.select(["recipes.casts"])] == ["recipes.casts.speed"]
    (part,) = parts.select(["recipes.casts.every_configuration"])
    assert part.form is parts.Form.ON_REQUEST


def test_the_short_forms_estimates_leave_compiling_its_whole_share():
    deadline = parts.SHORT_FORM_SECONDS - cli.SPARE_SECONDS
    planned = sum(part.seconds for part in parts.PARTS if part.form is parts.Form.SHORT)
    assert planned <= (1 - runner.COMPILING_SHARE_OF_DEADLINE) * deadline


def test_a_torn_record_spoils_only_its_own_part(tmp_path):
    path = tmp_path / "saved"
    results.create(path, *H200, ["torn", "whole", "never begun"], 1)
    results.append(path, "note", "torn", text="cut short")
    os.truncate(path, path.stat().st_size - 5)
    results.append(path, "end", "torn", seconds=1, failure=None)
    results.append(path, "note", "whole", text="kept")
    results.append(path, "end", "whole", seconds=1, failure=None)
    outcomes = results.read(path).outcomes
    assert {name: bool(each.faults) for name, each in outcomes.items()} == {
        "torn": True,
        "whole": False,
        "never begun": True,
    }
    assert outcomes["whole"].shown == ["kept"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "was not saved by"),
        (json.dumps({"format": "opforge-results", "version": 1}), "was not saved by"),
        (json.dumps({"format": "opforge-benchmarks", "version": 2}), "format version 2"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, text, message):
    (tmp_path / "saved").write_text(text)
    with pytest.raises(ValueError, match=message):
        results.read(tmp_path / "saved")


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (finished(speed("other", True)), None),
        (finished(speed("other", False)), "failures"),
        (finished(speed("listed", False)), "known"),
        (finished(speed("listed", True)), "now_met"),
        (finished(speed("listed elsewhere", False)), "failures"),
        (finished(wrong("listed")), "failures"),
        (Outcome(), "failures"),
    ],
)
def test_only_a_listed_miss_of_speed_is_excused(outcome, expected):
    known = {"part": {"listed": "A cause."}, "another": {"listed elsewhere": "A cause."}}
    total = score(Results(*H200, {"part": outcome}), known)
    for section in ("known", "now_met", "failures"):
        assert len(getattr(total, section)) == (section == expected), section


def test_the_page_has_one_block_for_each_part_that_is_on_it_and_no_other():
    expected = [page.DURATION, *(part.name for part in parts.PARTS if part.is_on_page)]
    assert sorted(page.blocks(PAGE)) == sorted(expected)
    assert PAGE.count("<!-- begin ") == len(expected)


def test_no_table_of_figures_lies_outside_a_block():
    outside = PAGE[: PAGE.index("## Running the benchmarks")]
    for text in page.blocks(PAGE).values():
        outside = outside.replace(text, "")
    assert not [line for line in outside.splitlines() if line.startswith("|")]


def test_a_run_rewrites_only_the_blocks_of_its_sound_parts():
    shown = [Table(["cast", "time"], [["plain", 1.234], ["square", None]]), r"A note with a \1 in it."]
    outcomes = {
        "rows.chains": finished(speed("listed", False), speed("new", False), speed("quiet", True), shown=shown),
        "calls.compiled": finished(speed("its only target", True)),
        "attention.speed": finished(wrong("the bits"), shown=shown),
        "split_k.suite": Outcome(shown),
    }
    saved, known = Results(*H200, outcomes), {"rows.chains": {"listed": "A cause."}}
    written = page.updated(PAGE, saved, known)
    before, after = page.blocks(PAGE), page.blocks(written)
    assert after["rows.chains"].strip().split("\n\n") == [
        "| cast | time |\n|---|--:|\n| plain | 1.23 |\n| square | - |",
        r"A note with a \1 in it.",
        "**Missed.** A cause.",
        "- listed: the figure",
        "**Missed.** The cause has not been established.",
        "- new: the figure",
    ]
    assert after["calls.compiled"].strip() == "- its only target: the figure"
    assert page.updated(written, saved, known) == written
    for name in ("rows.chains", "calls.compiled"):
        written = written.replace(after[name], before[name])
    assert written == PAGE


@pytest.mark.parametrize("setup", [("NVIDIA H100", H200[1]), (H200[0], H200[1] | {"torch": "9.9"})])
def test_a_block_names_a_setup_that_is_not_the_usual_one(setup):
    saved = Results(*setup, {"rows.chains": finished(shown=["A note."])})
    assert f"Measured on: {saved.setup}." in page.blocks(page.updated(PAGE, saved, {}))["rows.chains"]


def test_the_page_and_the_plot_are_written_from_a_file_alone(checkout, tmp_path):
    path = tmp_path / "saved"
    results.create(path, *H200, ["split_k.suite", "rows.chains"], 1)
    rows = timed(opforge.profile(SPLIT_K, m=[1, 2], n=8, providers="opforge,cutlass", mode="dry_run"))
    results.append(path, "rows", "split_k.suite", rows=rows)
    results.append(path, "note", "split_k.suite", text="Fresh figures.")
    results.append(path, "end", "split_k.suite", seconds=1, failure=None)
    results.append(path, "short_form", None, seconds=123.4)

    assert "rows.chains: the run ended before it did" in checkout("benchmarks --write=saved", 1)
    written = page.blocks((tmp_path / "docs" / "performance.md").read_text())
    assert written["split_k.suite"].strip() == "Fresh figures."
    assert "123 s" in written[page.DURATION]
    assert "`rows.chains`" in written[page.DURATION]
    assert (tmp_path / "docs" / "split-k.png").read_bytes().startswith(b"\x89PNG")


def timed(listed):
    """Made-up times for rows that a dry run listed."""
    rows = [Row(**row) for row in listed]
    for row in rows:
        row.disposition, row.is_default = "passed", row.is_ours
        row.runtime_ms, row.floor_ms, row.bytes = 0.002, 0.001, 10**8
    return [asdict(row) for row in rows]


@pytest.fixture
def made_up_times(monkeypatch):
    """Stands in for every timer, so that the real parts run with no GPU. Their problems must still be valid."""
    import torch

    from benchmarks import defaults, rows
    from benchmarks.recipes import experts, linear

    profile, randn, empty = opforge.profile, torch.randn, torch.empty

    def dry_run(name, mode=None, **flags):
        listed = profile(name, **flags, mode="dry_run")
        return listed if mode else timed(listed)

    def layer_times(shape):
        return dict.fromkeys(["bf16", "current", *linear.COMPILE_SETTINGS], 1.0), defaultdict(lambda: 1.0)

    monkeypatch.setattr(opforge, "profile", dry_run)
    monkeypatch.setattr(harness, "is_on_h200", lambda: True)
    monkeypatch.setattr("benchmarks.calls.host_microseconds", lambda *calls: [1.0] * len(calls))
    monkeypatch.setattr(torch, "randn", lambda *shape, device: randn(*shape))
    monkeypatch.setattr(torch, "empty", lambda *shape, device=None, **rest: empty(*shape, **rest))
    monkeypatch.setattr(rows, "_as_a_model_calls_it", lambda *shape, to_fp8: 1.0)
    monkeypatch.setattr(experts, "microseconds", lambda *case: 1.0)
    monkeypatch.setattr(linear, "fill_torch_compile_cache", lambda: None)
    monkeypatch.setattr(linear, "measure", layer_times)
    monkeypatch.setattr(defaults, "PROBLEMS", 1)


@needs_torch
@pytest.mark.parametrize("part", KNOWN_MISSES)
def test_every_known_miss_names_a_real_target(part, made_up_times, tmp_path, monkeypatch):
    assert [each.name for each in parts.select([part])] == [part]
    path = tmp_path / "saved"
    results.create(path, *H200, [part], 1)
    monkeypatch.setattr(record.OPTIONS, "part", part)
    monkeypatch.setattr(record.OPTIONS, "results", path)
    parts.function_of(part)()
    claims = [target.claim for target in results.read(path).outcomes[part].targets if target.is_excusable]
    assert {claim: claims.count(claim) for claim in KNOWN_MISSES[part]} == dict.fromkeys(KNOWN_MISSES[part], 1)


@needs_torch
def test_every_part_is_a_function():
    for part in parts.PARTS:
        if find_spec("triton") or not part.name.startswith("own_kernels."):
            assert callable(parts.function_of(part.name)), part.name


@needs_torch
@pytest.mark.parametrize(
    ("tunings", "best", "tried"),
    [([1.2, 0.5], 1.2, 1), ([5, 1.2, 0.5], 1.2, 2), ([5, 3, 4, 0.5], 3, 3), ([2, float("nan"), 4], 2, 3)],
)
def test_torch_compile_is_tuned_again_only_while_it_is_suspect(tunings, best, tried, monkeypatch):
    from benchmarks import inductor

    left = iter(tunings)

    def measure(rows, floor=False, verify=True):
        return {row.provider: SimpleNamespace(microseconds=1 if row is ours else next(left)) for row in rows}

    ours, theirs = SimpleNamespace(provider="opforge"), SimpleNamespace(provider="torch_compile")
    monkeypatch.setattr(harness, "measure", measure)
    assert inductor.measure([ours, theirs])["torch_compile"].microseconds == best
    assert len(list(left)) == len(tunings) - tried


@needs_torch
def test_a_fresh_tuning_neither_reads_nor_leaves_an_earlier_one(tmp_path, monkeypatch):
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.autotune_cache import AutotuneCache

    from benchmarks import inductor

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    earlier, later = (SimpleNamespace(kwargs={"XBLOCK": size}, num_warps=4, num_stages=1) for size in (64, 128))
    cache = AutotuneCache.create({}, str(tmp_path / "kernel.py"), "hash")
    cache.save(earlier, 0)
    module = PyCodeCache.load("kernel = object()")
    with inductor.fresh_tuning():
        assert cache.read_best({}, [earlier, later]) is None
        assert PyCodeCache.load("kernel = object()").kernel is not module.kernel
        cache.save(later, 0)
    assert cache.read_best({}, [earlier, later]) is earlier
