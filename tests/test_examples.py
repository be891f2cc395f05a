"""The examples run as they stand: on the GPU if there is one, else small, on the emulator."""

import re
import runpy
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
    printed = python(EXAMPLES / script, **hidden).stdout
    assert "x the speed of" in printed and "incorrect" not in printed and "failed" not in printed


@pytest.mark.gpu
def test_a_triton_kernel_is_verified_and_timed(python):
    pytest.importorskip("triton")
    assert python(EXAMPLES / "benchmark_triton.py").stdout.endswith("12 passed.\n")


@pytest.mark.gpu
def test_the_header_in_a_cupy_kernel(python):
    pytest.importorskip("cupy")
    assert "sums to 1.0000" in python(EXAMPLES / "cupy_softmax.py").stdout


@pytest.mark.exhaustive
def test_fp8_training_checks_itself_and_prints_losses_and_timings(device, python):
    pytest.importorskip("torch")
    hidden = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if device.is_host else {}
    printed = python(EXAMPLES / "fp8_training.py", f"--steps={10 if device.is_host else 60}", **hidden).stdout
    recipes = re.findall(r"^\| (\w+) \| [\d.]+ \| [\d.]+ \| [\d.]+ \|$", printed, re.MULTILINE)
    assert recipes == ["bf16", "current", "row"] + ["blockwise"] * ("left out" not in printed)


@pytest.fixture
def fp8_linear(device, monkeypatch):
    """Makes the example's layer. torch has no blockwise GEMM for the CPU, so there one is stood in for."""
    torch = pytest.importorskip("torch")
    layers = runpy.run_path(EXAMPLES / "fp8_layer.py")
    if device.is_host:
        monkeypatch.setattr(torch.nn.functional, "scaled_mm", blockwise_gemm_on_the_host(torch))

    def make(recipe, inputs, outputs, **keywords):
        capability = None if device.is_host else torch.cuda.get_device_capability()
        if capability and (capability < (8, 9) or (recipe == "blockwise" and capability != (9, 0))):
            pytest.skip(f"torch has no GEMM for {recipe} scaling on this GPU")
        torch.manual_seed(0)
        return layers["Fp8Linear"](inputs, outputs, recipe=recipe, device="cuda" if capability else "cpu", **keywords)

    return make


def blockwise_gemm_on_the_host(torch):
    scaled_mm = torch.nn.functional.scaled_mm

    def gemm(a, b, a_scales, a_blocks, b_scales, b_blocks, bias, output_dtype):
        scaled_mm(a.to("meta"), b.to("meta"), a_scales.to("meta"), a_blocks, b_scales.to("meta"), b_blocks)
        is_square = b_blocks == torch.nn.functional.ScalingType.BlockWise128x128
        b_scales = b_scales.repeat_interleave(128, 1) if is_square else b_scales.t()
        a = a.float() * a_scales.repeat_interleave(128, 1)
        b = b.float() * b_scales.repeat_interleave(128, 0)[: len(b)]
        return (a @ b + (0 if bias is None else bias)).to(output_dtype)

    return gemm


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["current", "row", "blockwise"])
def test_the_fp8_layer_is_a_linear_layer_but_for_rounding(fp8_linear, recipe):
    import torch

    layer = fp8_linear(recipe, 256, 384, dtype=torch.bfloat16)
    torch.nn.init.normal_(layer.bias, std=0.2)
    x = layer.weight.new_empty(2, 64, 256).normal_().requires_grad_()
    gradient = x.new_empty(2, 64, 384).normal_(std=1e-6)

    def both_passes(y):
        return y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), gradient)

    results = both_passes(layer(x)), both_passes(torch.nn.functional.linear(x, layer.weight, layer.bias))
    # Rounding to k fraction bits leaves a relative error of about 0.21 * 2^-k, and two operands' add in quadrature.
    forward = 0.21 * np.hypot(2**-3, 2**-3)
    backward = 0.21 * np.hypot(2**-2, 2**-3) if recipe == "current" else forward
    for got, expected, error in zip(*results, (forward, backward, backward, 2**-8), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert (got - expected).float().norm() < 1.2 * error * expected.float().norm()


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["current", "row", "blockwise"])
def test_the_fp8_layer_takes_zeros_and_f32_weights(fp8_linear, recipe):
    layer = fp8_linear(recipe, 128, 128, bias=False)
    y = layer(layer.weight.new_zeros(128, 128).bfloat16())
    y.backward(y.detach())
    assert not y.any() and not layer.weight.grad.any()


@pytest.mark.parametrize("values", [[1, -60], [0, 0], [-3e-9, 0]])
def test_the_readmes_fp8_recipe_keeps_negative_tiny_and_zero_tensors(values):
    readme = (EXAMPLES.parent / "README.md").read_text()
    recipe = re.search(r"^out = [^\n]*\n(.*?)```", readme, re.DOTALL | re.MULTILINE)[1]
    names = {"opforge": opforge, "np": np, "out": np.array([values], np.float32)}
    exec(recipe, names)
    np.testing.assert_allclose(names["fp8"].out.astype(np.float32) * names["fp8"].scale_inv, [values], rtol=2**-4)


@pytest.mark.exhaustive
def test_a_kernel_that_all_reduces_from_inside(device, python):
    pytest.importorskip("torch")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.is_host else {}
    assert ("compiles" if device.is_host else "largest error") in python(
        EXAMPLES / "tile_allreduce.py", **hidden
    ).stdout
