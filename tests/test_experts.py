"""Many matrices in one cast: stacked with `grouped=True`, or end to end with `offsets=`."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
from helpers import assert_same_bits, dtype, exhaustive
from quantising import assert_identical, assert_same_results, compiled, same_tensors, transposed_view, uneven

import opforge
from opforge import cast_transpose, quantize_blockwise

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
ROWS, COLUMNS = 416, 160
X = np.ones((4, 8), dtype("bf16"))
UNWRITTEN = 0x55

RECIPES = {
    "delayed": {"scale": 0.37, "dbias": True},
    "current": {"scale": "current"},
    "row": {"block": "row", "pow2": False},
    "current, dbias": {"scale": "current", "dbias": True},
    "row, dbias": {"block": "row", "dbias": True},
    "swiglu": {"scale": 0.37, "activation": "swiglu"},
    "vector": {"block": (1, 128)},
    "vector, dbias": {"block": (1, 64), "scale_layout": "deepgemm", "dbias": True},
    "square": {"block": (128, 128), "scale_layout": "torch"},
    "mxfp8": {"block": (1, 32), "scale_layout": "torch"},
    "mxfp4": {"block": (1, 32), "out_dtype": "e2m1"},
    "nvfp4": {"block": (1, 16)},
}
ENDS = {
    "one group": [ROWS],
    "whole tiles": [128, 384, ROWS],
    "anywhere": [1, 2, 37, 40, 47, 175, 304, 415, ROWS],
    "empty groups": [0, 0, 130, 130, 130, ROWS, ROWS],
    "rows left over": [70, 203],
    "no rows": [0, 0],
    "falling": [300, 20, 310, 5, 400],
    "negative": [-1, -500, 33, -7, 290],
    "past the end": [100, ROWS + 1, 5000, 200],
    "extremes": [INT_MIN, 9, INT_MIN, 140, INT_MAX, INT_MIN, INT_MAX],
}


def cast(x, **keywords):
    return (quantize_blockwise if "block" in keywords else cast_transpose)(x, **keywords)


def s32(values):
    return np.array(values, np.int32)


def spans(ends, rows):
    clamped = accumulate(ends, lambda previous, end: min(max(int(end), previous), rows), initial=0)
    return [slice(*pair) for pair in pairwise(clamped)]


def assert_group_equals(result, group, single):
    for name, array in single._asdict().items():
        stacked = getattr(result, name)
        assert (stacked is None) == (array is None)
        if array is not None:
            is_one_number = name in ("amax", "tensor_scale_inv") or (name == "scale_inv" and "amax" in single._fields)
            assert_identical(stacked[group : group + 1] if is_one_number else stacked[group], array)


def assert_span_equals(result, group, rows, single):
    assert_identical(result.out[rows], single.out)
    assert_identical(result.out_t[:, rows], single.out_t)
    if "amax" in single._fields:
        assert_identical(result.amax[group : group + 1], single.amax)
        assert_identical(result.scale_inv[group : group + 1], single.scale_inv)
    else:
        assert_identical(result.scale_inv[rows], single.scale_inv)
        assert_identical(result.scale_inv_t[group], single.scale_inv_t[:, 0])
    if getattr(single, "dbias", None) is not None:
        assert_identical(result.dbias[group], single.dbias)


def guarded(shape, name):
    """An array in the middle of its memory, all of whose bytes are UNWRITTEN."""
    size, guard = int(np.prod(shape)) * dtype(name).itemsize, 1 << 16
    memory = np.full(size + 2 * guard, UNWRITTEN, np.uint8)
    return memory[guard:-guard].view(dtype(name)).reshape(shape)


def assert_equals_single_calls(x, ends, keywords):
    """Rows past the last end hold a value that would set any scale, and nothing but the groups' rows may be written."""
    groups, (m, n) = spans(ends, len(x)), x.shape
    used = groups[-1].stop
    x[used:] = 1e30
    n = n // 2 if keywords.get("activation") == "swiglu" else n
    outputs = {"out": guarded((m, n), "e4m3"), "out_t": guarded((n, m), "e4m3")}
    if "block" in keywords:
        outputs |= {"scale_inv": guarded((m, 1), "f32"), "scale_inv_t": guarded((len(ends), n), "f32")}
    result = cast(x, offsets=s32(ends), **keywords, **outputs)
    for group, rows in enumerate(groups):
        assert_span_equals(result, group, rows, in_one_call(x[rows], keywords))
    for name, array in outputs.items():
        written = {"out_t": array[:, :used], "scale_inv_t": array}.get(name, array[:used])
        written.view(np.uint8)[...] = UNWRITTEN
        assert (array.base == UNWRITTEN).all(), name


