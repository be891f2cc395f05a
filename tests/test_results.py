"""`opforge compare` and `opforge report`."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import asdict, fields
from pathlib import Path

import pytest
from helpers import timed_row, write_rows

from opforge.profiler.results import HEADER, Row, read_results

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
NO_GRAPHS = {"use-cuda-graphs": False}
HOSTILE = "</td><script>document.title='owned'</script>$x^"


@pytest.mark.parametrize(
    ("new", "changes", "verdict", "status"),
    [
        (10.1, {}, "same", 0),
        (10.5, {}, "slower", 1),
        (9.5, {}, "faster", 0),
        (10.5, {"noise": 0.04}, "unclear", 0),
        (20, {"device": "host"}, "unclear", 0),
    ],
)
def test_compare_weighs_the_change_against_the_noise(cli, new, changes, verdict, status):
    write_rows("old.jsonl", [timed_row(10)])
    write_rows("new.jsonl", [timed_row(new, **changes)])
    assert f"1 {verdict}" in cli("compare old.jsonl new.jsonl", status).stdout.splitlines()[-1]


@pytest.fixture
def compare(cli):
    def run(old, new, status=0, flags=""):
        write_rows("old.jsonl", old)
        write_rows("new.jsonl", new)
        return cli(f"compare old.jsonl new.jsonl {flags}", status).stdout

    return run


def default(microseconds, configuration, **changes):
    return timed_row(microseconds, configuration, is_default=True, **changes)


def runs(*times, **changes):
    return [timed_row(microseconds, **changes) for microseconds in times]


def test_a_default_that_moves_to_a_slower_configuration_fails(compare):
    output = compare([default(10, "a"), timed_row(30, "b")], [timed_row(10, "a"), default(30, "b")], 1)
    assert "1 slower, 2 same" in output and "the default, which was a" in output


@pytest.mark.parametrize(("new", "verdict", "status"), [(30, "slower", 1), (10, "same", 0), (5, "faster", 0)])
def test_sweeps_of_the_default_alone_compare_whatever_its_name(compare, new, verdict, status):
    output = compare([default(10, "a")], [default(new, "b")], status, "--strict")
    assert f"1 {verdict}" in output and "missing" not in output


def test_a_default_that_stays_is_counted_once(compare):
    assert "1 slower" in compare([default(10, "a")], [default(30, "a")], 1)


@pytest.mark.parametrize("disposition", ["incorrect", "failed", "not_supported", "not_run", "invalid_problem"])
@pytest.mark.parametrize(("device", "time"), [("GPU X", 10), ("GPU X", 0), ("host", 10)])
def test_a_row_that_stops_passing_fails(compare, disposition, device, time):
    steady = timed_row(10, m=2, device=device)
    bad = timed_row(0, disposition=disposition, device=device)
    assert "1 rows no longer pass" in compare([timed_row(time, device=device), steady], [bad, steady], 1)
    compare([bad, steady], [bad, steady])


def test_one_wrong_repeat_fails(compare):
    compare(runs(10), [*runs(10), timed_row(0, disposition="incorrect"), *runs(10)], 1)


@pytest.mark.parametrize(
    "now",
    [
        default(0, "b", disposition="incorrect", settings=NO_GRAPHS),
        timed_row(0, "b", disposition="failed"),  # A dead worker records neither the mark nor the settings.
        timed_row(0, "default", disposition="invalid_problem"),
    ],
)
def test_a_default_that_moves_and_breaks_fails(compare, now):
    steady = timed_row(10, m=2)
    assert "1 rows no longer pass" in compare([default(10, "a", settings=NO_GRAPHS), steady], [now, steady], 1)


def test_rows_that_were_not_verified_are_named(compare):
    assert "1 of the new rows were not verified" in compare(runs(10), runs(10, disposition="not_verified"))


def test_missing_rows_are_counted_and_fail_only_if_strict(compare):
    old = [timed_row(10), timed_row(10, m=2), timed_row(0, m=3), timed_row(0, m=4, disposition="not_supported")]
    assert "2 rows of old.jsonl are missing" in compare(old, runs(10))
    assert "missing from new.jsonl: " in compare(old, runs(10), 1, "--strict")
    compare(runs(10), old, 0, "--strict")


def test_settings_keep_rows_apart(compare):
    old = [*runs(10), *runs(40, settings=NO_GRAPHS)]
    output = compare(old, [*runs(12), *runs(38, settings=NO_GRAPHS)], 1)
    assert "1 faster, 1 slower" in output and "cold --use-cuda-graphs=false" in output
    output = compare(runs(40, settings=NO_GRAPHS), runs(12), 1)
    assert "0 faster" in output and "--use-cuda-graphs=false against the defaults" in output


def test_local_ranks_are_not_held_against_real_ones(compare):
    local, real = (runs(us, environment={"ranks": ranks}) for us, ranks in ((10, "local"), (40, "real")))
    assert "2 same" in compare(local + real, real + local)


def test_a_setting_that_a_row_lacks_is_at_its_default_and_seeds_are_repeats(compare):
    assert "1 same" in compare(runs(10), runs(10, settings={"use-cuda-graphs": True, "seed": 7}))


def test_runs_of_an_edited_kernel_are_not_pooled_with_earlier_ones(compare):
    old = runs(10, 10, 10, source_hash="0")
    output = compare(old, old + runs(30, source_hash="1"), 1)
    assert "1 slower" in output and "3 rows of new.jsonl are left out" in output


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([10] * 9 + [14], [15] * 10, "slower"),
        ([10] * 9 + [14], [11] * 10, "slower"),
        ([10, 10, 14], [11], "slower"),
        ([10, 14], [15, 15], "slower"),
        ([10], [11, 30], "slower"),
        ([11, 30], [10], "faster"),
        ([10] * 9 + [14], [10] * 9 + [3], "same"),
        ([10] * 6 + [14] * 4, [10] * 4 + [14] * 6, "unclear"),
        ([9, 10, 11], [9.5, 10.5, 11.5], "unclear"),
        ([9, 10, 11] * 20, [9.8, 10.8, 11.8] * 20, "slower"),
    ],
)
def test_repeats_outvote_an_outlier(compare, old, new, verdict):
    assert f"1 {verdict}" in compare(runs(*old), runs(*new), int(verdict == "slower"))


@pytest.mark.parametrize(("new", "verdict"), [(10, "same"), (10.5, "slower")])
def test_repeats_make_a_noisy_row_sure(compare, new, verdict):
    assert "1 unclear" in compare(runs(10, noise=0.04), runs(new, noise=0.04))
    assert f"1 {verdict}" in compare(runs(10, noise=0.04) * 16, runs(new, noise=0.04) * 16, int(verdict == "slower"))


def test_a_folder_gives_all_its_result_files(cli):
    Path("all").mkdir()
    assert "holds no" in cli("compare all all", 1).stderr
    for m, name in enumerate(["a.jsonl", "b.JSONL", "c.json", "a.jsonl~"]):
        write_rows(f"all/{name}", [timed_row(10, m=m)])
    Path("all/other.json").write_text("{}")
    assert "3 same" in cli("compare all all").stdout


def test_compare_keeps_devices_apart(cli):
    for name, factor in (("old", 1), ("new", 2)):
        write_rows(f"{name}.jsonl", [timed_row(factor), timed_row(9 * factor, device="GPU Y")])
    assert "2 slower" in cli("compare old.jsonl new.jsonl", 1).stdout


def test_compare_takes_shards_and_tells_of_lost_rows(cli):
    Path("new").mkdir()
    for m in (1, 2, 3):
        write_rows(f"old{m}.jsonl", [timed_row(10, m=m)])
        write_rows(f"new/{m}.jsonl", [timed_row(10, m=m, disposition="incorrect" if m == 3 else "passed")])
    output = cli("compare old1.jsonl,old2.jsonl,old3.jsonl new", 1).stdout
    assert "2 same" in output and "incorrect in new" in output and "1 rows of" in output
    assert "no timed row in common" in cli("compare old1.jsonl old2.jsonl", 1).stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not an opforge result file"),
        ("Problem,Provider\n1,CUTLASS\n", "not an opforge result file"),
        (HEADER.replace("1", "2"), "version 2"),
        (HEADER + timed_row(1).line()[:40], "torn row"),
        (HEADER + "{}\n" + timed_row(1).line(), "line 2"),
        (HEADER + timed_row(1, noise="low").line(), "noise is 'low'"),
        (HEADER + timed_row(1, device=None).line().strip(), "device is None"),
        (HEADER + timed_row(1).line()[:40] + HEADER + timed_row(1).line(), "line 2, is torn"),
        (HEADER + timed_row(1).line() + HEADER.replace("1", "2"), "version 2"),
        (HEADER + "null\n", "line 2"),
        pytest.param(HEADER + "[" * 10**5 + "\n", "line 2", id="deep"),
    ],
)
@pytest.mark.parametrize("command", ["compare r.jsonl r.jsonl", "report r.jsonl --output=r.html", "tune r.jsonl"])
def test_a_torn_or_foreign_file_is_named(cli, command, content, cause):
    Path("r.jsonl").write_text(content)
    assert cause in cli(command, 2).stderr
    assert [path.name for path in Path().iterdir()] == ["r.jsonl"]


def test_a_file_resaved_on_windows_reads_the_same(cli):
    Path("r.jsonl").write_text("\ufeff" + HEADER + timed_row(1).line() + "\n", newline="\r\n")
    assert "1 same" in cli("compare r.jsonl r.jsonl").stdout


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\n\n", ""])
def test_files_joined_with_cat_give_every_row(tmp_path, start, end):
    rows = [timed_row(10, m=m) for m in (1, 2)]
    parts = [HEADER + rows[0].line(), HEADER, HEADER + rows[1].line()]
    (tmp_path / "r.jsonl").write_bytes("".join(start + part.strip() + end for part in parts).encode())
    assert read_results([tmp_path / "r.jsonl"]) == rows


@pytest.mark.parametrize("name", [field.name for field in fields(Row)])
def test_a_wrongly_typed_field_is_named(tmp_path, name):
    row = asdict(timed_row(10, registers=32))
    wrong = {
        str: [None, 1, {}],
        bool: [None, 1, "true"],
        int: [True, "1", -1, 1.5, 10**400],
        float: [True, "1", -1, float("nan"), float("inf"), 10**400],
        dict: [None, "a"],
    }[type(row[name])]
    if name in ("tags", "arguments"):
        wrong.append({"m": [1]})
    for value in [*wrong, []]:
        (tmp_path / "r.jsonl").write_text(HEADER + json.dumps(row | {name: value}))
        with pytest.raises(ValueError, match=f"line 2, .*{name.removesuffix('s')}"):
            read_results([tmp_path / "r.jsonl"])


def test_the_report_plots_medians_and_keeps_settings_apart(cli):
    ours = runs(10, 1, 10) + runs(30, settings=NO_GRAPHS)
    theirs = runs(20, 2000, 20, provider="torch") + runs(45, provider="torch", settings=NO_GRAPHS)
    write_rows("r.jsonl", ours + theirs)
    cli("report r.jsonl --output=r.html")
    html = Path("r.html").read_text()
    assert re.findall(r"(\S+)x the speed of torch", html) == ["2.00", "1.50"]
    assert html.count("<tr class") == 8 and html.count("<td>--use-cuda-graphs=false") == 2


@pytest.fixture
def page(cli):
    write_rows("a.jsonl", [timed_row(us, HOSTILE, m, tags={HOSTILE: HOSTILE}) for m, us in ((1, 9), (2, 100), (3, 20))])
    write_rows("b.jsonl", [timed_row(0, disposition="failed", status=HOSTILE), timed_row(30, "", provider="torch")])
    cli("report a.jsonl b.jsonl --output=r.html")
    return Path("r.html").resolve()


def test_the_report_is_one_offline_page(page, cli):
    html = page.read_text()
    assert html.count("<svg") == 3 and html.count("<script>") == 1 and "3.33x the speed of torch" in html
    assert not re.search(r'(src|href)="(?!#)', html)
    assert "would overwrite" in cli("report a.jsonl --output=a.jsonl", 2).stderr


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_table_sorts_and_filters_in_a_browser(page, tmp_path):
    probe = """<script>
      const column = headings.findIndex(heading => heading.textContent.startsWith("Time"));
      const times = () => [...body.rows].filter(row => !row.hidden).map(row => row.cells[column].textContent);
      const seen = {title: document.title, tag: headings[0].textContent.length};
      headings[column].click(); seen.up = times();
      headings[column].click(); seen.down = times();
      const filter = document.querySelector("input");
      filter.value = "TORCH m=1"; filter.dispatchEvent(new Event("input")); seen.filtered = times();
      document.body.textContent = JSON.stringify(seen);
    </script>"""
    page.write_text(page.read_text() + probe)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path / 'browser'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert json.loads(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]) == {
        "title": "opforge report",
        "tag": len(HOSTILE),
        "up": ["9.00", "20.00", "30.00", "100.00", ""],
        "down": ["100.00", "30.00", "20.00", "9.00", ""],
        "filtered": ["30.00"],
    }
