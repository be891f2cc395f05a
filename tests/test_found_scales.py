"""Scales in f32 that a cast finds for itself: for the tensor, for each row, and for each block."""

import numpy as np
import pytest
from helpers import assert_same_bits, dtype, exhaustive
from quantising import (
    assert_identical,
    assert_quantised,
    assert_same_results,
    by_blocks,
    column_sums,
    compiled,
    padded,
    ratio,
    same_tensors,
    transposed_view,
    uneven,
)

import opforge
from opforge import cast_transpose, quantize_blockwise

# Several tiles each way, the last of them partial. Only the first shape allows wide loads.
ALIGNED, RAGGED = (288, 160), (131, 197)
EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16).view(dtype("bf16")).reshape(256, 256)
X = np.ones((4, 8), dtype("bf16"))


def one(value):
    return np.array([value], np.float32)


def plain(x, block, output="e4m3", **keywords):
    layout = {} if block == "row" else {"scale_layout": "plain"}
    return quantize_blockwise(x, output, block=block, **layout, **keywords)


def fused(form, shape):
    """x, the keywords and v, where v is exact: squared relu always is, and from 32 on silu changes nothing."""
    x, a, b = (uneven(shape, seed=seed) for seed in range(3))
    gradient, positive, factor = x.astype("f"), np.maximum(a.astype("f"), 0), b.astype("f")
    halves, large = np.hstack([a, b]), (positive + 32).astype(a.dtype)
    return {
        "none": (x, {}, gradient),
        "forward": (a, {"activation": "srelu"}, positive * positive),
        "gate": (np.hstack([large, b]), {"activation": "swiglu"}, large.astype("f") * factor),
        "derivative": (x, {"activation": "srelu", "act_input": a}, gradient * (2 * positive)),
        "gated derivative": (
            x,
            {"activation": "srelu", "act_input": halves, "gated": True},
            np.hstack([2 * positive * gradient * factor, gradient * (positive * positive)]),
        ),
    }[form]


def assert_scaled_as_a_whole(result, v, output, rule):
    out, scale_inv = by_blocks(v, v.shape, output, rule)
    assert_identical(result.amax, one(max((abs(value) for value in v.astype("f").flat if value == value), default=0)))
    assert_identical(result.scale_inv, scale_inv[0])
    assert_identical(result.out, out)
    assert_identical(result.out_t, out.T)


@pytest.mark.parametrize(
    ("element", "output", "shape"),
    [("bf16", "e4m3", ALIGNED), ("f16", "e5m2", RAGGED), exhaustive("f32", "e4m3", ALIGNED)],
)
def test_the_current_scale_takes_the_largest_magnitude_to_the_limit(device, element, output, shape):
    x = uneven(shape, element)
    for corner, value in (((0, 0), 5000), ((-1, -1), -7000), ((0, -1), 9000), ((-1, 0), -11000)):
        x[corner] = value
        result = cast_transpose(x, output, scale="current")
        assert_scaled_as_a_whole(result, x, output, ratio(output, element, pow2=False))
    result = cast_transpose(x, output, scale="current", pow2=True)
    assert_scaled_as_a_whole(result, x, output, ratio(output, element))


@pytest.mark.parametrize(("value", "scale"), [(0, 1), (np.inf, 1), (np.nan, 1), (1e-38, 2.0**127), (-3, 128)])
def test_zeros_and_tiny_and_infinite_values_get_finite_positive_scales(device, value, scale):
    x = np.full(ALIGNED, value, dtype("bf16"))
    current, rows = cast_transpose(x, scale="current", pow2=True), plain(x, "row")
    for scale_inv in (current.scale_inv, rows.scale_inv, rows.scale_inv_t):
        assert_same_bits(scale_inv, 1 / scale)
    assert_scaled_as_a_whole(cast_transpose(x, scale="current"), x, "e4m3", ratio("e4m3", pow2=False))


def test_the_current_scale_ignores_nan(device):
    x = uneven(ALIGNED)
    x[::3, ::2] = np.nan
    assert_scaled_as_a_whole(cast_transpose(x, scale="current"), x, "e4m3", ratio("e4m3", pow2=False))


@pytest.mark.parametrize("before", [1e30, np.nan, -1])
def test_the_current_amax_is_overwritten(device, before):
    amax = one(before)
    result = cast_transpose(np.full(ALIGNED, -7, dtype("bf16")), scale="current", amax=amax)
    assert result.amax is amax and amax == 7 and result.scale_inv == 1 / 64


