"""opforge.epilogue: against float64 formulas written apart from the stages' twins, and its contract."""

import numpy as np
import pytest
from helpers import PLAIN, assert_same_bits, dtype, random

import opforge
from opforge import epilogue
from opforge.errors import UnsupportedError
from opforge.families.epilogue import examples
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection, run_checks

ADD_AND_NORM = PLAIN + "residual_rmsnorm_bf16_f32_bf16"


def wide(array):
    return np.asarray(array).astype(np.float64)


def rms(h, eps=1e-6):
    return h / np.sqrt((h * h).mean(-1, keepdims=True) + eps)


def assert_close(got, expected, tolerance):
    np.testing.assert_allclose(wide(got), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("n", [1, 1000, 100_000])
def test_add_and_rmsnorm(device, n):
    x, residual, weight = random((3, n), "bf16"), random((3, n), "bf16", 1), random(n, "bf16", 2)
    r = epilogue(x, residual=residual, norm="rms", norm_weight=weight, norm_offset=1)
    assert_same_bits(r.residual, (wide(x) + wide(residual)).astype(x.dtype))
    assert_close(r.out, rms(wide(r.residual)) * (wide(weight) + 1), 2**-8)
    assert r.out.dtype == x.dtype and r.normed is None and r.scale_inv is None


def test_every_stage_at_once_equals_the_stages_one_by_one(device):
    x = np.random.default_rng(0).integers(-9999, 9999, (3, 2, 5, 400), np.int32)
    scales = {"row_scale": random((2, 5)), "column_scale": random((1, 400), seed=1) / 9999, "alpha": 0.7}
    bias, residual, weight = random(400, "f16", 2), random((2, 5, 200), "bf16", 3), random(200, seed=4)
    norm = {"norm": "layer", "norm_weight": weight, "norm_bias": bias[:200], "eps": 1e-5}
    quantise = {"out_dtype": "e4m3", "block": (1, 64), "pow2": False}
    fused = epilogue(
        x, axis=0, **scales, bias=bias, activation="geglu", residual=residual, **norm, normed=True, **quantise
    )
    t = epilogue(x, axis=0).out
    assert t.dtype == np.float32 and (t == x.sum(0)).all()
    t = epilogue(t, **scales, bias=bias).out
    assert_close(t, x.sum(0) * wide(scales["column_scale"]) * scales["row_scale"][..., None] * 0.7 + wide(bias), 1e-5)
    h = epilogue(epilogue(t, activation="geglu").out, residual=residual).residual
    normed = epilogue(h, **norm).out
    apart = epilogue(normed, **quantise)
    for got, expected in zip(fused, (apart.out, h, normed.astype(h.dtype), apart.scale_inv), strict=True):
        assert_same_bits(got, expected)


def test_every_configuration_layout_and_batch_gives_a_row_the_same_bits(device):
    op, (m, n) = opforge.get(PLAIN + "layernorm_f32_f32_f32"), (3, 1000)
    x = random((m, n)) * 1e3
    definition = definition_of(op)
    problem = definition.problem(**definition.example(m, n) | {"norm_weight": None, "norm_bias": None})
    listed = [c for c in op.configurations if not definition.refusal(c, problem)]
    listed = [c for c in listed if c.blocks == 1 or device.target.arch >= 90]
    plans = [(c, definition.plan(c, problem, device.target)) for c in listed]
    loader.load(device, [kernel for c, plan in plans for kernel in loader.plan_kernels(definition, c, plan)])
    expected = op(x).out
    for configuration in listed:
        assert_same_bits(op(x, config=configuration).out, expected)
    assert_same_bits(op(np.asfortranarray(x)).out, expected)
    assert_same_bits(op(np.pad(x, ((0, 0), (1, 0)))[:, 1:]).out, expected)
    assert_same_bits(op(x[0]).out, expected[0])
    assert_same_bits(op(np.broadcast_to(x[:, None], (m, 300, n))[:, :299]).out[:, -1], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", examples.LISTED)
def test_listed_operations_equal_the_reference_on_a_gpu(name, monkeypatch):
    """On the emulator, `opforge check` does this."""
    from opforge.runtime.device import open_device

    op, gpu = opforge.get(PLAIN + name), open_device(0)
    listed = [c for c in op.configurations if c.blocks == 1 or gpu.target.arch >= 90]
    first = examples.LISTED.index(name) % 11
    assert (
        run_checks(
            gpu, Selection(definition_of(op), listed if name == examples.CORE else listed[first::11] or listed[:1])
        )
        == []
    )


def test_the_experts_combine_skips_padding_and_unwritten_rows(device):
    x = random((6, 24), "bf16")
    x[5] = np.nan
    index = np.array([[0, -1, 3], [2**40, 6, -(2**62)], [4, 5, 4]])
    weights = np.array([[2, np.nan, 1], [1, 1, 1], [0.5, 0, 0.5]], np.float32)
    out = epilogue(x, index=index, weights=weights, out_dtype="f32").out
    assert_close(out, np.stack([2 * wide(x[0]) + wide(x[3]), np.zeros(24), wide(x[4])]), 1e-6)
    assert not epilogue(x[:0], index=index, weights=weights, out_dtype="f32").out.any()


def test_the_sum_is_split_k_s(device):
    w, weights = random((5, 11, 40), "f16"), random((5, 11), seed=1)
    expected = opforge.split_k_reduce(
        w, axis=1, weights=weights, out_dtype="e4m3", scale=3.0, amax=(a := np.zeros(1, "f"))
    )
    assert_same_bits(
        epilogue(w, axis=1, weights=weights, out_dtype="e4m3", scale=3.0, amax=(b := np.zeros(1, "f"))).out, expected
    )
    assert a == b > 0


def test_block_scales_are_quantize_blockwise_s_in_every_layout(device):
    x = random((6, 328)) * np.logspace(-3, 3, 328, dtype=np.float32)
    expected = opforge.quantize_blockwise(x, columnwise=False)
    for layout, strides in {"te": (8, 1), "plain": (3, 1), "torch": (1, 6), "deepgemm": (1, 8)}.items():
        r = epilogue(x, out_dtype="e4m3", block=(1, 128), scale_layout=layout)
        assert_same_bits(r.out, expected.out)
        assert_same_bits(r.scale_inv, expected.scale_inv if layout == "te" else expected.scale_inv.T[:6])
        assert r.scale_inv.strides == (4 * strides[0], 4 * strides[1])


def test_a_scale_for_each_row(device):
    x = np.array([[1, -127 * 4, 2, 0, 0, 0, 0, 6], [0] * 8, [1e-38] * 8], np.float32)
    r = epilogue(x, out_dtype="s8", block="row")
    assert r.out[:2].tolist() == [[0, -127, 0, 0, 0, 0, 0, 2], [0] * 8] and r.out[2].min() > 0
    assert r.scale_inv.shape == (3, 1) and r.scale_inv[:2, 0].tolist() == [4, 1] and r.scale_inv[2] > 0


def test_squares_that_overflow_f16_and_a_row_of_zeros(device):
    x = np.array([[65504, -65504] * 4, [0] * 8], np.float16)
    weight = random(8, "f16")
    assert_close(epilogue(x, norm="rms", norm_weight=weight).out, np.sign(wide(x)) * wide(weight), 1e-3)


def test_a_large_mean_cancels_nothing(device):
    x = random((2, 1000)) + np.float32(1e4)
    assert_close(epilogue(x, norm="layer").out, rms(wide(x) - wide(x).mean(-1, keepdims=True)), 2e-3)


@pytest.mark.parametrize(("n", "config"), [(1000, "row_t64_g1_c8"), (100_000, None)])
def test_in_place_on_a_row_that_blocks_or_passes_share(device, n, config):
    if config and device.target.arch < 90:
        pytest.skip("clusters need sm_90")
    x, residual, weight = random((2, n), "bf16"), random((2, n), "bf16", 1), random(n, "bf16", 2)
    expected = epilogue(x, residual=residual, norm="rms", norm_weight=weight)
    r = epilogue(x, residual=residual, residual_out=residual, norm="rms", norm_weight=weight, out=x, config=config)
    assert r.out is x and r.residual is residual
    assert_same_bits(x, expected.out)
    assert_same_bits(residual, expected.residual)


def test_rounding_each_is_an_eager_model_s(device):
    def rounded(values):
        return values.astype(dtype("bf16")).astype(np.float32)

    x, residual, weight = random((4, 64)), random((4, 64), "bf16", 1), random(64, "bf16", 2)
    r = epilogue(x, activation="leaky_relu", residual=residual, norm="rms", norm_weight=weight, rounding="each")
    h = rounded(rounded(np.where(x < 0, rounded(x) * np.float32(0.01), rounded(x))) + rounded(residual))
    assert_same_bits(r.residual, h.astype(dtype("bf16")))
    assert_same_bits(r.out, (rounded(rms(wide(h))) * rounded(weight)).astype(dtype("bf16")))


def test_only_what_is_called_constant_is_read_before_the_wait(device):
    definition = definition_of(opforge.get(ADD_AND_NORM))
    for constant in ((), ("norm_weight",)):
        problem = definition.problem(**definition.example(1, 64), constant=constant)
        plan = definition.plan(definition.choose(problem, device.target).configuration, problem, device.target)
        assert plan.launches[0].entry.reads_early == constant
    x = random((1, 64), "bf16")
    call = {"residual": x, "norm": "rms", "norm_weight": x[0]}
    assert_same_bits(epilogue(x, **call, constant=["norm_weight"]).out, epilogue(x, **call).out)


def test_any_name_of_the_grammar_is_found_but_not_listed(cli):
    name = PLAIN + "gelu_tanh_residual_layernorm_rowwise_each_f16_f32_s8"
    assert opforge.get(name).name == name and name not in [op.name for op in opforge.find()]
    assert cli(f"list --kernels={name}").stdout.split() == [name]
    for wrong in (
        "rmsnorm_residual_f32_f32_f32",
        "rowwise_f32_f32_bf16",
        "rmsnorm_epilogue_f32_f32_f32",
        "rmsnorm_s32_f32_f32",
    ):
        with pytest.raises(KeyError, match="nearest"):
            opforge.get(PLAIN + wrong)


def test_by_name_it_takes_the_keywords_that_the_name_leaves_open():
    x = random((2, 64), "bf16")
    assert opforge.get(ADD_AND_NORM)(x, residual=x, norm_weight=x[0])._fields == (
        "out",
        "residual",
        "normed",
        "scale_inv",
    )
    with pytest.raises(TypeError, match="'norm'"):
        opforge.get(ADD_AND_NORM)(x, residual=x, norm="rms")


def test_clusters_are_refused_on_a_card_without_them():
    definition = definition_of(opforge.get(ADD_AND_NORM))
    problem, old = (
        definition.problem(**definition.example(1, 4096, 16)),
        opforge.generator.Target("A100", 80, 108, 40 << 20),
    )
    assert definition.choose(problem, old).configuration.blocks == 1
    with pytest.raises(UnsupportedError, match="need sm_90"):
        definition.plan(next(c for c in definition.configurations if c.blocks > 1), problem, old)


def test_the_command_in_a_refusal_to_compile_builds_an_unlisted_kernel(cli, monkeypatch):
    x = random((2, 16), "f16")
    monkeypatch.setenv("OPFORGE_COMPILE", "never")
    with pytest.raises(opforge.OpforgeError, match="--entry=") as caught:
        epilogue(x, bias=x[0], row_scale=x[:, 0])
    cli(str(caught.value).partition("run: opforge ")[2])
    assert_close(epilogue(x, bias=x[0], row_scale=x[:, 0]).out, wide(x) * wide(x[:, :1]) + wide(x[0]), 1e-3)


X = np.ones((4, 16), np.float32)
INDEX = np.zeros((4, 2), np.int32)
FP8 = {"out_dtype": "e4m3"}


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"norm_weight": X[0]}, ValueError, "norm_weight is given, but there is no norm"),
        ({"eps": 1e-5}, ValueError, "eps is given, but there is no norm"),
        ({"normed": True}, ValueError, "normed is given"),
        ({"residual_out": X.copy()}, ValueError, "no residual to add"),
        ({"weights": X[:, 0]}, ValueError, "pass axis or index"),
        ({"negative_slope": 0.1}, TypeError, "negative_slope is not a parameter"),
        ({"scale": 2.0}, ValueError, "scale is given, but the output is f32"),
        ({"block": "row"}, ValueError, "block goes with e4m3"),
        ({**FP8, "block": "row", "scale": 2.0}, ValueError, "scale is given, but block finds its own"),
        ({**FP8, "block": (128, 128)}, ValueError, r"block is \(128, 128\)"),
        ({**FP8, "pow2": True}, ValueError, "pow2 is given"),
        ({**FP8, "block": "row", "scale_layout": "torch"}, ValueError, "scale_layout goes with"),
        ({**FP8, "block": (1, 64), "scale_layout": "nv"}, ValueError, "no scale_layout is named 'nv'"),
        ({**FP8, "block": (1, 64), "scale_inv": X[:, :1].copy()}, ValueError, r"scale_inv has shape \(4, 1\)"),
        ({**FP8, "block": "row", "epsilon": -1e-60}, ValueError, "epsilon is"),
        ({"norm": "rms", "eps": -1e-60}, ValueError, "eps is -1e-60"),
        ({"norm": "rms", "eps": float("nan")}, ValueError, "eps is nan"),
        ({"norm": "rms", "norm_bias": X[0]}, ValueError, "norm_bias goes with"),
        ({"norm": "rms", "norm_offset": 1}, ValueError, "no norm_weight"),
        ({"norm": "rms", "norm_weight": X[0, :8]}, ValueError, r"norm_weight has shape \(8,\)"),
        ({"norm": "rms", "normed": X.astype("e")}, TypeError, "normed holds f16"),
        ({"norm": "batch"}, ValueError, "no norm is named 'batch'"),
        ({"rounding": "twice"}, ValueError, "no rounding is named"),
        ({"activation": "swish"}, ValueError, "no activation is named"),
        ({"x": X[:, :15], "activation": "swiglu"}, ValueError, "needs an even one"),
        ({"x": X.astype("d")}, TypeError, "x holds f64"),
        ({"x": X[0, 0, ...]}, ValueError, r"x has shape \(\)"),
        ({"axis": 0, "index": INDEX}, ValueError, "axis and index are both given"),
        ({"axis": 2}, ValueError, "axes -2 to 1"),
        ({"index": INDEX.astype("f")}, TypeError, "index holds f32"),
        ({"index": INDEX[0]}, ValueError, "index has shape"),
        ({"index": INDEX, "weights": X}, ValueError, "weights has shape"),
        ({"index": INDEX, "out": X}, ValueError, "out overlaps x"),
        ({"row_scale": X[0]}, ValueError, "row_scale has shape"),
        ({"residual": X[:2]}, ValueError, "residual has shape"),
        ({"residual": X.astype("i")}, TypeError, "residual holds s32"),
        ({"residual": X.copy(), "residual_out": X.astype("e")}, TypeError, "residual_out holds f16"),
        ({"residual": (R := X.copy()), "out": R}, ValueError, "out overlaps residual"),
        ({"constant": "bias", "bias": X[0]}, TypeError, "constant is 'bias'"),
        ({"constant": ("norm_weight",)}, ValueError, "constant names 'norm_weight'"),
        ({"norm": "rms", "config": "row_t1_g1"}, ValueError, "holds rows of up to 8"),
    ],
)
def test_a_wrong_call_names_its_cause_and_writes_nothing(keywords, kind, message):
    with pytest.raises(kind, match=message) as caught:
        epilogue(**{"x": X} | keywords)
    assert isinstance(caught.value, opforge.OpforgeError) and (X == 1).all()
