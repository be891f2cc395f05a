"""`opforge.profile`, users' providers, and what the screen shows."""

import re
from pathlib import Path

import pytest
from helpers import F32, FAULTY, json_rows, timed_row

import opforge
from opforge.profiler.text import as_text

SMALL = {"m": 2, "n": 8, "partitions": 3, "configs": "default", "profiling_duration": 1}
FLAGS = f"profile --kernels={F32} --n=8 --partitions=3 --profiling-duration=1 --json=r.jsonl"
PROVIDERS = """
import opforge

def mine(operation, workspace, out, alpha, beta):
    if alpha == 2:
        raise NotImplementedError("no alpha")
    out[...] = workspace.sum(0)

opforge.register_provider("mine", "split_k", mine)
opforge.register_provider("idle", "split_k", lambda operation, workspace, **others: workspace.__imul__(0))
opforge.register_provider("cublas", "axis_reduce", print)
"""


def test_the_rows_are_the_commands(device, cli, capsys):
    rows = opforge.profile(
        F32, **SMALL | {"m": range(1, 4, 2)}, cache=["cold", "warm"], tags={"rev": 7}, json="a.jsonl"
    )
    assert capsys.readouterr().out == "" and rows == json_rows("a.jsonl")
    cli(f"{FLAGS} --m=1,3 --cache=cold,warm --configs=default --tags=rev:7")
    lasting = ("arguments", "configuration", "cache", "disposition", "tags", "device", "bytes", "settings")
    for ours, theirs in zip(rows, json_rows("r.jsonl"), strict=True):
        assert [ours[key] for key in lasting] == [theirs[key] for key in lasting]
    rows.save("a.jsonl")
    assert json_rows("a.jsonl") == json_rows("a.jsonl~") == rows and "4 passed" in str(rows)


def test_rows_go_into_pandas():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(opforge.profile(opforge.get(F32), **SMALL, mode="dry_run", beta=[0, 0.5]))
    assert list(frame.disposition) == ["not_run"] * 2


def test_a_script_needs_no_main_guard_and_its_own_registrations_count(python, tmp_path):
    script = f"""{PROVIDERS}
print("started")
opforge.register_activation("third", cuda="x / 3", reference=lambda x: x / 3)
for kernels, providers in (("{F32}", "opforge"), ("combination_third_f32_f32_f32", "opforge"), ("{F32}", "mine")):
    print(*(row["disposition"] for row in opforge.profile(kernels, providers=providers, **{SMALL})))
"""
    (tmp_path / "script.py").write_text(script)
    assert python("script.py").stdout.split() == ["started", "passed", "passed", "passed"]


def test_a_crash_is_a_row(python):
    call = f"opforge.profile('faulty', plugin='{FAULTY}', configs=['crashes', 'last'])"
    assert python("-c", f"import opforge; print([r['disposition'] for r in {call}])").stdout == "['failed', 'passed']\n"


def test_a_plugins_providers(device, python, tmp_path):
    if not device.is_host:
        pytest.importorskip("torch")
    (tmp_path / "peers.py").write_text(PROVIDERS)
    flags = "--plugin=peers.py --providers=idle,cublas,mine,opforge --configs=default --m=2 --alpha=1,2"
    output = python("-m", "opforge", *f"{FLAGS} {flags}".split(), status=1).stdout
    assert [row["disposition"] for row in json_rows(tmp_path / "r.jsonl")] == [
        *("incorrect", "not_supported", "passed", "passed"),
        *("incorrect", "not_supported", "not_supported", "passed"),
    ]
    assert output.count("cublas") == 2 and "cublas cannot run here: cublas is not registered for split_k" in output
    assert "mine cannot run 1 of its 2 rows: no alpha" in output


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: opforge.profile(F32, partitons=3), "no keyword partitons; nearest: partitions"),
        (lambda: opforge.profile(F32, m=[]), "whole number"),
        (lambda: opforge.profile(F32, m=range(10**12)), "limit"),
        (lambda: opforge.profile(F32, seed=-1), "seed"),
        (lambda: opforge.profile("no_such"), "no operation matches"),
        (lambda: opforge.profile(F32, mode="dry_run").save("r.csv"), "JSON Lines"),
        (lambda: opforge.register_provider("torch", "split_k", print), "already taken"),
        (lambda: opforge.register_provider("a,b", "split_k", print), "lower-case letters"),
        (lambda: opforge.register_provider("a", "splitk", print), "nearest: split_k"),
        (lambda: opforge.register_provider("a", "split_k", 3), "pass a function"),
    ],
)
def test_a_wrong_call_names_its_cause(call, cause):
    with pytest.raises(opforge.OpforgeError, match=cause):
        call()


@pytest.mark.parametrize(
    ("text", "values"), [("1:20:x2", [1, 2, 4, 8, 16]), ("4:9:X1.5,3", [4, 6, 9, 3]), ("1:3:x1.2", [1, 2, 3])]
)
def test_geometric_ranges(text, values):
    assert [row["arguments"]["m"] for row in opforge.profile(F32, **SMALL | {"m": text}, mode="dry_run")] == values


@pytest.mark.parametrize("text", ["0:8:x2", "8:4:x2", "1:8:x1", "1:x2", "1:8:xx", "1:4096:x1.00000001"])
def test_a_wrong_geometric_range(cli, text):
    assert text in cli(f"{FLAGS} --m={text}", 2).stderr


def test_the_screen_has_a_line_for_each_problem_unless_more_is_asked_for(cli):
    flags = f"{FLAGS} --m=1:3 --configs=default,registers_t256 --providers=opforge,cutlass"
    short = cli(f"{flags} --report=r.html").stdout
    assert short.count(F32) == 1 and len(re.findall(r"^  m=\d .* registers_\w+ .* registers_\w+$", short, re.M)) == 3
    assert short.count("cutlass cannot run here") == 1 and short.endswith("The report is in r.html.\n")
    assert Path("r.html").read_text().count("<svg") == 3
    assert cli(f"{flags} --verbose").stdout.count(F32) == cli(f"{flags} --top=1").stdout.count(F32) == 3


def test_speedups_are_those_of_the_configuration_that_a_call_would_run():
    rows = [timed_row(4, "usual", m, is_default=True) for m in (1, 2)] + [timed_row(2, "quick", m) for m in (1, 2)]
    rows += [timed_row(4, "", 1, provider="torch"), timed_row(16, "", 2, provider="torch")]
    rows += [timed_row(1, "wrong"), timed_row(0, "wrong", disposition="incorrect")]
    said = as_text(rows)
    assert "opforge runs at 2.00x the speed of torch (4.00x with the best configuration)" in said
    assert "opforge reaches 25% of the floor" in said and "are 100% faster" in said
    for row in rows:
        row.environment = {"tuned": "quick"}
    assert "opforge runs at 4.00x the speed of torch" in as_text(rows) and "as tuned" in as_text(rows)


def test_a_tag_may_hold_commas_and_colons():
    assert opforge.profile(F32, **SMALL, tags={"a": "x,y:z"}, mode="dry_run")[0]["tags"] == {"a": "x,y:z"}