def test_a_bound_call_finds_its_scales_afresh(device):
    x = np.full(ALIGNED, 448, dtype("bf16"))
    current = opforge.get("quantize_transpose_current_bf16_e4m3").bind(x)
    rows = opforge.get("quantize_transpose_rowwise_bf16_e4m3").bind(x)
    for value in (448, 7, 896):
        x[...] = value
        for scale_inv in (current().scale_inv, *rows()[1::2]):
            assert_same_bits(scale_inv, value / 448)


def test_noop_of_exactly_one_leaves_even_the_current_amax(device):
    x = np.full(ALIGNED, 7, dtype("bf16"))
    out, out_t = np.ones(x.shape, dtype("e4m3")), np.ones(x.T.shape, dtype("e4m3"))
    outputs = {"out": out, "out_t": out_t, "scale_inv": one(1), "amax": one(1), "dbias": np.ones_like(x[0])}
    cast_transpose(x, scale="current", noop=one(1), **outputs)
    assert all((array == 1).all() for array in outputs.values())
    cast_transpose(x, scale="current", noop=one(2), **outputs)
    for array, expected in zip(outputs.values(), (448, 448, 1 / 64, 7, 7 * len(x)), strict=True):
        assert_same_bits(array, expected)


@pytest.mark.parametrize("block", ["row", (1, 64)], ids=str)
@pytest.mark.parametrize(
    ("element", "output", "shape"),
    [("bf16", "e4m3", ALIGNED), ("f16", "e5m2", RAGGED), exhaustive("f32", "e4m3", ALIGNED)],
)
def test_rows_and_blocks_of_64_are_scaled_both_ways_round(device, block, element, output, shape):
    x = uneven(shape, element)
    for settings in ({}, {"pow2": False}, {"pow2": False, "epsilon": 40}):
        assert_quantised(plain(x, block, output, **settings), x, block, output, ratio(output, element, **settings))


@pytest.mark.parametrize("block", ["row", (1, 64)], ids=str)
def test_all_65536_patterns(device, block):
    for pow2 in (True, False):
        assert_quantised(plain(EVERY_PATTERN, block, pow2=pow2), EVERY_PATTERN, block, "e4m3", ratio("e4m3", pow2=pow2))


@pytest.mark.parametrize("block", ["row", (1, 64)], ids=str)
def test_either_direction_can_be_left_out(device, block):
    x = uneven(ALIGNED)
    both = plain(x, block)
    assert_same_results(plain(x, block, columnwise=False), both._replace(out_t=None, scale_inv_t=None))
    assert_same_results(plain(x, block, rowwise=False), both._replace(out=None, scale_inv=None))


def test_row_scales_ignore_what_their_arrays_held_and_touch_nothing_between_them(device):
    x = uneven(ALIGNED)
    of_rows, of_columns = (np.full((count + 2, 3), 1e30, np.float32) for count in ALIGNED)
    result = plain(x, "row", scale_inv=of_rows[1:-1, 1:2], scale_inv_t=of_columns[1:-1, 1:2])
    assert_quantised(result, x, "row", "e4m3", ratio("e4m3"))
    assert [(memory != np.float32(1e30)).sum() for memory in (of_rows, of_columns)] == list(ALIGNED)


@pytest.mark.parametrize("shape", [ALIGNED, exhaustive(RAGGED)], ids=str)
@pytest.mark.parametrize(
    "form", ["none", exhaustive("forward"), exhaustive("gate"), exhaustive("derivative"), "gated derivative"]
)
def test_the_current_scale_is_that_of_the_activated_values(device, form, shape):
    x, keywords, v = fused(form, shape)
    result = cast_transpose(x, scale="current", dbias=True, **keywords)
    assert_scaled_as_a_whole(result, v, "e4m3", ratio("e4m3", pow2=False))
    assert_identical(result.dbias, column_sums(v))


@pytest.mark.parametrize(
    ("block", "form", "shape"),
    [
        ((1, 128), "gated derivative", ALIGNED),
        ((128, 128), "gate", ALIGNED),
        ("row", "derivative", ALIGNED),
        exhaustive((1, 128), "forward", RAGGED),
        exhaustive((1, 64), "gated derivative", RAGGED),
        exhaustive((1, 64), "none", ALIGNED),
        exhaustive((128, 128), "gated derivative", (70, 36)),
        exhaustive("row", "gated derivative", ALIGNED),
        exhaustive("row", "gate", RAGGED),
    ],
    ids=str,
)
def test_activations_derivatives_and_dbias_go_into_blocks(device, block, form, shape):
    # No width here is a multiple of 64, so a block spans the two halves of each gated gradient.
    x, keywords, v = fused(form, shape)
    result = plain(x, block, dbias=True, **keywords)
    assert result._fields == ("out", "scale_inv", "out_t", "scale_inv_t", "dbias", "tensor_scale_inv")
    assert_quantised(result, v, block, "e4m3", ratio("e4m3"))
    assert_identical(result.dbias, column_sums(v))
    assert result.tensor_scale_inv is None


