"""The profiler's torch providers do every recipe of the casts, and are held to the same reference."""

import pytest
from helpers import json_rows

pytest.importorskip("torch")

RECIPES = [
    ("cast_transpose_dbias_swiglu_bf16_e4m3", "--groups=3 --grouping=stacked,offsets"),
    ("quantize_transpose_current_dbias_dgated_silu_bf16_e5m2", "--groups=1,3 --grouping=stacked,offsets"),
    ("quantize_transpose_rowwise_bf16_e4m3", "--groups=1,3 --grouping=stacked,offsets"),
    ("quantize_transpose_square_blockwise_bf16_e4m3", "--groups=2 --scale_layout=te,plain,torch"),
    ("quantize_transpose_vector64_blockwise_swiglu_f16_e4m3", "--scale_layout=te,torch,deepgemm --order=columns"),
    ("quantize_transpose_mx_bf16_e4m3", "--groups=1,2 --scale_layout=te,plain,torch"),
    ("quantize_transpose_mx_dbias_drelu_bf16_e2m1", "--scale_layout=torch"),
    ("quantize_transpose_nvfp4_bf16_e2m1", "--groups=1,2 --scale_layout=te,torch --tensor_scale=found,given"),
]


def dispositions(cli, name, flags):
    cli(f"profile --kernels={name} {flags} --profiling-enabled=false --json=r.jsonl")
    return {row["disposition"] for row in json_rows("r.jsonl")}


@pytest.mark.parametrize(("name", "flags"), RECIPES, ids=[name for name, _ in RECIPES])
def test_eager(device, cli, name, flags):
    assert dispositions(cli, name, f"--m=130 --n=200 {flags} --providers=torch") == {"passed"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("quantize_transpose_current_bf16_e4m3", "--groups=3 --grouping=offsets"),
        ("quantize_transpose_nvfp4_bf16_e2m1", "--scale_layout=torch"),
    ],
)
def test_compiled(cli, monkeypatch, name, flags):
    """Inductor's C++ backend fails an assertion of its own on NVFP4's two directions."""
    monkeypatch.delenv("OPFORGE_DEVICE")
    assert dispositions(cli, name, f"--m=128 --n=256 {flags} --providers=torch_compile") == {"passed"}
