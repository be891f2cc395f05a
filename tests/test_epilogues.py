"""Activations, bias, weights, swiglu and saturating outputs."""

import numpy as np
import pytest
from helpers import PLAIN, as_in_check, assert_same_bits, dtype, exhaustive, random, reference

import opforge
from opforge import split_k_reduce
from opforge.families.activations import BUILT_IN, activations
from opforge.families.torch_activations import in_torch
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection, run_checks

UNGATED = [name for name, activation in BUILT_IN.items() if not activation.gated]
W = np.ones((2, 3, 8), np.float32)


def through(activation, values, name="f32", **keywords):
    return split_k_reduce(np.array([values], dtype(name)), activation=activation, **keywords)


@pytest.mark.parametrize("name", [as_in_check("swiglu_bf16_f32_e4m3"), exhaustive("gelu_f32_f32_f16")])
def test_every_configuration_keeps_the_contract(device, name):
    op = opforge.get(PLAIN + name)
    assert run_checks(device, Selection(definition_of(op), op.configurations)) == []


@pytest.mark.parametrize(
    "name",
    [
        *("relu_f32_f32_s8", "leaky_relu_f64_f64_f64", "geglu_bf16_f32_e4m3"),
        *map(exhaustive, ("gelu_f64_f64_f64", "gelu_tanh_bf16_f32_bf16", "silu_f16_f16_f16", "sigmoid_f16_f32_e5m2")),
        *map(exhaustive, ("tanh_f32_f32_f32", "hardswish_f32_f32_f32", "clamp_f16_f32_f16")),
        *map(exhaustive, ("swiglu_f64_f64_f64", "swiglu_f16_f16_f16", "f32_f32_e4m3")),
    ],
)
def test_each_epilogue_keeps_the_contract_on_every_path(device, name):
    op = opforge.get(PLAIN + name)
    paths = {configuration.path: configuration for configuration in op.configurations}
    assert run_checks(device, Selection(definition_of(op), list(paths.values()))) == []


@pytest.mark.parametrize("name", [exhaustive("gelu_f32_f32_f32"), "swiglu_f32_f32_f32"])
def test_all_configurations_of_a_smooth_epilogue_agree_bit_for_bit(device, name):
    op, w, bias = opforge.get(PLAIN + name), random((5, 9, 64)), random((64,), seed=1)
    definition = definition_of(op)
    kernels = Selection(definition, op.configurations).kernels
    entry = "rows" if definition.formula.gated else "biased"
    loader.load(device, [kernel for kernel in kernels if kernel.symbol.endswith(f"{kernel.configuration}_{entry}")])
    first = op(w, bias=bias)
    for configuration in op.configurations:
        assert_same_bits(op(w, bias=bias, config=configuration), first)
    assert_same_bits(op(w, bias=bias, out=np.empty(first.shape, "f", "F")), first)


@pytest.mark.parametrize("name", ["f32", "f64"])
@pytest.mark.parametrize("activation", UNGATED)
def test_an_activation_is_within_its_bound_over_the_whole_range(device, activation, name):
    largest = np.finfo(dtype(name)).max ** (0.49 if activation == "srelu" else 1)
    scales = np.geomspace(1e-37, largest / 2, 3000)
    x = np.concatenate([np.linspace(-20, 20, 40001), scales, -scales, [largest, -largest]]).astype(dtype(name))
    got, entry = through(activation, x, name), BUILT_IN[activation]
    assert np.isfinite(got).all()
    if entry.exact:
        assert_same_bits(got, reference(opforge.get(f"{PLAIN}{activation}_{name}_{name}_{name}"), workspace=x[None]))
    else:
        with np.errstate(all="ignore"):
            true = entry.reference(x.astype(np.float64))
        assert (abs(got - true) <= entry.error_bound(got.dtype) * (1 + abs(true))).all()
    special = through(activation, np.resize([np.nan, np.inf, -np.inf], x.size), name)
    assert np.isnan(special[:3]).tolist() == [True, False, False]


@pytest.mark.parametrize("activation", BUILT_IN)
def test_the_references_are_torchs_functions(activation):
    torch = pytest.importorskip("torch")
    x, entry = np.linspace(-12, 12, 4801), BUILT_IN[activation]
    theirs = in_torch(entry)(torch.tensor(np.append(x, np.ones_like(x)) if entry.gated else x), **entry.parameters)
    np.testing.assert_allclose(entry.reference(x, **entry.parameters), theirs, atol=1e-14)


def test_known_values(device):
    assert through("gelu_tanh", [-13.24, 40]).tolist() == [pytest.approx(0, abs=1e-30), 40]
    assert through("leaky_relu", [-4, 4], negative_slope=0.25).tolist() == [-1, 4]
    assert through("clamp", [-4, 1, 9], lower_bound=0, upper_bound=6).tolist() == [0, 1, 6]
    assert through("swiglu", [40, 0, 3, 5]).tolist() == [120, 0]
    assert through("geglu", [1, 2]) == pytest.approx(1.6826895, abs=1e-5)
    assert through("geglu_tanh", [1, 2]) == pytest.approx(1.6823840, abs=1e-5)


@pytest.mark.parametrize("name", ["f16", "f32"])
def test_a_bias_is_added_once_after_the_scaling(device, name):
    across, down = np.arange(8).astype(dtype(name)), np.arange(3).astype(dtype(name))[:, None]
    for bias in (across, down, np.arange(9).astype(dtype(name))[1:]):
        assert_same_bits(split_k_reduce(W, alpha=3, bias=bias, out_dtype="f16"), 6 + bias)


