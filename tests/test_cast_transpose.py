import numpy as np
import pytest
from helpers import as_in_check, assert_same_bits, dtype, exhaustive, random

import opforge
from opforge import cast_transpose, quantize_blockwise
from opforge.families.cast_transpose.configurations import Tiling
from opforge.generator import Target
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection, run_checks
from opforge.profiler.verify import mismatches

ACTIVATIONS = ("gelu_tanh", "gelu", "qgelu", "silu", "relu", "srelu")
BLOCKS = [(1, 128), (128, 128)]
X = np.ones((4, 8), np.float32)


def one(value):
    return np.array([value], np.float32)


def every_pattern(name):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype(name)).reshape(256, 256)


def assert_equals_reference(name, steps_only=False, config=None, **inputs):
    op = opforge.get(name)
    expected, result = definition_of(op).reference(**inputs), op(**inputs, config=config)
    for output, array in expected.items():
        if not steps_only:
            assert_same_bits(getattr(result, output), array)
        elif output.startswith("out"):
            assert not mismatches(getattr(result, output), array, allowed=0.0).any()


@pytest.mark.parametrize(
    "name",
    [
        "cast_transpose_bf16_e4m3",
        exhaustive("cast_transpose_dbias_dgated_srelu_f32_bf16"),
        exhaustive("cast_transpose_dbias_gelu_f16_f32"),
        "quantize_transpose_square_blockwise_f32_e5m2",
        as_in_check("quantize_transpose_vector_blockwise_bf16_e4m3"),
    ],
)
def test_every_configuration_equals_the_reference_under_guard_bytes(device, name):
    op = opforge.get(name)
    assert run_checks(device, Selection(definition_of(op), op.configurations)) == []