@pytest.mark.exhaustive
def test_an_activation_of_the_zeros_beside_a_partial_tile_sets_no_scale(python):
    code = """if True:
        import numpy as np, opforge
        opforge.register_activation("shifted", cuda="x + 5", reference=lambda x: x + 5)
        x = np.full((3, 5), -4, np.float32)
        assert opforge.cast_transpose(x, scale="current", activation="shifted").amax == 1
        for block in ("row", (1, 128), (128, 128)):
            result = opforge.quantize_blockwise(x, block=block, activation="shifted")
            assert result.scale_inv.max() == result.scale_inv_t.max() == 2**-8
    """
    python("-c", code)


def test_swiglu_halves_the_width_and_gives_every_form_the_same_values(device):
    x = uneven((96, 2 * 160))
    left, right = np.hsplit(x.astype(float), 2)
    result = cast_transpose(x, "f32", activation="swiglu")
    silu = left * (1 + np.tanh(left / 2)) / 2
    assert (abs(result.out - silu * right) <= 2.0**-19 * (1 + abs(silu)) * abs(right)).all()
    assert_identical(result.out_t, result.out.T)
    blocks = plain(x, (1, 128), activation="swiglu")
    assert len(blocks) == 4
    assert_quantised(blocks, result.out, (1, 128), "e4m3", ratio("e4m3"))


@pytest.mark.parametrize("shape", [ALIGNED, exhaustive(RAGGED)], ids=str)
@pytest.mark.parametrize("block", [(1, 128), (1, 64), (128, 128)], ids=str)
def test_the_shapes_strides_and_padding_of_each_layout(device, block, shape):
    x = uneven(shape)[:-3] if shape == ALIGNED else uneven(shape)
    for layout in ("te", "plain", "torch", "deepgemm"):
        result = quantize_blockwise(x, block=block, scale_layout=layout)
        for matrix, (out, scale_inv) in ((x, result[:2]), (x.T, result[2:])):
            expected_out, scales = by_blocks(matrix, block, "e4m3", ratio("e4m3"))
            expected = laid_out(scales, layout, is_square=block[0] > 1)
            assert_identical(out, expected_out)
            assert_identical(scale_inv, expected)
            assert scale_inv.strides == expected.strides, layout


def laid_out(scales, layout, is_square):
    if is_square:
        te = padded(scales, 1, 4).copy()
        return {"te": te, "plain": scales.copy(), "torch": te.T, "deepgemm": scales.copy()}[layout]
    te = padded(scales, 4, 1).T.copy()
    return {"te": te, "plain": scales.copy(), "torch": scales.T.copy().T, "deepgemm": te.T[: len(scales)]}[layout]


@pytest.mark.parametrize("block", [(1, 64), (128, 128)], ids=str)
@pytest.mark.parametrize("layout", ["te", "torch"])
def test_given_scales_get_their_padding_written(device, block, layout):
    x = uneven(ALIGNED)[:-3]
    expected = quantize_blockwise(x, block=block, scale_layout=layout)
    given = {name: np.full_like(getattr(expected, name), np.nan) for name in ("scale_inv", "scale_inv_t")}
    assert_same_results(quantize_blockwise(x, block=block, scale_layout=layout, **given), expected)


@pytest.mark.parametrize(
    ("keywords", "form", "shape"),
    [
        ({"scale": 0.37}, "none", ALIGNED),
        ({"scale": "current", "dbias": True}, "none", ALIGNED),
        ({"block": "row"}, "none", ALIGNED),
        ({"block": (1, 64), "scale_layout": "torch"}, "none", ALIGNED),
        ({"block": (128, 128), "scale_layout": "plain", "dbias": True}, "gate", ALIGNED),
        exhaustive({"scale": 0.37}, "none", RAGGED),
        exhaustive({"scale": 0.37, "dbias": True}, "gate", RAGGED),
        exhaustive({"scale": "current", "dbias": True}, "gated derivative", ALIGNED),
        exhaustive({"block": "row", "columnwise": False, "dbias": True}, "derivative", ALIGNED),
        exhaustive({"block": (1, 128), "dbias": True}, "gated derivative", ALIGNED),
        exhaustive({"block": (1, 128), "rowwise": False}, "none", RAGGED),
    ],
    ids=str,
)
def test_a_transposed_view_gives_the_bits_of_its_copy(device, keywords, form, shape):
    function = quantize_blockwise if "block" in keywords else cast_transpose
    x, fusion, _ = fused(form, shape)
    expected = function(x, **keywords, **fusion)
    if "act_input" in fusion:
        assert_same_results(function(transposed_view(x), **keywords, **fusion), expected)
        fusion["act_input"] = transposed_view(fusion["act_input"])
    assert_same_results(function(transposed_view(x), **keywords, **fusion), expected)


