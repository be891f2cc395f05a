import io
import re
import tracemalloc
from contextlib import suppress
from functools import partial

import pytest
from helpers import F32, PLAIN
from hypothesis import given
from hypothesis import strategies as st

from opforge import OpforgeError, find
from opforge.generator import Flag
from opforge.manifest.patterns import matches, matching, split_patterns
from opforge.profiler.space import parse_values
from opforge.profiler.testlist import read_patterns, read_testlist

CLEAN = f"operation,m,n,alpha\n{F32},4,8,1.5\n{F32},16,32,\n"
NOTED = f"operation,m,note\n{F32},1,first\n{F32},2,second\n{F32},3,third\n"


def planned(cli, tmp_path, content, status=0, flags=""):
    (tmp_path / "list.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return cli(f"profile --testlist-file=list.csv --mode=dry_run --configs=default --partitions=3 {flags}", status)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.upper(),
        CLEAN.replace("alpha", "alpha,Notes").replace("1.5", "1.5,slow on Tuesdays"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "Shapes, for the release,,\n\n" + CLEAN.replace("\n", ",,\n,,,,,\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("operation", "").replace(",8,", ',"8.0",'),
        f",operation,m,n,alpha\n0,{F32},4,8,1.5\n1,{F32},16,32,\n",
        f'operation,m,n,alpha,note\n{F32},4,8,1.5,"slow, and\n""worse"" at 1, 2, 3"\n{F32},16,32,,a 5" card\n',
        f"note,operation,m,n,alpha\n# a comment\n#1 in the trace,{F32},4,8,1.5\n,{F32},16,32,\n",
        '"Shapes\n' + CLEAN,
        CLEAN.replace("1.5\n", "1.5\n\ufeffoperation,m,n,alpha\n"),
    ],
)
def test_a_list_as_spreadsheets_save_it(cli, tmp_path, saved):
    problems = [" ".join(line.split()[:5]) for line in planned(cli, tmp_path, saved).stdout.splitlines()]
    assert problems == [f"{F32} m=4 n=8 partitions=3 alpha=1.5", f"{F32} m=16 n=32 partitions=3 alpha=1"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.replace("alpha", "alhpa"), "nearest: alpha"),
        (CLEAN.replace(",8,", ',"4,096",'), "line 2: n is '4,096', which is ambiguous"),
        (CLEAN.replace(",8,", ",4.000,"), "ambiguous"),
        (CLEAN.replace(",8,", ",4,096,"), "under no heading"),
        (CLEAN.replace("f32,16", "f31,16"), "line 3: no operation"),
        (CLEAN.replace("alpha", "m"), "two columns for m"),
        (CLEAN.split("\n", 1)[1], "no header"),
        (f"{F32},2,2\n{CLEAN}", "line 1: this row has no header above it"),
        (NOTED.replace("first", '"first'), "line 2: a quote is not closed"),
        (NOTED.replace("first", '"first').replace("third", 'third"'), "line 2: a quote is not closed"),
        (NOTED.replace("first", '"first').replace("second", '"second'), "line 2: a quote is not closed"),
        (NOTED.replace("second", '"second').replace("f32,3", "f31,3"), "line 3: a quote is not closed"),
        (NOTED.replace("first\n", 'first\n# so,"what\n'), "line 3: a quote is not closed"),
        (f"id,{CLEAN}", "column 'id'"),
        (CLEAN.split("\n")[0], "no rows"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_list_that_cannot_be_read_names_the_cause(cli, tmp_path, saved, cause):
    assert cause in planned(cli, tmp_path, saved, 2).stderr


def test_a_list_from_pandas(cli, tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"operation": PLAIN + "cf32_cf32_cf32", "m": [4, None], "alpha": [1.5 - 2j, 1]})
    read_back = pandas.read_csv(io.StringIO(frame.to_csv()))
    for saved in (frame, read_back, frame.reset_index(), frame.set_index("operation")):
        lines = planned(cli, tmp_path, saved.to_csv()).stdout.splitlines()
        assert [line.split()[1:5:3] for line in lines] == [["m=4", "alpha=1.5-2.0j"], ["m=256", "alpha=1"]]


@pytest.mark.parametrize(
    ("saved", "flags", "rows", "notice"),
    [
        (CLEAN + f"{F32},4,8,1.5\n", "", 2, "same problem run once, which saves 1 of 3"),
        (CLEAN + f"{PLAIN}f64_f64_f64,4,8\n", "--ignore-kernels=f64", 2, "leave out 1 of 3 rows"),
    ],
)
def test_rows_that_do_not_run_are_counted(cli, tmp_path, saved, flags, rows, notice):
    result = planned(cli, tmp_path, saved, flags=flags)
    assert len(result.stdout.splitlines()) == rows and notice in result.stderr


def test_rows_that_no_configuration_or_rank_count_fits_are_counted(cli, tmp_path, monkeypatch):
    (tmp_path / "mixed.csv").write_text(CLEAN + find("axis_reduce")[0].name)
    assert "nothing in 1 of 2" in cli("profile --testlist-file=mixed.csv --mode=dry_run --configs=staged").stderr
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    saved = "operation,ranks\ntile_sum_allreduce_bf16,2\ntile_sum_allreduce_bf16,4\n"
    assert "1 of 2 problems are left out" in planned(cli, tmp_path, saved).stderr


def test_ranges_are_counted_before_they_are_listed(cli, tmp_path):
    saved = "operation,m,n\n" + "".join(f"{F32},1:99999,{n}\n" for n in range(2000))
    planned(cli, tmp_path, CLEAN)  # Imports are no part of the measure.
    tracemalloc.start()
    try:
        errors = planned(cli, tmp_path, saved, 2).stderr
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "199,998,000 pairs" in errors and peak_bytes < 20e6


def test_too_many_rows_or_patterns_are_refused_before_any_is_looked_up(cli, tmp_path):
    assert "more than 100,000 rows" in planned(cli, tmp_path, "operation,m\n" + "absent,1\n" * 100_001, 2).stderr
    (tmp_path / "kernels.txt").write_text("".join(f"absent{number}\n" for number in range(100_000)))
    assert "the limit is 10,000" in cli("list --kernels-file=kernels.txt", 2).stderr
    (tmp_path / "kernels.txt").write_text(f"{F32}\n" * 100_000)
    assert cli("list --kernels-file=kernels.txt").stdout == F32 + "\n"


def test_decimal_ranges_include_their_end():
    assert parse_values(Flag("beta", "0", "", float), "0:0.3:0.1,-1") == [0, 0.1, 0.2, 0.3, -1]


@given(st.text("0123456789:,.-+ejinfa _", max_size=14), st.sampled_from([int, float, complex]))
def test_any_range_text_gives_values_or_a_clear_error(text, kind):
    with suppress(OpforgeError):
        assert parse_values(Flag("x", "0", "", kind), text)


@given(st.lists(st.sampled_from([F32, "m", "n", "op", ",", ";", "\n", '"', "1", "\0", " ", "1:"]), max_size=14))
def test_any_list_gives_cases_or_a_clear_error(tmp_path, pieces):
    (tmp_path / "list.csv").write_text("op,m\n" + "".join(pieces))
    with suppress(OpforgeError):
        assert read_testlist(tmp_path / "list.csv", print)


@given(st.text("ab_*, .?[\\B", max_size=10), st.text("ab_", max_size=8))
def test_any_pattern_means_its_pieces_in_order_and_nothing_more(text, name):
    patterns = [pattern.strip().lower() for pattern in text.split(",") if pattern.strip()]
    expected = any(re.search(".*".join(map(re.escape, pattern.split("*"))), name) for pattern in patterns)
    assert matches(name, split_patterns(text)) == expected
    assert any(list(matching([name], pattern)) for pattern in split_patterns(text)) == expected


@given(st.binary(max_size=30))
def test_any_bytes_give_patterns_or_a_list_or_a_clear_error(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    for read in (read_patterns, partial(read_testlist, notice=print)):
        with suppress(OpforgeError):
            assert read(tmp_path / "file")


def test_a_pattern_of_many_stars_does_not_backtrack():
    assert not matches("a" * 5000, ["a*" * 2000 + "b"])
