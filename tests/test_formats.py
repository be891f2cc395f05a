"""One sample of each stored format's each version. They never change, and every later opforge must read them whole."""

import json
from dataclasses import asdict
from pathlib import Path

from helpers import json_rows

import opforge
from opforge.manifest.tuning import read_table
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


def test_no_operation_or_configuration_name_goes_away():
    for group in json.loads((SAMPLES / "names.json").read_text()):
        for name in group["operations"]:
            assert set(group["configurations"]) <= set(map(str, opforge.get(name).configurations)), name
