"""MXFP8, MXFP4 and NVFP4 from both epilogues, and the conversion to e2m1 that they share with the casts."""

import ml_dtypes
import numpy as np
import pytest
from helpers import PLAIN, assert_same_bits, dtype, exhaustive, json_rows, random
from quantising import by_blocks, nearest
from test_microscaling import laid_out, mx_rule, nv_rule

import opforge
from opforge import Team, epilogue
from opforge.generator import render
from opforge.manifest.compilers import compile_for_gpu
from opforge.manifest.operation import definition_of

MXFP8 = {"out_dtype": "e4m3", "block": (1, 32)}
MXFP4 = {"out_dtype": "e2m1", "block": (1, 32)}
NVFP4 = {"block": (1, 16), "scale": 300.7}
FORMATS = {"mxfp8": MXFP8, "mxfp4": MXFP4, "nvfp4": NVFP4}
each_format = pytest.mark.parametrize("call", FORMATS.values(), ids=FORMATS)


def expected(x, block, out_dtype="e2m1", scale=None, scale_rounding="up", scale_layout="te"):
    """out and scale_inv, as bytes."""
    rule = nv_rule(scale) if block == (1, 16) else mx_rule(out_dtype, scale_rounding)
    out, scales = by_blocks(x, block, out_dtype, rule)
    return out.view(np.uint8), laid_out(scales, scale_layout, False).view(np.uint8)


def assert_holds(result, out, scales):
    got = np.asarray(result.out)
    assert got.shape == out.shape
    assert_same_bits(got, out.view(got.dtype))
    np.testing.assert_array_equal(np.asarray(result.scale_inv).view(np.uint8), scales, strict=True)


def every_bf16():
    """Each pattern among its neighbours, among nearby magnitudes, among any others, and alone in its block."""
    patterns, rng = np.arange(65536, dtype=np.uint16), np.random.default_rng(0)
    nearby = patterns[np.argsort(patterns % 32768 + rng.uniform(0, 1024, 65536))]
    alone = np.pad(patterns[:32768, None], ((0, 0), (0, 31)))
    return np.concatenate([patterns, nearby, rng.permutation(patterns), alone.ravel()]).view(dtype("bf16"))


@pytest.mark.parametrize("out_dtype", ["e4m3", "e5m2", "e2m1"])
@pytest.mark.parametrize("rounding", ["up", "floor"])
def test_mx_of_every_bf16(device, out_dtype, rounding):
    x, call = every_bf16().reshape(-1, 1024), {"out_dtype": out_dtype, "block": (1, 32), "scale_rounding": rounding}
    result = epilogue(x, **call)
    assert result.scale_inv.dtype == ml_dtypes.float8_e8m0fnu
    assert_holds(result, *expected(x, **call))
    twin = definition_of(opforge.get(f"{PLAIN}mx_bf16_f32_{out_dtype}")).reference(x=x, scale_rounding=rounding)
    assert_holds(result, twin["out"].view(np.uint8), twin["scale_inv"].view(np.uint8))


@pytest.mark.parametrize("scale", [300.7, exhaustive(1.0), exhaustive(1e-35), 3e38])
def test_nvfp4_of_every_bf16(device, scale):
    x = every_bf16().reshape(-1, 1024)
    result = epilogue(x, block=(1, 16), scale=np.array([scale], np.float32))
    assert result.scale_inv.dtype == dtype("e4m3")
    assert_holds(result, *expected(x, (1, 16), scale=scale))
    twin = definition_of(opforge.get(PLAIN + "nvfp4_bf16_f32_e2m1")).reference(x=x, scale=scale)
    assert_holds(result, twin["out"], twin["scale_inv"].view(np.uint8))


def around(values, steps):
    """The f32s within this many steps of each, of both signs."""
    near = (np.float32(values).view(np.int32)[:, None] + np.arange(-steps, steps, dtype=np.int32)).view(np.float32)
    return np.concatenate([near, -near]).ravel()


def test_e2m1_is_rounded_once_from_f32(device):
    """A 4 in each block makes its scale 1. The steps span a few of f16's, through which the conversion goes."""
    values = around([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7], 2**15).reshape(-1, 16)
    x = np.concatenate([values, np.full_like(values, 4)], 1).reshape(-1, 1024)
    result = epilogue(x, **MXFP4, scale_rounding="floor", scale_layout="plain")
    assert (result.scale_inv == 1).all()
    assert_same_bits(result.out, nearest(x, "e2m1"))


def test_a_scale_rounds_up_just_above_a_power_of_two(device):
    x = np.pad(around(6 * 2.0 ** np.arange(-128, 126), 4)[:, None], ((0, 0), (0, 31))).reshape(-1, 512)
    assert_holds(epilogue(x, **MXFP4), *expected(x, **MXFP4))