@pytest.mark.parametrize("output", ["e4m3", "e5m2"])
@pytest.mark.parametrize("element", ["bf16", "f16"])
@np.errstate(all="ignore")
def test_all_65536_patterns(device, element, output):
    x = every_pattern(element)
    # The nearest of the format's own values, by search: ties go to the even code.
    codes = np.arange(127 if output == "e4m3" else 124, dtype=np.uint8)
    values, magnitude = codes.view(dtype(output)).astype(float), abs(x.astype(float))
    halfway = (values[1:] + values[:-1]) / 2
    below, above = (np.searchsorted(halfway, magnitude, side).astype(np.uint8) for side in ("left", "right"))
    nearest = np.where(np.isnan(magnitude), 127, np.where(below % 2, above, below)) | np.signbit(x) << 7
    result = cast_transpose(x, output)
    assert_same_bits(result.out, nearest.astype(np.uint8).view(dtype(output)))
    assert_same_bits(result.out_t, result.out.T)
    assert_equals_reference(f"cast_transpose_{element}_{output}", x=x, scale=0.37)
    for form in ("square", "vector"):
        for pow2, data in ((True, x), (False, x), (False, x.reshape(-1, 128).copy()), (True, x.T.copy())):
            assert_equals_reference(f"quantize_transpose_{form}_blockwise_{element}_{output}", x=data, pow2=pow2)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_derivatives_on_all_patterns_are_exact_or_within_one_step(device, activation):
    for element, output in (("bf16", "e4m3"), ("f16", "e5m2")):
        a, smooth = every_pattern(element), "relu" not in activation
        # Both halves of the gated form, with factors of 1, are the derivative and the function.
        inputs = {"x": np.ones_like(a), "act_input": np.hstack([a, np.ones_like(a)]), "scale": 3.0}
        assert_equals_reference(f"cast_transpose_dgated_{activation}_{element}_{output}", smooth, **inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_derivatives_agree_with_autograd(device, activation):
    torch = pytest.importorskip("torch")
    f = torch.nn.functional
    function = {
        "gelu_tanh": lambda a: f.gelu(a, approximate="tanh"),
        "qgelu": lambda a: a * torch.sigmoid(1.702 * a),
        "srelu": lambda a: f.relu(a) ** 2,
    }.get(activation) or getattr(f, activation)
    gradient, halves = random((70, 24)), random((70, 48), seed=1) * np.geomspace(0.01, 5, 70, dtype="f")[:, None]
    tracked = torch.tensor(halves, dtype=torch.float64, requires_grad=True)
    (function(tracked[:, :24]) * tracked[:, 24:]).backward(torch.tensor(gradient))
    result = cast_transpose(gradient, "f32", activation=activation, act_input=halves, gated=True, dbias=True)
    np.testing.assert_allclose(result.out, tracked.grad, 2e-6, 1e-5)
    np.testing.assert_allclose(result.dbias, tracked.grad.sum(0), 1e-5, 1e-4)


def test_fp8_saturates_and_keeps_nan_and_the_sign_of_zero(device):
    result = cast_transpose(np.array([[448, 465, 1000, -np.inf, np.nan, -0.0, 2**-9, 0]], np.float32))
    assert_same_bits(result.out[0], [448, 448, 448, -448, np.nan, -0.0, 2**-9, 0])
    assert result.amax == np.inf and result.scale_inv == 1 and result.dbias is None


def test_amax_is_of_unscaled_values_and_only_rises(device):
    x, amax = np.array([[np.nan, -3, 2, 0]], np.float32), one(1)
    result = cast_transpose(x, scale=one(4), amax=amax)
    assert result.amax is amax and amax == 3 and result.scale_inv == 0.25
    assert cast_transpose(x / 2, amax=amax).amax == 3
    launch = opforge.get("cast_transpose_f32_e4m3").bind(x)
    assert launch().amax == 3
    x /= 2
    assert launch().amax == 1.5


def test_noop_of_exactly_one_writes_nothing(device):
    outputs = {"out": X * 9, "out_t": X.T.copy() * 9, "scale_inv": one(9), "amax": one(0.5), "dbias": X[0] * 9}
    before = {name: array.copy() for name, array in outputs.items()}
    cast_transpose(X, noop=one(1), **outputs)
    assert all((outputs[name] == before[name]).all() for name in outputs)
    cast_transpose(X, noop=one(2), **outputs)
    assert all((array == (4 if name == "dbias" else 1)).all() for name, array in outputs.items())


def test_empty_input(device):
    result = cast_transpose(np.ones((0, 128), np.float32), amax=one(-2), scale=2, dbias=True)
    assert (result.out.shape, result.out_t.shape, result.amax, result.scale_inv) == ((0, 128), (128, 0), -2, 0.5)
    assert_same_bits(result.dbias, np.zeros(128))
    assert [array.shape for array in quantize_blockwise(X[:0])] == [(0, 8), (1, 0), (8, 0), (0, 8)]


def test_leading_axes_fold_into_rows(device):
    x = random((3, 5, 16))
    folded = cast_transpose(x.reshape(15, 16))
    assert_same_bits(cast_transpose(x).out_t, folded.out_t)
    assert_same_bits(cast_transpose(x, out=np.empty(x.shape, dtype("e4m3"))).out, folded.out.reshape(x.shape))


def test_dbias_adds_in_f32_and_rounds_once(device):
    x = np.zeros((200, 8), dtype("bf16"))
    x[[0, 1, 70, 199]] = np.array([256, 1, 1, -256])[:, None]
    assert_same_bits(cast_transpose(x, dbias=True).dbias, 2)


def test_the_layout_of_scales(device):
    x = np.ones((130, 260), np.float32)
    x[129, 3] = 448 * 8
    square, vector = (quantize_blockwise(x, block=block) for block in reversed(BLOCKS))
    assert (square.scale_inv * 256).tolist() == [[1, 1, 1, 0], [2048, 1, 1, 0]]
    assert (square.scale_inv_t * 256).tolist() == [[1, 2048, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0]]
    assert (vector.scale_inv.shape, vector.scale_inv_t.shape) == ((3, 132), (2, 260))
    assert np.argwhere(vector.scale_inv == 8).tolist() == [[0, 129]] and not vector.scale_inv[:, 130:].any()
    assert np.argwhere(vector.scale_inv_t == 8).tolist() == [[1, 3]]
    assert quantize_blockwise(x, pow2=False, epsilon=7).scale_inv[0, 0] == 1 / 64
    assert quantize_blockwise(x, columnwise=False)[2:] == quantize_blockwise(x, rowwise=False)[:2] == (None, None)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("value", [0, 1e-38, np.inf, np.nan])
def test_zero_tiny_and_infinite_blocks_get_finite_positive_scales(device, block, value):
    result = quantize_blockwise(np.full((128, 512), value, dtype("bf16")), block=block)
    assert_same_bits(result.scale_inv, 2.0**-127 if value == 1e-38 else 1)
    assert np.isnan(result.out.astype(float)).any() == np.isnan(value)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_ragged_block_ignores_what_follows_it(device, block):
    memory = np.full((640, 2056), 1e4, dtype("bf16"))
    memory[:576, :2048] = 1
    result = quantize_blockwise(memory[:576, :2048], block=block)
    assert set(result.scale_inv.flat) | set(result.scale_inv_t.flat) <= {0, 2.0**-8}


@pytest.mark.parametrize("name", ["bf16_e4m3", "f16_e5m2"])
def test_overlapping_tiles_cast_every_pattern(device, name):
    x = np.resize(every_pattern(name.split("_")[0]), (255, 259))
    assert_equals_reference(f"cast_transpose_{name}", config="overlapping_64x192", x=x, scale=0.37)


@pytest.mark.parametrize("shape", [(1, 7), (31, 15), (33, 161), (64, 192), (97, 199), (70, 417)])
def test_overlapping_tiles_touch_nothing_beside_the_matrix_at_any_misalignment(device, shape):
    (m, n), rng = shape, np.random.default_rng(0)

    def inside(rows, columns, value, name):
        memory = np.full((rows + 2, columns + 32 + rng.integers(32)), value, dtype(name))
        first = rng.integers(32)
        return memory, memory[1:-1, first : first + columns][:: rng.choice((1, 1, -1))]

    for _ in range(8):
        (_, x), *outputs = inside(m, n, 1e4, "bf16"), inside(m, n, 448, "e4m3"), inside(n, m, 448, "e4m3")
        x[...] = random(shape, "bf16")
        out, out_t = (view for _, view in outputs)
        assert_equals_reference("cast_transpose_bf16_e4m3", config="overlapping_64x192", x=x, out=out, out_t=out_t)
        assert all((memory == 448).sum() == memory.size - m * n for memory, _ in outputs)


@pytest.mark.parametrize("name", ["cast_transpose_bf16_e4m3", "quantize_transpose_vector_blockwise_bf16_e4m3"])
@pytest.mark.parametrize("shape", [(387, 389), (400, 388), (131, 68)])
def test_the_defaults_for_outputs_that_leave_l2(device, monkeypatch, name, shape):
    monkeypatch.setattr(Target, "keeps_in_l2", lambda self, written_bytes: False)
    assert_equals_reference(name, x=random(shape, "bf16"))


@pytest.mark.parametrize(
    ("m", "n", "expected"),
    [
        (5001, 6003, "overlapping_64x192"),
        (5004, 6004, "overlapping_64x192"),
        (5024, 6016, "tile_128x64_v8_d4"),
        (501, 603, "tile_128x64_v1_d8"),
        (2**20, 12, "tile_64x32_v4_d4_cs"),
        (2**18, 60, "tile_128x64_v1_d8"),
        (2**18, 124, "tile_64x128_v1_d8"),
    ],
)
def test_the_default_tile_suits_the_width_and_alignment(m, n, expected):
    definition = definition_of(opforge.get("cast_transpose_bf16_e4m3"))
    problem = definition.problem(**definition.example(m, n))
    assert str(definition.choose(problem, Target("any", 90, 132, 60 << 20)).configuration) == expected


def test_the_transpose_is_free_of_bank_conflicts():
    operations = opforge.find("cast_transpose_bf16,cast_transpose_f32,quantize_transpose")
    for tiling in {configuration for op in operations for configuration in op.configurations if not configuration.halo}:
        assert most_lanes_on_a_bank(tiling, tiling.swizzle) == 1, tiling
    assert most_lanes_on_a_bank(Tiling(1, 128, 128, 8, 8), {}) == 16


def most_lanes_on_a_bank(tiling, swizzle):
    depth = tiling.depth // tiling.packed
    size, most = depth * tiling.output_bytes, 0
    lanes = 128 // size
    for first in (0, lanes, tiling.threads - lanes):
        for value in (0, 1, tiling.depth, tiling.width - 1):
            threads = range(first, first + lanes)
            row, column = divmod(np.array([tiling.tilers["load"].layout_tv(t, value) for t in threads]), tiling.columns)
            read = np.array([tiling.tilers["store"].layout_tv(t, value) for t in threads])
            for run in ((column * tiling.rows + row) // tiling.depth, read // depth):
                moved = np.bitwise_xor.reduce([run, *(run >> shift & mask for shift, mask in swizzle.items())])
                most = max(most, np.bincount(moved % lanes).max())
    return most


def test_a_registered_activation_is_fused_too_and_may_share_a_name_with_ours(python):
    code = """if True:
        import numpy as np, opforge
        for name in ("shifted", "qgelu", "dgelu"):
            opforge.register_activation(name, cuda="x + 5", reference=lambda x: x + 5)
        x = np.full((3, 5), -4, np.float32)
        result = opforge.cast_transpose(x, activation="shifted", dbias=True)
        assert result.amax == 1 and (result.dbias == 3).all()
        assert opforge.split_k_reduce(x, activation="qgelu")[0] == -7
        assert "x + 5" not in opforge.get("cast_transpose_qgelu_f32_e4m3").source()
        opforge.cast_transpose(x, activation="dgelu")
    """
    assert "register dgelu under another name" in python("-c", code, status=1).stderr


@pytest.mark.parametrize(
    ("function", "keywords", "kind", "message"),
    [
        (cast_transpose, {"x": X.astype("i")}, TypeError, "x holds s32"),
        (cast_transpose, {"x": X[0, 0, ...]}, ValueError, r"x has shape \(\)"),
        (cast_transpose, {"out_dtype": "s8"}, TypeError, "output type is s8"),
        (cast_transpose, {"out_dtype": "f16", "scale": 2}, ValueError, "scale goes with e4m3"),
        (cast_transpose, {"out_t": X.copy()}, ValueError, r"out_t has shape \(4, 8\); it must be \(8, 4\)"),
        (cast_transpose, {"out": X}, ValueError, "out overlaps x"),
        (cast_transpose, {"amax": 1.0}, TypeError, "amax is of type float"),
        (cast_transpose, {"noop": X[0]}, ValueError, "one element"),
        (cast_transpose, {"activation": "gelo"}, ValueError, "nearest: gelu"),
        (cast_transpose, {"act_input": X}, ValueError, "needs an activation"),
        (cast_transpose, {"activation": "silu", "gated": True}, ValueError, "pass activation and act_input"),
        (cast_transpose, {"activation": "silu", "act_input": X.T}, ValueError, r"act_input has shape \(8, 4\)"),
        (cast_transpose, {"activation": "silu", "act_input": X, "gated": True}, ValueError, r"must be \(4, 16\)"),
        (cast_transpose, {"dbias": X[0, :3].copy()}, ValueError, "dbias has shape"),
        (quantize_blockwise, {"block": (128, 1)}, ValueError, r"block is \(128, 1\)"),
        (quantize_blockwise, {"block": 128}, ValueError, "block is 128"),
        (quantize_blockwise, {"out_dtype": "bf16"}, TypeError, "one of e4m3, e5m2"),
        (quantize_blockwise, {"epsilon": -1e-60}, ValueError, "0 or more"),
        (quantize_blockwise, {"epsilon": np.nan}, ValueError, "0 or more"),
        (quantize_blockwise, {"pow2": "no"}, TypeError, "pow2 is 'no'"),
        (quantize_blockwise, {"rowwise": False, "columnwise": False}, ValueError, "both off"),
        (quantize_blockwise, {"rowwise": False, "scale_inv": X}, ValueError, "rowwise is off"),
        (quantize_blockwise, {"scale_inv": X.copy()}, ValueError, r"it must be \(1, 4\)"),
    ],
)
def test_a_wrong_call_names_its_cause(function, keywords, kind, message):
    with pytest.raises(kind, match=message) as caught:
        function(**{"x": X} | keywords)
    assert isinstance(caught.value, opforge.OpforgeError)


def test_inside_torch_compile(device):
    torch = pytest.importorskip("torch")
    x = torch.randn(32, 16, device="cpu" if device.is_host else "cuda")

    def step(x):
        given = cast_transpose(
            x, out=torch.empty_like(x, dtype=torch.float8_e5m2), activation="relu", act_input=x, dbias=True
        )
        return *given, *cast_transpose(x, scale=2.0)[:4], *quantize_blockwise(x, block=(128, 128), rowwise=False)[2:]

    inductor_has_fp8 = not device.is_host and device.target.arch >= 89
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if inductor_has_fp8 else "aot_eager")
    assert all(torch.equal(got.float(), expected.float()) for got, expected in zip(compiled(x), step(x), strict=True))


def test_the_torch_peer_agrees(device, cli):
    pytest.importorskip("torch")
    names = "cast_transpose_dbias_dgated_qgelu_bf16_e4m3,blockwise_bf16_e4m3"
    flags = "--m=130 --n=200 --providers=torch --profiling-enabled=false"
    assert "not_supported" not in cli(f"profile --kernels={names} {flags}").output


def test_bytes_may_stand_for_fp8(device):
    out = np.zeros((3, 5), np.uint8)
    opforge.cast_transpose(np.ones((3, 5), np.float32), "e5m2", out=out)
    assert (out == 0x3C).all()
