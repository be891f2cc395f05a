import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from helpers import F32, timed_row, write_rows

import opforge
from opforge.generator import Target, Tensor, render
from opforge.manifest import loader, tuning
from opforge.manifest.operation import definition_of, named_configuration
from opforge.profiler.tune import pick_winners

OP = opforge.get(F32)
DEFINITION = definition_of(OP)
TUNED = "staged_t128_v4_c64_d16_s5"
CLASS = DEFINITION.problem_class(DEFINITION.problem(Tensor.dense("f32", (3, 2, 8))))
HASH = render.source_hash(DEFINITION, named_configuration(OP, TUNED))
TARGET = Target("GPU X", 90, 132, 50 << 20)
SHOW = f"show {F32} --m=2 --n=8 --partitions=3"


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def dispatched(monkeypatch):
    seen, launcher = [], loader.launcher
    monkeypatch.setattr(loader, "launcher", lambda *arguments: seen.append(str(arguments[2])) or launcher(*arguments))
    assert (opforge.Manifest().get(F32)(np.ones((3, 2, 8), np.float32)) == 3).all()
    return seen[0]


def test_dispatch_and_show_use_the_table(device, table, cli, monkeypatch):
    tuning.add_winners(table, [tuning.Winner(device.target.name, F32, CLASS, TUNED, HASH, 1.0)])
    assert dispatched(monkeypatch) == TUNED
    output = cli(SHOW).stdout
    assert f"{TUNED} would run.\nWhy: tuned" in output and "older source" not in output


def test_an_entry_outlives_an_edit_of_its_source(table, cli, monkeypatch):
    tuning.add_winners(table, [tuning.Winner("host", F32, CLASS, TUNED, "0", 1.0)])
    assert dispatched(monkeypatch) == TUNED
    output = cli(SHOW).stdout
    assert f"{TUNED} would run.\nWhy: tuned" in output and "measured on older source" in output


@pytest.mark.parametrize(
    ("name", "configuration", "why"), [("host", "gone", "no longer exists"), ("other", TUNED, "nothing is tuned")]
)
def test_a_dead_or_foreign_entry_is_ignored(table, cli, monkeypatch, name, configuration, why):
    tuning.add_winners(table, [tuning.Winner(name, F32, CLASS, configuration, HASH, 1.0)])
    assert dispatched(monkeypatch) != TUNED
    assert why in cli(SHOW).stdout


def test_an_entry_that_cannot_run_the_problem_is_ignored(table):
    odd = DEFINITION.problem(Tensor.dense("f32", (3, 1, 7)))
    tuning.add_winners(table, [tuning.Winner(TARGET.name, F32, DEFINITION.problem_class(odd), TUNED, HASH, 1.0)])
    choice = tuning.choose(DEFINITION, odd, TARGET)
    assert choice.configuration == DEFINITION.choose(odd, TARGET).configuration and "cannot run" in choice.reason


def test_an_untuned_operation_is_not_asked_for_its_class(table, monkeypatch):
    others = [("GPU Y", F32), (TARGET.name, "another")]
    tuning.add_winners(table, [tuning.Winner(*other, CLASS, TUNED, HASH, 1.0) for other in others])
    monkeypatch.setattr(type(DEFINITION), "problem_class", None)
    problem = DEFINITION.problem(Tensor.dense("f32", (3, 2, 8)))
    assert tuning.tuned_or_default(DEFINITION, problem, TARGET) == DEFINITION.choose(problem, TARGET).configuration


@pytest.mark.parametrize("content", ["<<<<<<< HEAD", '{"format": "opforge-tuning", "version": 99}', "[]"])
def test_a_bad_table_warns_calls_and_stops_the_tuner(table, cli, monkeypatch, content):
    table.write_text(content)
    with pytest.warns(UserWarning, match="not a tuning table"):
        dispatched(monkeypatch)
    assert "not a tuning table" in cli("tune", 2).stderr and table.read_text() == content


def test_winners_are_verified_on_a_gpu_and_best_over_their_class():
    def row(microseconds, name, m=1, **changes):
        return timed_row(microseconds, name, m, problem_class="c", **changes)

    rows = [row(1, "spiky"), row(9, "spiky", 2), row(2, "steady"), row(2, "steady", 2), row(0.1, "partial")]
    rows += [row(0.1, "buggy"), row(0.1, "buggy", 2), row(0, "buggy", 3, disposition="incorrect")]
    rows += [row(0.1, "unverified", m, disposition="not_verified") for m in (1, 2)] + [row(0.1, "slow", device="host")]
    assert [(winner.device, winner.configuration) for winner in pick_winners(rows)] == [("GPU X", "steady")]


def test_tune_reads_result_files_and_never_the_emulator(table, cli):
    write_rows("a.jsonl", [timed_row(2, "a", problem_class="c")])
    write_rows("b.jsonl", [timed_row(1, "b", problem_class="c")])
    assert "needs a GPU" in cli("tune", 1).stderr and not table.exists()
    cli("tune a.jsonl b.jsonl")
    assert [entry["configuration"] for entry in json.loads(table.read_text())["entries"]] == ["b"]


@pytest.mark.gpu
def test_tuning_on_a_gpu(table, cli):
    cli(f"tune --device=0 --kernels={F32} --m=64 --n=64 --partitions=40")
    (winner,) = tuning.read_table(table).values()
    assert (
        f"{winner.configuration} would run.\nWhy: tuned"
        in cli(f"show {F32} --device=0 --m=64 --n=64 --partitions=39").stdout
    )


def test_tuners_at_once_lose_nothing(table):
    batches = [[tuning.Winner("GPU", F32, f"class {n}", TUNED, HASH, 1.0)] for n in range(300)]
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        list(pool.map(tuning.add_winners, [table] * len(batches), batches))
    assert len(tuning.read_table(table)) == 300
    assert [path.name for path in Path(table.parent).iterdir()] == ["tuning.json"]


def test_a_winner_is_replaced_only_by_one_that_was_measured_against_it(table, cli):
    held, rival = timed_row(1, TUNED, problem_class=CLASS, source_hash=HASH), timed_row(9, "rival", problem_class=CLASS)
    slowed = timed_row(10, TUNED, problem_class=CLASS, source_hash=HASH)
    for rows, winner in (([held], TUNED), ([rival], TUNED), ([rival, slowed], "rival")):
        write_rows("r.jsonl", rows)
        cli("tune r.jsonl")
        assert [entry.configuration for entry in tuning.read_table(table).values()] == [winner]
    assert "taken whole" in cli("tune r.jsonl --kernels=f16", 2).stderr
