"""`opforge compare` and `opforge report`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import timed_row, write_rows

from opforge.profiler.results import HEADER

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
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


def test_compare_keeps_devices_apart(cli):
    for name, factor in (("old", 1), ("new", 2)):
        write_rows(f"{name}.jsonl", [timed_row(factor), timed_row(9 * factor, device="GPU Y")])
    assert "2 slower" in cli("compare old.jsonl new.jsonl", 1).stdout


def test_compare_takes_shards_and_tells_of_lost_rows(cli):
    Path("new").mkdir()
    for m in (1, 2, 3):
        write_rows(f"old{m}.jsonl", [timed_row(10, m=m)])
        write_rows(f"new/{m}.jsonl", [timed_row(10, m=m, disposition="incorrect" if m == 3 else "passed")])
    output = cli("compare old1.jsonl,old2.jsonl,old3.jsonl new").stdout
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


@pytest.fixture
def page(cli):
    write_rows("a.jsonl", [timed_row(us, HOSTILE, m, tags={HOSTILE: HOSTILE}) for m, us in ((1, 9), (2, 100), (3, 20))])
    write_rows("b.jsonl", [timed_row(0, disposition="failed", status=HOSTILE), timed_row(30, "", provider="torch")])
    cli("report a.jsonl b.jsonl --output=r.html")
    return Path("r.html").resolve()


def test_the_report_is_one_offline_page(page, cli):
    html = page.read_text()
    assert html.count("<svg") == 3 and html.count("<script>") == 1 and "torch: 3.33x" in html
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
