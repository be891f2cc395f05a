"""list, show, generate, build and check."""

import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import F32, FAULTY, PLAIN

import opforge

ONE = f"--kernels={F32} --configs=staged_t128_v4_c32_d64_s5,registers_t256_v4_r1_d4"


def test_help_loads_no_heavy_module(python):
    imported = python("-X", "importtime", "-m", "opforge", "--help").stderr
    assert "click" in imported and "numpy" not in imported
    assert "cuda.core" not in python("-X", "importtime", "-m", "opforge", "list").stderr


def test_list_filters(cli):
    Path("kernels.txt").write_bytes(b"\xef\xbb\xbf# wanted\r\n\r\nCOMBINATION_CF*\r\n")
    listed = cli("list --kernels-file=kernels.txt --kernels=tion_s32 --ignore-kernels=cf64 --operation=split_k").stdout
    assert listed.split() == [PLAIN + "cf32_cf32_cf32", PLAIN + "s32_s32_s32"]


@pytest.mark.parametrize("command", ["list", "profile", "check", "build", "generate --output=x"])
def test_a_pattern_that_matches_nothing_fails_with_the_nearest_names(cli, command):
    assert f"nearest: {F32}" in cli(f"{command} --kernels={F32.replace('add', 'ad')}", 1).stderr


def test_show(cli):
    shown = cli(f"show {F32} --m=64 --n=64 --partitions=500").stdout
    assert all(str(configuration) in shown for configuration in opforge.get(F32).configurations)
    assert "staged_t256_v4_c32_d128_s3 would run" in shown and "too few to fill the GPU" in shown
    config = "staged_t128_v4_c32_d64_s5"
    assert cli(f"show {F32} --source --config={config}").stdout == opforge.get(F32).source(config)
    cli(f"show {F32} --layout=tile.svg --config={config}")
    assert ElementTree.parse("tile.svg").getroot().tag.endswith("svg")
    assert "nearest" in cli("show reduce_add", 2).stderr


def test_generate_is_repeatable_and_check_names_each_difference(cli, python):
    python("-m", "opforge", "generate", *ONE.split(), "--output=out")
    cli(f"generate {ONE} --output=out --check")
    index = json.loads(Path("out/manifest.json").read_text())
    edited, removed = (Path("out", c["file"]) for c in index["operations"][0]["configurations"])
    edited.write_text("// edited")
    removed.rename(edited.with_name("mine.cu"))
    found = cli(f"generate {ONE} --output=out --check", 1).stdout.splitlines()
    assert found == [f"differs: {F32}/{edited.name}", f"missing: {F32}/{removed.name}", f"extra: {F32}/mine.cu"]
    assert edited.read_text() == "// edited"


def test_generate_removes_only_its_own_stale_files(cli):
    cli(f"generate {ONE} --output=out")
    Path("out", F32, "mine.cu").touch()
    cli(f"generate --kernels={F32} --configs=registers_t256_v4_r1_d4 --output=out")
    assert sorted(path.name for path in Path("out", F32).iterdir()) == ["mine.cu", "registers_t256_v4_r1_d4.cu"]
    Path("out/manifest.json").write_text('{"name": "a web app"}')
    assert "not written by" in cli(f"generate {ONE} --output=out", 2).stderr


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_generated_file_stands_alone(cli):
    cli(f"generate --kernels={PLAIN}f32_f32_bf16 --configs=staged_t128_v4_c32_d64_s5 --output=out")
    (path,) = Path("out").glob("*/*.cu")
    done = subprocess.run(["nvcc", "-c", "-arch=sm_90", path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_build_and_check(cli):
    assert "kernels are compiled for sm_80, sm_120" in cli(f"build {ONE} --arch=sm_80,sm_120").stdout
    assert "2 configurations of 1 operations match" in cli(f"check {ONE}").stdout
    assert "sm_90" in cli(f"build {ONE} --arch=sm_12", 2).stderr


@pytest.mark.parametrize(("config", "fault"), [("wrong", "differ"), ("uncompilable", "no_such_function")])
def test_check_fails_on_a_bad_kernel(python, config, fault):
    done = python("-m", "opforge", "check", f"--plugin={FAULTY}", "--kernels=faulty", f"--configs={config}", status=1)
    assert fault in done.stdout


@pytest.mark.parametrize(
    ("flag", "environment", "cause"),
    [
        ("--device=0", {"CUDA_VISIBLE_DEVICES": ""}, "--device=host"),
        ("--device=host", {"CXX": "absent"}, "C++ compiler"),
    ],
)
def test_a_missing_tool_gets_one_line(python, flag, environment, cause):
    errors = python("-m", "opforge", "profile", flag, status=1, **environment).stderr
    assert cause in errors.splitlines()[-1] and "Traceback" not in errors


def test_check_writes_a_junit_case_for_each_configuration_and_step(python, tmp_path):
    flags = "--kernels=faulty --configs=first,wrong --arch=sm_90 --junit-output=r"
    python("-m", "opforge", "check", f"--plugin={FAULTY}", *flags.split(), status=1)
    cases = ElementTree.parse(tmp_path / "r.faulty.junit.xml").iterfind(".//testcase")
    assert {case.get("name"): [outcome.tag for outcome in case] for case in cases} == {
        "first compiles for sm_90": [],
        "wrong compiles for sm_90": [],
        "first matches NumPy on the emulator": [],
        "wrong matches NumPy on the emulator": ["failure"],
    }
