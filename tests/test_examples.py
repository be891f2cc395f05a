"""The examples run as they stand: on the GPU if there is one, else small, on the emulator."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import exhaustive, json_rows

import opforge
from opforge.runtime.device import why_no_gpu

EXAMPLES = Path(__file__).parent.parent / "examples"
# As a user wrote a family for release 0.1, with no declared operands. It must never be edited.
OLD_ROW_SCALE = "../tests/plugins/release_0_1/row_scale.py"
PLUGINS = [
    exhaustive("row_scale.py", "row_scale_bf16"),
    (OLD_ROW_SCALE, "row_scale_f32"),
    exhaustive("softsign.py", "softsign_f32_f32_f16"),
]


@pytest.mark.parametrize(
    ("script", "printed"),
    [("row_scale.py", "[3. 3. 3. 3.]"), (OLD_ROW_SCALE, "[3. 3. 3. 3.]"), ("softsign.py", "0.75 -0.5")],
)
def test_a_plugin_runs_as_a_script(device, python, script, printed):
    assert printed in python(EXAMPLES / script).stdout


@pytest.mark.parametrize(("script", "kernels"), PLUGINS)
def test_a_plugin_gets_every_command(device, python, tmp_path, script, kernels):
    def run(command, *flags):
        return python("-m", "opforge", command, f"--plugin={EXAMPLES / script}", f"--kernels={kernels}", *flags).stdout

    assert run("list").strip().endswith(kernels)
    if device.is_host:
        assert "match NumPy" in run("check", "--configs=t256_v1_c32" if "softsign" in script else "--configs=t")
    run(*(["profile"] if device.is_host else ["tune", "--table=t.json"]), "--m=4", "--n=64", "--json=r.jsonl")
    assert {row["disposition"] for row in json_rows(tmp_path / "r.jsonl")} == {"passed"}
    assert (tmp_path / "t.json").exists() != device.is_host


def test_an_activation_that_differs_from_its_twin_is_incorrect(python, tmp_path):
    (tmp_path / "wrong.py").write_text((EXAMPLES / "softsign.py").read_text().replace("1.0f +", "1.001f +"))
    flags = "--plugin=wrong.py --kernels=softsign_f32_f32_f32 --configs=default --m=4 --n=64"
    assert "incorrect" in python("-m", "opforge", "profile", *flags.split(), status=1).stdout


@pytest.mark.parametrize("script", ["split_k_gemm.py", "moe_combine.py"])
@pytest.mark.parametrize("visible", [exhaustive("host"), pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_torch_example_checks_itself_and_prints_timings(python, script, visible):
    pytest.importorskip("torch")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if visible == "host" and not why_no_gpu() else {}
    last_cells = python(EXAMPLES / script, **hidden).stdout.splitlines()[-1].strip("|").split("|")
    assert all(float(cell) > 0 for cell in last_cells[1:])


@pytest.mark.gpu
def test_the_header_in_a_cupy_kernel(python):
    pytest.importorskip("cupy")
    assert "sums to 1.0000" in python(EXAMPLES / "cupy_softmax.py").stdout


@pytest.mark.exhaustive
def test_the_outputs_feed_fp8_gemms(device, python):
    pytest.importorskip("torch")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.is_host else {}
    assert python(EXAMPLES / "fp8_linear.py", **hidden).stdout.count("relative error") == 2


@pytest.mark.parametrize("values", [[1, -60], [0, 0], [-3e-9, 0]])
def test_the_readmes_fp8_recipe_keeps_negative_tiny_and_zero_tensors(values):
    readme = (EXAMPLES.parent / "README.md").read_text()
    recipe = re.search(r"^out = [^\n]*\n(.*?)```", readme, re.DOTALL | re.MULTILINE)[1]
    names = {"opforge": opforge, "np": np, "out": np.array([values], np.float32)}
    exec(recipe, names)
    np.testing.assert_allclose(names["fp8"].out.astype(np.float32) * names["fp8"].scale_inv, [values], rtol=2**-4)


def test_the_fp8_example_quantises_zeros():
    torch = pytest.importorskip("torch")
    function = re.search(r"^def quantise.*?\n\n\n", (EXAMPLES / "fp8_linear.py").read_text(), re.DOTALL | re.MULTILINE)
    names = {"opforge": opforge, "torch": torch}
    exec(function[0], names)
    result = names["quantise"](torch.zeros(2, 8), torch.float8_e5m2)
    assert not (result.out.float() * result.scale_inv).any()


@pytest.mark.exhaustive
def test_a_kernel_that_all_reduces_from_inside(device, python):
    pytest.importorskip("torch")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.is_host else {}
    assert ("compiles" if device.is_host else "largest error") in python(
        EXAMPLES / "tile_allreduce.py", **hidden
    ).stdout