def in_one_call(x, keywords):
    """Rows of zeros change no scale or sum, and let every count of rows share one kernel."""
    rows, whole = len(x), np.zeros((len(x) // 32 * 32 + 32, x.shape[1]), x.dtype)
    whole[:rows] = x
    result = cast(whole, **keywords)
    result = result._replace(out=result.out[:rows], out_t=result.out_t[:, :rows])
    return result._replace(scale_inv=result.scale_inv[:rows]) if "block" in keywords else result


QUICK = ("delayed", "current", "row", "square", "nvfp4")


@pytest.mark.parametrize("recipe", [recipe if recipe in QUICK else exhaustive(recipe) for recipe in RECIPES])
def test_a_stack_equals_a_loop_of_single_calls(device, recipe):
    x = uneven((3, 160, 192))
    x[1] = 0
    result = cast(x, grouped=True, **RECIPES[recipe])
    for group, matrix in enumerate(x):
        assert_group_equals(result, group, cast(matrix, **RECIPES[recipe]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["current, dbias", "row", "mxfp4"])
@pytest.mark.parametrize("layout", ["ragged", "transposed", "interleaved"])
def test_a_stack_may_have_any_size_and_strides(device, recipe, layout):
    x = uneven((3, 70, 134) if layout == "ragged" else (3, 160, 192))
    view = {"ragged": x, "transposed": transposed_view(x), "interleaved": x.swapaxes(0, 1).copy().swapaxes(0, 1)}
    result = cast(view[layout], grouped=True, **RECIPES[recipe])
    for group, matrix in enumerate(x):
        assert_group_equals(result, group, cast(matrix, **RECIPES[recipe]))


@pytest.mark.parametrize("grouping", ["stacked", "offsets"])
def test_each_group_has_its_own_scale_and_amax(device, grouping):
    x, amax = np.full((3, 32, COLUMNS), 3, dtype("bf16")), np.array([1, 5, 2], np.float32)
    inputs = {"x": x, "grouped": True} if grouping == "stacked" else {"x": np.vstack(x), "offsets": s32([32, 64, 96])}
    result = cast_transpose(**inputs, scale=np.array([1, 2, 4], np.float32), amax=amax, dbias=True)
    assert result.amax is amax and amax.tolist() == [3, 5, 3] and result.scale_inv.tolist() == [1, 0.5, 0.25]
    assert_same_bits(result.out.reshape(3, -1), [[3], [6], [12]])


@pytest.mark.parametrize("shape", [(0, 32, 64), (3, 0, 64), (3, 32, 0)], ids=str)
def test_an_empty_stack(device, shape):
    x, (groups, m, n) = np.ones(shape, dtype("bf16")), shape
    result = cast_transpose(x, scale=2, dbias=True, grouped=True)
    assert (result.out.shape, result.out_t.shape) == (shape, (groups, n, m))
    assert result.scale_inv.tolist() == [0.5] * groups and result.amax.tolist() == [0] * groups
    assert_identical(result.dbias, np.zeros((groups, n), x.dtype))
    rows = quantize_blockwise(x, block="row", grouped=True)
    assert_identical(rows.scale_inv, np.ones((groups, m, 1), np.float32))
    assert_identical(rows.scale_inv_t, np.ones((groups, n, 1), np.float32))


@pytest.mark.parametrize("ends", ENDS)
@pytest.mark.parametrize(
    "recipe", ["delayed", "current", "row", *map(exhaustive, ("current, dbias", "row, dbias", "swiglu"))]
)
def test_offsets_equal_a_loop_of_single_calls_and_are_clamped(device, recipe, ends):
    columns = COLUMNS * (2 if recipe == "swiglu" else 1)
    assert_equals_single_calls(uneven((ROWS, columns)), ENDS[ends], RECIPES[recipe])


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["delayed", "current", "row"])
@pytest.mark.parametrize("layout", ["odd rows", "odd columns", "transposed"])
def test_offsets_go_with_any_size_and_strides(device, recipe, layout):
    x = uneven({"odd rows": (ROWS - 5, COLUMNS), "odd columns": (ROWS, 67)}.get(layout, (ROWS, COLUMNS)))
    assert_equals_single_calls(transposed_view(x) if layout == "transposed" else x, ENDS["anywhere"], RECIPES[recipe])


@pytest.mark.parametrize("recipe", ["delayed", exhaustive("current"), exhaustive("row")])
def test_more_groups_than_a_warp_reads_at_once(device, recipe):
    ends = np.sort(np.random.default_rng(0).integers(ROWS, size=150))
    ends[[20, 127, 128, 140]] = 90, 0, INT_MIN, 3
    assert_equals_single_calls(uneven((ROWS, 32)), ends, RECIPES[recipe])


@pytest.mark.exhaustive
def test_a_gated_gradient_and_its_dbias_follow_the_offsets(device):
    x, halves, ends = uneven((ROWS, COLUMNS)), uneven((ROWS, 2 * COLUMNS), seed=1), [37, 37, 301]
    keywords = {"scale": "current", "activation": "silu", "gated": True, "dbias": True}
    result = cast_transpose(x, act_input=halves, offsets=s32(ends), **keywords)
    for group, rows in enumerate(spans(ends, ROWS)):
        assert_span_equals(result, group, rows, cast_transpose(x[rows], act_input=halves[rows], **keywords))


def test_an_empty_group_gets_a_scale_and_a_dbias_of_zero_and_keeps_its_amax(device):
    x, ends, dbias = np.full((64, COLUMNS), 7, dtype("bf16")), s32([0, 64, 64]), np.ones((3, COLUMNS), dtype("bf16"))
    delayed = cast_transpose(x, scale=4, offsets=ends, amax=np.full(3, -2, np.float32), dbias=dbias)
    assert delayed.amax.tolist() == [-2, 7, -2] and delayed.scale_inv.tolist() == [0.25] * 3
    assert_same_bits(dbias, [[0], [448], [0]])
    current = cast_transpose(x, scale="current", offsets=ends, amax=np.full(3, 9, np.float32))
    assert current.amax.tolist() == [0, 7, 0] and current.scale_inv.tolist() == [1, 1 / 64, 1]
    assert_same_bits(quantize_blockwise(x, block="row", offsets=ends).scale_inv_t, [[1], [1 / 64], [1]])


def test_no_groups_or_no_rows(device):
    x, out = uneven((64, COLUMNS)), guarded((64, COLUMNS), "e4m3")
    result = cast_transpose(x, scale="current", offsets=s32([]), out=out)
    assert result.amax.shape == result.scale_inv.shape == (0,) and (out.base == UNWRITTEN).all()
    result = cast_transpose(x[:0], scale=2, offsets=s32([5, 9]), dbias=True)
    assert result.out_t.shape == (COLUMNS, 0) and result.scale_inv.tolist() == [0.5, 0.5]
    assert_identical(result.dbias, np.zeros((2, COLUMNS), x.dtype))


def test_offsets_may_be_a_strided_view(device):
    x, ends = uneven((ROWS, COLUMNS)), s32([ROWS, -1, 170, -1, 33])[::-2]
    expected = cast_transpose(x, scale="current", offsets=ends.copy())
    assert_same_results(cast_transpose(x, scale="current", offsets=ends), expected)


def test_a_bound_call_follows_new_offsets(device):
    x, ends = uneven((ROWS, COLUMNS)), s32([0, 0, 0])
    launch = opforge.get("quantize_transpose_current_bf16_e4m3").bind(x, offsets=ends)
    for ends[:] in ([100, 200, ROWS], [0, 411, ROWS], [ROWS, 0, 0]):
        assert_same_results(launch(), cast_transpose(x, scale="current", offsets=ends.copy()))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "current", "row"])