def test_a_weight_of_zero_skips_an_unwritten_slot(device):
    w = np.broadcast_to(np.array([1, np.nan, 2], np.float32)[:, None, None], (3, 2, 8)).copy()
    weights = np.array([[1, 1], [0, -0.0], [1, 2]], np.float32)
    for config in (None, "staged_t128_v4_c32_d64_s5"):
        assert_same_bits(split_k_reduce(w, weights=weights, config=config), [[3], [5]])
    assert_same_bits(split_k_reduce(w.transpose(1, 0, 2).copy(), axis=1, weights=weights.T.copy()), [[3], [5]])


@pytest.mark.parametrize(
    ("output", "values", "expected"),
    [
        ("e4m3", [448, 465, 1000, -np.inf, np.nan, 17, 19], [448, 448, 448, -448, np.nan, 16, 20]),
        ("e5m2", [57344, 1e6, np.inf, -np.inf, np.nan, 9, 11], [57344, 57344, 57344, -57344, np.nan, 8, 12]),
        ("s8", [127, 127.5, 1e20, -np.inf, np.nan, 2.5, -3.5], [127, 127, 127, -128, 0, 2, -4]),
    ],
)
def test_narrow_outputs_round_to_even_and_saturate(device, output, values, expected):
    assert_same_bits(through(None, values, out_dtype=output), expected)


def test_amax_is_of_unscaled_values_ignores_nan_and_only_grows(device):
    w, amax = random((1, 40000)), np.zeros(1, np.float32)
    w[0, [7, 31001]] = np.nan, -9
    out = split_k_reduce(w, out_dtype="e4m3", scale=np.full(1, 2, np.float32), amax=amax)
    assert (amax[0], out[31001]) == (9, -18)
    split_k_reduce(w / 2, out_dtype="e4m3", scale=100, amax=amax)
    assert amax[0] == 9


@pytest.mark.parametrize(
    ("workspace", "keywords", "kind", "message"),
    [
        (W, {"bias": np.ones(3, "f")}, ValueError, r"bias has shape \(3,\); it must be \(8,\) or \(3, 1\)"),
        (W, {"bias": np.ones(8, "e")}, TypeError, "bias holds f16; this operation takes f32"),
        (W, {"bias": 1.0}, TypeError, "bias is of type float"),
        (W, {"weights": np.ones((3, 2), "f")}, ValueError, r"weights has shape \(3, 2\); it must be \(2, 3\)"),
        (W, {"weights": np.ones((2, 3))}, TypeError, "weights holds f64"),
        (W, {"weights": np.ones((2, 3), "f"), "axis": 2}, ValueError, "must not be the last"),
        (W.astype("i"), {"weights": np.ones((2, 3), "f")}, TypeError, "weights need an f32 or f64"),
        (W[..., :7], {"activation": "swiglu"}, ValueError, "width 7; swiglu needs an even"),
        (W.astype("F"), {"activation": "relu"}, TypeError, "holds cf32; the activation relu takes"),
        (W, {"activation": "gelu_tan"}, ValueError, "nearest: gelu_tanh"),
        (W, {"activation": ["relu"]}, ValueError, "no activation"),
        (W, {"activation": "relu", "negative_slope": 0.1}, TypeError, "not a parameter"),
        (W, {"activation": "clamp", "lower_bound": 1, "upper_bound": 0}, ValueError, "at most upper_bound"),
        (W, {"scale": 2}, ValueError, "go with e4m3"),
        (W, {"out_dtype": "s8", "amax": W[0, 0, :1]}, ValueError, "amax overlaps workspace"),
    ],
)
def test_a_wrong_epilogue_argument_is_named(workspace, keywords, kind, message):
    with pytest.raises(kind, match=message) as caught:
        split_k_reduce(workspace, **keywords)
    assert isinstance(caught.value, opforge.OpforgeError)


@pytest.mark.parametrize(
    ("name", "cuda", "twin", "message"),
    [
        ("relu", "x", abs, "'relu' is already taken"),
        ("swiglu", "x", abs, "'swiglu' is already taken"),
        ("Soft sign", "x", abs, "lower-case"),
        ("mine", "x / (1 + absolute(x))", abs, r'(?s)mine.*expression\(1\): error: identifier "absolute".*x / \(1'),
        ("mine", "x; } void other() { return", abs, "one expression"),
        ("mine", "{{ 1 }}", abs, "one expression"),
        ("mine", "x", np.sum, "must keep an array's shape"),
        ("mine", "x", lambda x: x.nothing, "its reference fails"),
    ],
)
def test_a_bad_activation_is_not_registered(name, cuda, twin, message):
    with pytest.raises(ValueError, match=message):
        opforge.register_activation(name, cuda=cuda, reference=twin)
    assert activations() == list(BUILT_IN.values())


def test_a_program_that_registers_a_replaceable_name_gets_its_own_function(python):
    code = """if True:
        import pickle, numpy as np, opforge
        name, w = "reduce_add_linear_combination_geglu_f32_f32_f32", np.array([[40, 2]], np.float32)
        ours, other_manifest = opforge.get(name), opforge.Manifest()
        assert opforge.split_k_reduce(w, activation="geglu").tolist() == [80]
        opforge.register_activation("geglu", cuda="x + 5", reference=lambda x: x + 5)
        assert opforge.split_k_reduce(w, activation="geglu").tolist() == [45, 7]
        for op in (opforge.get(name), other_manifest.get(name), pickle.loads(pickle.dumps(opforge.get(name)))):
            assert op(w).tolist() == [45, 7]
        assert "x + 5" in opforge.get("tile_split_k_allreduce_geglu_f32_f32_f32").source()
        assert ours(w).tolist() == [80]
        opforge.register_activation("geglu", cuda="x", reference=abs)
    """
    assert "'geglu' is already taken" in python("-c", code, status=1).stderr
