"""MXFP8, MXFP4 and NVFP4 from `quantize_blockwise`."""

import numpy as np
import pytest
from helpers import assert_same_bits, dtype, exhaustive
from quantising import (
    LARGEST_F32,
    LIMITS,
    MAGNITUDES,
    assert_identical,
    assert_quantised,
    assert_same_results,
    by_blocks,
    column_sums,
    compiled,
    nearest,
    padded,
    same_tensors,
    transposed_view,
    uneven,
)

import opforge
from opforge import quantize_blockwise

MX, NV = (1, 32), (1, 16)
FORMATS = {"mxfp8": (MX, "e4m3"), "mxfp4": (MX, "e2m1"), "nvfp4": (NV, "e2m1")}
# Several tiles each way, the last of them partial. The second ends in mid-block too, and allows no wide loads.
ALIGNED, RAGGED = (288, 160), (134, 202)
PATTERNS = np.arange(1 << 16, dtype=np.uint16).view(dtype("bf16"))
X = np.ones((4, 8), dtype("bf16"))


def mx_rule(output, rounding="up"):
    def rule(most):
        if rounding == "up":
            # The least power of two that is no smaller, by search.
            codes = np.searchsorted(2.0 ** np.arange(-127, 128), most * (1 / np.float32(LIMITS[output])))
        else:
            top = {"e4m3": 8, "e5m2": 15, "e2m1": 2}[output]
            codes = np.searchsorted(2.0 ** np.arange(-126 + top, 128), most, "right")
        codes = np.where(np.isinf(most), 254, codes)
        return (2.0 ** (127 - codes)).astype(np.float32), codes.astype(np.uint8).view(dtype("e8m0"))

    return rule


def nv_rule(tensor_scale):
    def rule(most):
        g = np.float32(tensor_scale)
        stored = nearest(most * (g * np.float32(1 / 6)), "e4m3")
        return np.minimum(1 / (stored.astype(np.float32) * (1 / g)), LARGEST_F32), stored

    return rule


@np.errstate(all="ignore")
def found_tensor_scale(v):
    sizes = abs(v.astype(np.float32))
    most = sizes[~np.isnan(sizes)].max(initial=0)
    return np.float32(1) if most in (0, np.inf) else min(np.float32(2688) / most, LARGEST_F32)


def rule_of(name, v):
    return nv_rule(found_tensor_scale(v)) if name == "nvfp4" else mx_rule(FORMATS[name][1])


def quantise(x, name, **keywords):
    block, output = FORMATS[name]
    return quantize_blockwise(x, output, block=block, **{"scale_layout": "plain"} | keywords)


def arrangements():
    """Every pattern among its neighbours, among patterns of all sizes, and as the largest of its block."""
    yield PATTERNS.reshape(256, 256)
    yield np.random.default_rng(0).permutation(PATTERNS).reshape(256, 256)
    with np.errstate(all="ignore"):
        magnitudes = PATTERNS[: 1 << 15].astype(np.float32)
        yield (magnitudes[:, None] * np.linspace(-1, 0.9, 32, dtype="f")).astype(PATTERNS.dtype).reshape(-1, 256)


@pytest.mark.parametrize("rounding", ["up", "floor"])
@pytest.mark.parametrize("output", ["e4m3", "e5m2", "e2m1"])
def test_mx_on_all_65536_patterns(device, output, rounding):
    for x in arrangements():
        result = quantize_blockwise(x, output, block=MX, scale_layout="plain", scale_rounding=rounding)
        assert len(result) == 4
        assert_quantised(result, x, MX, output, mx_rule(output, rounding))


@pytest.mark.parametrize("tensor_scale", [1, 0.37, exhaustive(3e-36), exhaustive(1e38)])
def test_nvfp4_with_a_given_scale_on_all_65536_patterns(device, tensor_scale):
    for x in arrangements():
        result = quantise(x, "nvfp4", scale=tensor_scale)
        assert_quantised(result, x, NV, "e2m1", nv_rule(tensor_scale))
        assert_identical(result.tensor_scale_inv, 1 / np.array([tensor_scale], np.float32))