def test_the_dbias_of_a_transposed_view_is_added_in_the_same_order(device):
    # In f32 no last rounding hides the order, and 33 bands bring the first of the 32 sums a second term.
    x = uneven((33 * 64 + 32, 32), "f32")
    assert_identical(cast_transpose(transposed_view(x), dbias=True).dbias, column_sums(x, "f32"))


@pytest.mark.parametrize("shape", [(0, 160), (288, 0)], ids=str)
def test_empty_input_gets_the_scales_of_zeros(device, shape):
    x, (m, n) = np.ones(shape, dtype("bf16")), shape
    current = cast_transpose(x, scale="current", amax=one(5), dbias=True)
    assert (current.out.shape, current.out_t.shape, current.amax, current.scale_inv) == ((m, n), (n, m), 0, 1)
    assert_identical(current.dbias, np.zeros(n, x.dtype))
    rows = plain(x, "row")
    assert (rows.out.shape, rows.out_t.shape) == ((m, n), (n, m))
    assert_identical(rows.scale_inv, np.ones((m, 1), np.float32))
    assert_identical(rows.scale_inv_t, np.ones((n, 1), np.float32))
    blocks = plain(x, (1, 64))
    assert [array.shape for array in blocks] == [(m, n), (m, -(-n // 64)), (n, m), (n, -(-m // 64))]


def test_leading_axes_fold_into_rows(device):
    x = uneven(ALIGNED)
    assert_same_results(plain(x.reshape(3, 96, 160), "row"), plain(x, "row"))
    assert_same_results(cast_transpose(x.reshape(3, 96, 160), scale="current"), cast_transpose(x, scale="current"))


@pytest.mark.parametrize(
    ("function", "keywords", "kind", "message"),
    [
        (cast_transpose, {"scale": "curent"}, TypeError, "scale is"),
        (cast_transpose, {"scale": "current", "out_dtype": "bf16"}, TypeError, "e4m3"),
        (cast_transpose, {"scale": "current", "pow2": "no"}, TypeError, "pow2 is 'no'"),
        (cast_transpose, {"scale": 2, "pow2": True}, ValueError, "pow2.*current"),
        (cast_transpose, {"activation": "swiglu", "x": X[:, :7]}, ValueError, "even"),
        (cast_transpose, {"activation": "swiglu", "act_input": X}, ValueError, "gated=True"),
        (cast_transpose, {"activation": "swiglu", "out": X.astype(dtype("e4m3"))}, ValueError, r"must be \(4, 4\)"),
        (quantize_blockwise, {"block": "rows"}, ValueError, "block is 'rows'.*row"),
        (quantize_blockwise, {"block": "row", "scale_layout": "torch"}, ValueError, "scale_layout"),
        (quantize_blockwise, {"block": "row", "scale_inv": np.ones(4, "f")}, ValueError, r"must be \(4, 1\)"),
        (quantize_blockwise, {"scale_layout": "deepgem"}, ValueError, "nearest: deepgemm"),
        (quantize_blockwise, {"scale_layout": "plain", "scale_inv": np.ones((1, 4), "f")}, ValueError, r"\(4, 1\)"),
        (quantize_blockwise, {"act_input": X}, ValueError, "needs an activation"),
        (quantize_blockwise, {"activation": "silu", "gated": True}, ValueError, "pass activation and act_input"),
        (quantize_blockwise, {"activation": "silu", "act_input": X, "gated": True}, ValueError, r"must be \(4, 16\)"),
        (quantize_blockwise, {"dbias": X[0, :3].copy()}, ValueError, "dbias has shape"),
    ],
)
def test_a_wrong_call_names_its_cause(function, keywords, kind, message):
    with pytest.raises(kind, match=message) as caught:
        function(**{"x": X} | keywords)
    assert isinstance(caught.value, opforge.OpforgeError)


def test_inside_torch_compile_as_the_number_of_rows_changes(device):
    torch = pytest.importorskip("torch")

    def step(x):
        return (
            *cast_transpose(x, scale="current", dbias=True),
            *quantize_blockwise(x, block="row", pow2=False),
            *quantize_blockwise(x, block=(1, 64), scale_layout="deepgemm"),
            *quantize_blockwise(x, block=(128, 128), scale_layout="torch"),
            *quantize_blockwise(x, activation="swiglu"),
        )

    fast = compiled(step, device)
    for rows in (160, 288, 416):
        x = torch.randn(rows, 320, device="cpu" if device.is_host else "cuda").bfloat16()
        assert same_tensors(fast(x), step(x))
