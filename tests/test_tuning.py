import json
import signal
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
RIVAL = "registers_t256_v4_r1_d4"
OLDER = {"source_hash": "0"}
CLASS = DEFINITION.problem_class(DEFINITION.problem(Tensor.dense("f32", (3, 2, 8))))
HASH = render.source_hash(DEFINITION, named_configuration(OP, TUNED))
TARGET = Target("GPU X", 90, 132, 50 << 20)
SHOW = f"show {F32} --m=2 --n=8 --partitions=3"


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def measured(microseconds, name, m=1, **changes):
    source_hash = render.source_hash(DEFINITION, named_configuration(OP, name))
    return timed_row(microseconds, name, m, **{"problem_class": CLASS, "source_hash": source_hash} | changes)


@pytest.fixture
def tune(table, cli):
    """Gives the configurations that the table then holds, and what was printed."""

    def run(*rows, status=0):
        write_rows("r.jsonl", rows)
        output = cli("tune r.jsonl", status).stdout
        return [entry.configuration for entry in tuning.read_table(table).values()], output

    return run


def dispatched(monkeypatch):
    seen, launcher = [], loader.launchers
    monkeypatch.setattr(loader, "launchers", lambda *arguments: seen.append(str(arguments[2])) or launcher(*arguments))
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


@pytest.mark.parametrize("name", tuning.Winner._fields)
@pytest.mark.parametrize("value", [None, [], True])
def test_a_wrongly_typed_entry_is_named(table, cli, name, value):
    entry = tuning.Winner("host", F32, CLASS, TUNED, HASH, 1.0)._asdict() | {name: value}
    table.write_text(json.dumps({"format": "opforge-tuning", "version": 1, "entries": [entry]}))
    write_rows("r.jsonl", [measured(1, TUNED)])
    assert f"in entry 1, {name} is {value}" in cli("tune r.jsonl", 2).stderr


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


@pytest.mark.parametrize("times", [(10, 10, 1), (1, 10, 10), (10, 1, 10)])
def test_one_lucky_repeat_does_not_win(table, tune, times):
    tune(*(measured(us, RIVAL) for us in times), *(measured(us, TUNED) for us in (5, 5, 50)))
    assert [(entry.configuration, entry.microseconds) for entry in tuning.read_table(table).values()] == [(TUNED, 5)]


def test_times_under_other_settings_are_not_mixed_in(tune):
    no_graphs = {"settings": {"use-cuda-graphs": False}}
    rows = [measured(1, TUNED), measured(2, RIVAL), measured(30, TUNED, **no_graphs), measured(9, RIVAL, **no_graphs)]
    assert tune(*rows)[0] == [TUNED]
    assert tune(rows[1], rows[2])[0] == [TUNED]


def test_older_source_never_replaces_a_current_entry(tune):
    tune(measured(5, TUNED))
    held, output = tune(measured(9, TUNED, **OLDER), measured(1, RIVAL, **OLDER))
    assert held == [TUNED] and f"{RIVAL}, is from older source" in output
    assert tune(measured(9, TUNED, **OLDER), measured(7, RIVAL))[0] == [TUNED]


def test_older_source_fills_a_gap_until_there_is_better(tune):
    older = measured(1, RIVAL, **OLDER)
    gone = timed_row(0.5, "gone", problem_class=CLASS, **OLDER)
    held, output = tune(older, gone)
    assert held == [RIVAL] and "us  measured on older source" in output
    assert "1 of the table's 2 entries were measured on older source" in tune(measured(1, RIVAL, problem_class="z"))[1]
    held, output = tune(measured(5, TUNED), older)
    assert held == [TUNED, RIVAL] and "1 rows were measured on older source" in output


@pytest.mark.parametrize("disposition", ["incorrect", "failed"])
def test_an_entry_found_faulty_goes_even_with_no_new_winner(tune, disposition):
    tune(measured(1, TUNED))
    held, output = tune(measured(0, TUNED, disposition=disposition), status=1)
    assert held == [] and f"Removed {TUNED}" in output


@pytest.mark.parametrize(
    ("changes", "stays"),
    [
        ({"disposition": "incorrect", "problem_class": "other"}, False),
        ({"disposition": "failed", "problem_class": "other"}, True),
        ({"disposition": "incorrect", "device": "GPU Y"}, True),
        ({"disposition": "incorrect", "provider": "cutlass"}, True),
        ({"disposition": "incorrect", **OLDER}, True),
    ],
)
def test_how_far_a_fault_reaches(tune, changes, stays):
    fault = measured(0, TUNED, 2, **changes)
    tune(measured(1, TUNED))
    assert tune(fault, status=1)[0] == [TUNED] * stays
    assert tune(fault, measured(1, TUNED), measured(2, RIVAL))[0] == [TUNED if stays else RIVAL]


def test_an_entry_that_killed_its_worker_gives_way(tune):
    tune(measured(1, TUNED))
    assert tune(timed_row(0, TUNED, disposition="failed"), measured(2, RIVAL))[0] == [RIVAL]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_tuner_saves_its_winners(table, python, tmp_path, stop):
    write_rows(tmp_path / "r.jsonl", [measured(1, TUNED)])
    script = f"""
import pathlib, signal
from opforge.cli import main, options, tuning
from opforge.profiler.results import read_results

def sweep_that_is_stopped(options, keep):
    keep(*read_results([pathlib.Path("r.jsonl")]))
    signal.raise_signal({stop:d})

signal.signal({stop:d}, signal.SIG_DFL)
options.device_ordinals = lambda text: [0]
tuning.run_sweep = sweep_that_is_stopped
main(["tune"])
"""
    python("-c", script, status=128 + stop)
    assert [entry.configuration for entry in tuning.read_table(table).values()] == [TUNED]