@pytest.mark.parametrize("bound", [np.inf, 3e38, 1000, 1e-3, 1e-38, 0])
def test_nvfp4_finds_its_scale_from_the_tensor(device, bound):
    with np.errstate(invalid="ignore"):
        x = np.where(abs(PATTERNS.astype("f")) > bound, PATTERNS[0], PATTERNS).reshape(256, 256)
    result = quantize_blockwise(x, block=NV, scale_layout="plain", tensor_scale_inv=np.full(1, 1e30, np.float32))
    assert result._fields[4:] == ("dbias", "tensor_scale_inv") and result.dbias is None
    assert_identical(result.tensor_scale_inv, 1 / np.array([found_tensor_scale(x)]))
    assert_quantised(result, x, NV, "e2m1", rule_of("nvfp4", x))


def test_nvfp4_reads_its_scale_from_an_array_at_each_launch(device):
    x, scale = uneven(ALIGNED), np.ones(1, np.float32)
    launch = opforge.get("quantize_transpose_nvfp4_bf16_e2m1").bind(x, scale=scale)
    for scale[0] in (0.375, 5):
        assert_same_results(launch(), quantize_blockwise(x, block=NV, scale=float(scale[0])))


def test_e2m1_rounds_ties_to_even_and_puts_the_even_element_low(device):
    x = np.zeros((32, 32), dtype("bf16"))
    x[0, :12] = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, -0.0, -7, np.nan, -np.nan
    result = quantise(x, "mxfp4", scale_rounding="floor")
    assert result.scale_inv[0, 0].astype("f") == 1
    assert result.out[0, :6].tobytes().hex(" ") == "20 42 64 76 f8 77"


@pytest.mark.parametrize("output", ["e4m3", exhaustive("e2m1")])
def test_the_exponent_rises_one_step_above_a_power_of_two(device, output):
    powers = (LIMITS[output] * 2.0 ** np.arange(-128, 96)).astype(np.float32)
    x = np.zeros((5 * len(powers), 32), np.float32)
    x[:, 7] = (powers.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32).ravel()
    result = quantize_blockwise(x, output, block=MX, scale_layout="plain")
    assert_quantised(result, x, MX, output, mx_rule(output))
    assert (np.diff(result.scale_inv.view(np.uint8).reshape(-1, 5)[2:, ::4]) == 1).all()


@pytest.mark.parametrize("name", FORMATS)
def test_the_scales_give_the_values_back(device, name):
    x, (block, output) = uneven(ALIGNED), FORMATS[name]
    result = quantise(x, name)
    values = result.out.astype(float)
    if output == "e2m1":
        codes = np.stack([result.out & 15, result.out >> 4], -1).reshape(x.shape)
        values = np.concatenate([MAGNITUDES["e2m1"], -MAGNITUDES["e2m1"]])[codes]
    values *= result.scale_inv.astype(float).repeat(block[1], 1) * getattr(result, "tensor_scale_inv", 1)
    error = np.linalg.norm(values - x.astype(float)) / np.linalg.norm(x.astype(float))
    assert error < (0.2 if output == "e2m1" else 0.04)