def test_a_graph_replays_with_new_offsets(recipe):
    torch = pytest.importorskip("torch")
    x = torch.randn(ROWS, COLUMNS, device="cuda").bfloat16()
    ends, graph = torch.zeros(3, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = cast(x, offsets=ends, **RECIPES[recipe])
    for values in ([100, 200, ROWS], [0, 411, ROWS], [ROWS, 0, 0]):
        ends.copy_(torch.tensor(values))
        x.mul_(0.75)
        graph.replay()
        assert same_tensors(result, cast(x, offsets=ends, **RECIPES[recipe]))


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"offsets": np.array([2, 4])}, TypeError, "offsets holds s64.*s32"),
        ({"offsets": np.array([2, 4], "f")}, TypeError, "offsets holds f32.*s32"),
        ({"offsets": [2, 4]}, TypeError, "offsets is of type list"),
        ({"offsets": s32([[2, 4]])}, ValueError, r"offsets has shape \(1, 2\).*\(groups,\)"),
        ({"offsets": s32(4)}, ValueError, r"offsets has shape \(\).*\(groups,\)"),
        ({"offsets": s32([4]), "x": X[None]}, ValueError, r"x has shape \(1, 4, 8\)"),
        ({"offsets": s32([4]), "x": X[None], "grouped": True}, ValueError, "offsets"),
        ({"offsets": s32([4]), "block": (1, 128)}, ValueError, "offsets.*row"),
        ({"offsets": s32([4]), "block": (1, 32)}, ValueError, "offsets.*row"),
        ({"offsets": s32([2, 4]), "amax": np.zeros(1, "f")}, ValueError, r"amax has shape \(1,\).*\(2,\)"),
        ({"offsets": s32([2, 4]), "scale": np.ones(3, "f")}, ValueError, r"scale has shape \(3,\).*\(2,\)"),
        ({"offsets": s32([2, 4]), "dbias": X[0].copy()}, ValueError, r"dbias has shape \(8,\).*\(2, 8\)"),
        ({"offsets": s32([2, 4]), "block": "row", "scale_inv_t": np.ones((8, 1), "f")}, ValueError, r"\(2, 8\)"),
        ({"grouped": True}, ValueError, r"x has shape \(4, 8\).*\(groups, m, n\)"),
        ({"grouped": True, "block": (1, 128)}, ValueError, r"x has shape \(4, 8\).*\(groups, m, n\)"),
        ({"grouped": "yes", "x": X[None]}, TypeError, "grouped is 'yes'"),
        ({"grouped": True, "x": X[None], "out_t": X.T.astype(dtype("e4m3"))}, ValueError, r"must be \(1, 8, 4\)"),
    ],
)
def test_a_wrong_call_names_its_cause(keywords, kind, message):
    with pytest.raises(kind, match=message) as caught:
        cast(**{"x": X} | keywords)
    assert isinstance(caught.value, opforge.OpforgeError)


def test_inside_torch_compile(device):
    torch = pytest.importorskip("torch")
    place = "cpu" if device.is_host else "cuda"

    def step(x, ends):
        stack = x.view(2, -1, COLUMNS)
        return (
            *cast(x, offsets=ends, **RECIPES["delayed"]),
            *cast(x, offsets=ends, **RECIPES["row"]),
            *cast(stack, grouped=True, **RECIPES["current"]),
            *cast(stack, grouped=True, **RECIPES["square"]),
        )

    fast = compiled(step, device)
    for values in ([40, 320], [0, 99, 448]):
        x = torch.randn(values[-1], COLUMNS, device=place).bfloat16()
        ends = torch.tensor(values, dtype=torch.int32, device=place)
        assert same_tensors(fast(x, ends), step(x, ends))