@each_format
@pytest.mark.parametrize("layout", ["te", "plain", "torch"])
def test_layouts_are_padded_with_zeros(device, call, layout):
    for shape in ((1, 8), (3, 200), (2, 65, 1048), (128, 128)):
        x, own = random(shape, "bf16"), call | {"scale_layout": layout}
        out, scales = expected(x.reshape(-1, shape[-1]), **own)
        stale = np.full(scales.shape, 0x55, np.uint8).view(dtype("e4m3") if call is NVFP4 else np.uint8)
        assert_holds(epilogue(x, **own, scale_inv=stale), out.reshape(*shape[:-1], -1), scales)


@pytest.mark.parametrize("config", ["tile_t4_g1", "tile_t32_g2"])
def test_packed_output_of_any_even_width_and_strides(device, config):
    x = random((3, 602), "bf16")
    out, scales = expected(x, **NVFP4)
    assert_holds(epilogue(x, **NVFP4, config=config), out, scales)
    whole = np.full((305, 5), 9, np.uint8)
    assert_holds(epilogue(x, **NVFP4, config=config, out=whole.T[1:4, 302:1:-1]), out, scales)
    whole.T[1:4, 2:303] = 9
    assert (whole == 9).all()


@pytest.mark.parametrize("n", [1000, exhaustive(40_000)])
def test_fusing_changes_no_bit(device, n):
    x, residual = random((3, 2 * n), "bf16"), random((3, n), "bf16", 1)
    stages = {"activation": "swiglu", "residual": residual, "norm": "rms"}
    call = MXFP4 | {"scale_layout": "torch"}
    assert_holds(epilogue(x, **stages, **call), *expected(epilogue(x, **stages, out_dtype="f32").out, **call))


@pytest.mark.parametrize(("call", "n"), [(NVFP4, 264), (MXFP8 | {"scale_rounding": "floor"}, 264), (NVFP4, 70)])
def test_every_rank_of_a_team_gets_the_sum_s(device, call, n):
    x, call = random((2, 5, n), "bf16"), call | {"scale_layout": "torch"}
    both = expected(x.astype(np.float32).sum(0), **call)
    with Team.local(2) as team:
        assert_holds(team.epilogue(x, **call), *(np.stack([each, each]) for each in both))


def test_an_array_of_bytes_is_taken_for_e2m1():
    x, out = random((2, 64), "bf16"), np.empty((2, 32), np.uint8)
    assert epilogue(x, block=(1, 32), out=out).out is out
    assert_same_bits(out, expected(x, **MXFP4)[0])


@pytest.mark.parametrize("shape", [(0, 64), (3, 0)])
def test_no_rows_or_no_columns(shape):
    result = epilogue(np.zeros(shape, np.float32), **NVFP4)
    assert result.out.shape == (shape[0], shape[1] // 2) and result.scale_inv.size == 0


def conversions_to_e2m1(cubin):
    """Instructions are 16 bytes. These bits are those of F2FP.SATFINITE.E2M1.F32, as nvdisasm shows it."""
    low, high = np.frombuffer(cubin.code, np.uint64, len(cubin.code) // 16 * 2).reshape(-1, 2).T
    return ((low & 0xFFF == 0x23E) & (high >> 8 & 0xFFFFFF == 0x042070)).sum()


@pytest.mark.parametrize(
    ("arch", "output", "count"), [(90, "e2m1", 0), (100, "e2m1", 4), (120, "e2m1", 4), (100, "e4m3", 0)]
)
def test_the_conversion_instruction_is_in_the_cubin_from_sm_100(arch, output, count):
    definition = definition_of(opforge.get(f"{PLAIN}mx_bf16_f32_{output}"))
    tiling = next(each for each in definition.configurations if str(each) == "tile_t32_g1")
    cubin = compile_for_gpu(render.kernel(definition, tiling, definition.entries(tiling)[0]), arch)
    assert f"for 'sm_{arch}{'a' if count else ''}'" in cubin.report
    assert conversions_to_e2m1(cubin) == count  # A thread has eight values.


X = np.ones((4, 64), np.float32)


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"out_dtype": "e2m1"}, ValueError, r"pass block=\(1, 32\) for MXFP4"),
        ({"out_dtype": "e2m1", "block": (1, 128)}, ValueError, "block goes with e4m3 or e5m2 or s8"),
        ({**MXFP8, "out_dtype": "s8"}, ValueError, "block goes with e4m3 or e5m2 or e2m1"),
        ({**NVFP4, "out_dtype": "e4m3"}, ValueError, r"block goes with e2m1 if it is \(1, 16\)"),
        ({**MXFP8, "out_dtype": "e8m0"}, TypeError, "the output type is e8m0"),
        ({**MXFP4, "x": X[:, :63]}, ValueError, "width is 63; e2m1 holds two to a byte"),
        ({**MXFP4, "x": X[:, :62], "activation": "swiglu"}, ValueError, "width is 31"),
        ({**MXFP4, "out": np.empty((4, 64), np.uint8)}, ValueError, r"it must be \(4, 32\)"),
        ({**MXFP4, "out": np.empty((4, 64), ml_dtypes.float4_e2m1fn)}, TypeError, "pass uint8, with two values"),
        ({**MXFP8, "scale_inv": np.empty((128, 4), np.float32)}, TypeError, "holds f32; this operation takes e8m0"),
        ({**MXFP8, "scale_inv": np.empty((4, 2), np.uint8)}, ValueError, r"it must be \(128, 4\)"),
        ({**MXFP8, "scale_layout": "deepgemm"}, ValueError, "must be one of te, plain, torch"),
        ({**MXFP8, "scale_rounding": "down"}, ValueError, "no scale_rounding is named 'down'"),
        ({**MXFP8, "pow2": False}, ValueError, "pow2 is given, but it goes with"),
        ({**MXFP8, "scale": 2.0}, ValueError, "block finds its own"),
        ({**NVFP4, "epsilon": 1e-3}, ValueError, "epsilon is given, but it goes with"),
        ({**NVFP4, "scale_rounding": "floor"}, ValueError, r"scale_rounding goes with block=\(1, 32\)"),
        ({**NVFP4, "amax": np.zeros(1, np.float32)}, ValueError, "amax goes with"),
        ({"block": (1, 16)}, ValueError, "needs scale, since no row knows"),
        *(({**NVFP4, "scale": bad}, ValueError, "positive and finite") for bad in (0, -1.0, 1e-60, np.inf, np.nan)),
    ],
)
def test_a_wrong_call_names_what_would_do(keywords, kind, message):
    with pytest.raises(kind, match=message) as caught:
        epilogue(**{"x": X} | keywords)
    assert isinstance(caught.value, opforge.OpforgeError)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def place(device):
    return "cpu" if device.is_host else "cuda"


