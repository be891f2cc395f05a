"""One sample of each stored format's each version. They never change, and every later opforge must read them whole."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from helpers import F32, json_rows

import opforge
from opforge.generator import Target
from opforge.manifest.operation import definition_of
from opforge.manifest.tuning import choose, read_table
from opforge.profiler.results import read_results

SAMPLES = Path(__file__).parent / "formats"


def test_results_version_1():
    stored = json_rows(SAMPLES / "results-1.jsonl")
    read = [asdict(row) for row in read_results([SAMPLES / "results-1.jsonl"])]
    assert len(read) == 3 and all(row.items() >= original.items() for row, original in zip(read, stored, strict=True))


def test_tuning_version_1():
    (stored,) = json.loads((SAMPLES / "tuning-1.json").read_text())["entries"]
    (read,) = read_table(SAMPLES / "tuning-1.json").values()
    assert read._asdict().items() >= stored.items()


def test_the_stored_entry_is_still_in_force(monkeypatch):
    monkeypatch.setenv("OPFORGE_TUNING", str(SAMPLES / "tuning-1.json"))
    (entry,) = read_table(SAMPLES / "tuning-1.json").values()
    definition = definition_of(opforge.get(entry.operation))
    problem = definition.problem(**definition.example(m=1, n=4096, partitions=16))
    choice = choose(definition, problem, Target(entry.device, 90, 132, 60 << 20))
    assert str(choice.configuration) == entry.configuration and choice.reason.startswith("tuned")


def test_no_problem_class_changes_its_name():
    """Users' tuning entries are keyed by these."""
    for case in json.loads((SAMPLES / "classes.json").read_text()):
        definition = definition_of(opforge.get(case["operation"]))
        problem = definition.problem(**definition.example(**case["arguments"]))
        assert definition.problem_class(problem) == case["class"], case


def test_no_operation_or_configuration_name_goes_away():
    for group in json.loads((SAMPLES / "names.json").read_text()):
        for name in group["operations"]:
            assert set(group["configurations"]) <= set(map(str, opforge.get(name).configurations)), name


def test_sources_version_1(cli):
    """A later `generate` reads the index, to remove the files that it lists and no others."""
    index = json.loads((SAMPLES / "sources-1.json").read_text())
    listed = Path("out", index["operations"][0]["configurations"][0]["file"])
    listed.parent.mkdir(parents=True)
    listed.touch()
    shutil.copy(SAMPLES / "sources-1.json", "out/manifest.json")
    cli("generate --kernels=axis_reduce_all --configs=rows_l1_v1_d8_r1 --output=out")
    assert not listed.exists() and json.loads(Path("out/manifest.json").read_text()).keys() >= index.keys()


def test_a_csv_file_can_still_be_appended_to(cli):
    shutil.copy(SAMPLES / "results-1.split_k.csv", "old.split_k.csv")
    cli(f"profile --kernels={F32} --m=1 --n=8 --configs=default --output=old --append")
    assert Path("old.split_k.csv").read_bytes().startswith((SAMPLES / "results-1.split_k.csv").read_bytes())


def test_a_row_that_lacks_an_argument_has_it_at_its_default():
    row = read_results([SAMPLES / "results-1.jsonl"])[0]
    older = replace(row, arguments={name: value for name, value in row.arguments.items() if name != "beta"})
    assert older.key == row.key
    assert older.key != replace(row, arguments=row.arguments | {"beta": 1}).key