def laid_out(scales, layout, is_transposed):
    if layout == "plain":
        return scales
    whole = padded(scales.view(np.uint8), 128, 4)
    if layout == "te":
        return (whole.T if is_transposed else whole).view(scales.dtype)
    i, j = np.indices(whole.shape)
    flat = np.empty(whole.size, np.uint8)
    flat[512 * (i // 128 * (whole.shape[1] // 4) + j // 4) + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4] = whole
    return flat.view(scales.dtype)


@pytest.mark.parametrize("layout", ["te", "torch"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, ALIGNED) for name in FORMATS),
        ("nvfp4", RAGGED),
        exhaustive("mxfp4", RAGGED),
        exhaustive("mxfp8", (131, 197)),
        exhaustive("mxfp8", (1, 1)),
    ],
    ids=str,
)
def test_each_layout_is_padded_with_zero_bytes(device, name, shape, layout):
    x, (block, output) = uneven(shape), FORMATS[name]
    (out, scales), (out_t, scales_t) = (by_blocks(matrix, block, output, rule_of(name, x)) for matrix in (x, x.T))
    expected = out, laid_out(scales, layout, False), out_t, laid_out(scales_t, layout, block == MX)
    dirty = [np.full(array.shape, 0x55, np.uint8).view(array.dtype) for array in expected[1::2]]
    for given in ({}, {"scale_inv": dirty[0], "scale_inv_t": dirty[1]}):
        for got, array in zip(quantise(x, name, scale_layout=layout, **given)[:4], expected, strict=True):
            assert_identical(got, array)
            assert got.flags.c_contiguous


def test_the_defaults_are_e4m3_and_transformer_engines_layout(device):
    x = uneven(ALIGNED)
    assert_same_results(quantize_blockwise(x, block=MX), quantise(x, "mxfp8", scale_layout="te", scale_rounding="up"))
    assert_same_results(quantize_blockwise(x, block=NV), quantise(x, "nvfp4", scale_layout="te"))


@pytest.mark.parametrize("name", ["mxfp4", exhaustive("mxfp8"), exhaustive("nvfp4")])
def test_a_transposed_view_gives_the_bits_of_its_copy(device, name):
    x = uneven(ALIGNED)
    for layout in ("te", "plain", "torch"):
        expected = quantise(x, name, scale_layout=layout)
        assert_same_results(quantise(transposed_view(x), name, scale_layout=layout), expected)


@pytest.mark.parametrize("name", ["nvfp4", exhaustive("mxfp8"), exhaustive("mxfp4")])
def test_a_gated_gradient_and_its_dbias(device, name):
    x, a, b = (uneven((96, 168), seed=seed) for seed in range(3))
    gradient, positive = x.astype("f"), np.maximum(a.astype("f"), 0)
    v = np.hstack([2 * positive * gradient * b.astype("f"), gradient * (positive * positive)])
    result = quantise(x, name, activation="srelu", act_input=np.hstack([a, b]), gated=True, dbias=True)
    assert_quantised(result, v, *FORMATS[name], rule_of(name, v))
    assert_identical(result.dbias, column_sums(v))


def test_only_an_output_that_is_made_needs_an_even_width(device):
    x = uneven((133, 202))
    out, scale_inv = by_blocks(x, NV, "e2m1", rule_of("nvfp4", x))
    for got in (quantise(x, "nvfp4", columnwise=False)[:2], quantise(x.T.copy(), "nvfp4", rowwise=False)[2:4]):
        assert_identical(got[0], out)
        assert_identical(got[1], scale_inv)