def torch_bytes(torch, tensor):
    return tensor.view(torch.uint8).cpu().numpy()


def test_mx_equals_torch_s_own(torch, place):
    """Its FP4 goes through bf16, which changes no bf16 that is scaled by a power of two."""
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_quantized import to_blocked, to_mxfp

    x = torch.from_numpy(random((130, 160)) * np.logspace(-9, 9, 130, dtype=np.float32)[:, None]).bfloat16()
    for name, out_dtype in {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}.items():
        scales, out = to_mxfp(x, 32, name)
        result = epilogue(x.to(place), out_dtype=out_dtype, block=(1, 32), scale_layout="torch")
        assert (result.out.dtype, result.scale_inv.dtype) == (out.dtype, scales.dtype)
        np.testing.assert_array_equal(torch_bytes(torch, result.out), torch_bytes(torch, out), strict=True)
        blocked = to_blocked(scales.view(torch.uint8)).numpy()
        np.testing.assert_array_equal(torch_bytes(torch, result.scale_inv), blocked, strict=True)


@pytest.mark.parametrize("backend", ["aot_eager", exhaustive("inductor")])
def test_under_torch_compile(torch, place, backend):
    def step(x, scale, out):
        own = epilogue(x, **MXFP4, scale_layout="torch", scale_rounding="floor")
        into = epilogue(x, block=(1, 16), scale=scale, out=out)
        return own.out, own.scale_inv, into.scale_inv

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for m, scale in ((3, 2.0), (5, 300.7), (200, 9.5)):
        x = torch.from_numpy(random((m, 64))).bfloat16().to(place)
        outs = [torch.empty(m, 32, dtype=torch.uint8, device=place) for _ in range(2)]
        for got, eager in zip(compiled(x, scale, outs[0]), step(x, scale, outs[1]), strict=True):
            assert got.dtype == eager.dtype and torch.equal(got.view(torch.uint8), eager.view(torch.uint8))
        assert torch.equal(*outs)


@each_format
def test_with_jax(device, call):
    jax = pytest.importorskip("jax")
    if not device.is_host and jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    x = random((3, 64), "bf16")
    result = epilogue(jax.device_put(x, jax.devices("cpu" if device.is_host else "gpu")[0]), **call)
    assert isinstance(result.scale_inv, jax.Array)
    assert_holds(result, *expected(x, **call))


@pytest.mark.gpu
@each_format
def test_with_cupy(call, monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.delenv("OPFORGE_DEVICE")
    x = random((3, 64))
    result = epilogue(cupy.asarray(x), **call)
    for got, right in zip((result.out, result.scale_inv), expected(x, **call), strict=True):
        np.testing.assert_array_equal(got.view(np.uint8).get(), right, strict=True)


@pytest.mark.parametrize(
    ("name", "provider"),
    [
        ("mx_bf16_f32_e2m1", "torch"),
        exhaustive("residual_rmsnorm_mx_bf16_f32_e4m3", "torch"),
        exhaustive("swiglu_nvfp4_bf16_f32_e2m1", "torch_compile"),
    ],
)
def test_the_profiler_verifies_ours_and_torch_s(torch, device, cli, name, provider):
    flags = f"--m=5 --n=400 --scale_layout=torch --configs=default --providers=opforge,{provider}"
    cli(f"profile --kernels={PLAIN}{name} {flags} --json=r.jsonl")
    assert [row["disposition"] for row in json_rows("r.jsonl")] == ["passed"] * 2