@pytest.mark.parametrize("name", FORMATS)
def test_empty_input(device, name):
    result, packed = quantise(uneven((0, 64)), name), 1 if name == "mxfp8" else 2
    blocks = 64 // FORMATS[name][0][1]
    assert [array.shape for array in result[:4]] == [(0, 64 // packed), (0, blocks), (64, 0), (64, 0)]
    if name == "nvfp4":
        assert_same_bits(result.tensor_scale_inv, 1)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_torchs_own_reference_agrees(device, name):
    torch = pytest.importorskip("torch")
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_quantized import to_blocked, to_mxfp

    # From bf16, and far from its least values, neither torch's log2 nor its rounding through bf16 can slip.
    x = torch.from_numpy(uneven(ALIGNED, "f32")).bfloat16()
    result = quantise(x.to("cpu" if device.is_host else "cuda"), name, scale_layout="torch")
    for matrix, got in ((x, result[:2]), (x.T.contiguous(), result[2:])):
        scales, out = to_mxfp(matrix, 32, name)
        assert same_tensors(got, (out, to_blocked(scales)))


def test_torch_gets_its_own_types_inside_torch_compile_too(device):
    torch = pytest.importorskip("torch")
    fp8, fp4, e8m0 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu

    def step(x):
        return (
            *quantize_blockwise(x, block=MX, scale_rounding="floor"),
            *quantize_blockwise(x, fp4, block=MX, scale_layout="plain"),
            *quantize_blockwise(x, block=NV, scale_layout="torch"),
        )

    fast = compiled(step, device)
    for rows in (160, 288):
        x = torch.randn(rows, 160, device="cpu" if device.is_host else "cuda").bfloat16()
        expected = step(x)
        types = [tensor.dtype for tensor in expected if tensor is not None]
        assert types == [fp8, e8m0] * 2 + [fp4, e8m0] * 2 + [fp4, fp8] * 2 + [torch.float32]
        assert same_tensors(fast(x), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_jax_gets_what_numpy_does(device, name):
    jax = pytest.importorskip("jax")
    x, place = uneven(ALIGNED), jax.devices("cpu" if device.is_host else "gpu")[0]
    for got, expected in zip(quantise(jax.device_put(x, place), name), quantise(x, name), strict=True):
        if expected is not None:
            assert isinstance(got, jax.Array)
            assert_identical(np.asarray(got), expected)


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"block": NV, "out_dtype": "e4m3"}, TypeError, "e2m1"),
        ({"block": MX, "out_dtype": "bf16"}, TypeError, "e4m3, e5m2, e2m1"),
        ({"block": (1, 128), "out_dtype": "e2m1"}, TypeError, "e4m3, e5m2"),
        ({"block": "row", "out_dtype": "e2m1"}, TypeError, "e4m3, e5m2"),
        ({"block": (32, 32)}, ValueError, r"block is \(32, 32\).*\(1, 32\)"),
        ({"block": NV, "x": X[:, :7]}, ValueError, "even"),
        ({"block": MX, "out_dtype": "e2m1", "x": X[:3]}, ValueError, "even"),
        ({"block": NV, "x": X[:, :6], "activation": "swiglu"}, ValueError, "even"),
        ({"block": NV, "out": np.zeros((4, 8), np.uint8)}, ValueError, r"must be \(4, 4\)"),
        ({"block": MX, "scale_inv": np.zeros((128, 4), np.float32)}, TypeError, "e8m0"),
        ({"block": MX, "scale_inv_t": np.zeros((128, 4), dtype("e8m0"))}, ValueError, r"must be \(4, 128\)"),
        ({"block": MX, "scale_layout": "deepgemm"}, ValueError, "one of te, plain, torch"),
        ({"block": NV, "scale_layout": "deepgemm"}, ValueError, "one of te, plain, torch"),
        ({"block": MX, "scale_rounding": "flor"}, ValueError, "nearest: floor"),
        ({"block": NV, "scale_rounding": "floor"}, ValueError, "scale_rounding"),
        ({"block": (1, 128), "scale_rounding": "floor"}, ValueError, "scale_rounding"),
        ({"block": MX, "pow2": False}, ValueError, "pow2"),
        ({"block": NV, "epsilon": 1e-4}, ValueError, "epsilon"),
        ({"block": MX, "scale": 2}, ValueError, "scale"),
        ({"block": MX, "tensor_scale_inv": np.ones(1, np.float32)}, ValueError, "tensor_scale_inv"),
        *(({"block": NV, "scale": scale}, ValueError, "positive") for scale in (0, -1, np.inf, np.nan, 1e-60)),
    ],
)
def test_a_wrong_call_names_its_cause(keywords, kind, message):
    with pytest.raises(kind, match=message) as caught:
        quantize_blockwise(**{"x": X} | keywords)
    assert isinstance(caught.value, opforge.OpforgeError)
