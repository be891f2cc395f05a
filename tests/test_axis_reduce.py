import numpy as np
import pytest
from helpers import as_in_check, assert_same_bits, dtype, examples, exhaustive, numbered, random, skip_unless_free
from hypothesis import given
from hypothesis import strategies as st
from test_split_k import strided

import opforge
from opforge import reduce
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection, run_checks
from opforge.profiler.verify import mismatches

OPERATIONS = opforge.find("axis_reduce")
X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    "name",
    [
        as_in_check("sum_bf16_f32_bf16"),
        exhaustive("argmin_f64_f64_s64"),
        exhaustive("any_bool_bool_bool"),
        "sum_s32_s32_s32",
    ],
)
def test_every_configuration_equals_the_reference_under_guard_bytes(device, name):
    op = opforge.get(f"axis_reduce_{name}")
    assert run_checks(device, Selection(definition_of(op), op.configurations)) == []


@pytest.mark.parametrize("number", numbered(OPERATIONS, every=5))
@examples(25)
@given(data=st.data())
def test_any_shape_axes_and_strides_against_numpy(device, number, data):
    """Each operation gets two configurations, in rotation, so that all are tried without compiling all for each."""
    op = OPERATIONS[number]
    definition = definition_of(op)
    formula, listed = definition.formula, op.configurations
    pair = [listed[(number + step) % len(listed)] for step in (0, len(listed) // 2)]
    loader.load(device, Selection(definition, pair).kernels)
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 17, 32]), max_size=4).filter(lambda s: np.prod(s) < 2500))
    x = np.asarray(data.draw(strided(shape, "f32" if formula.input.name == "bool" else formula.input.name)))
    x = np.asarray((x > 3.5) ^ (formula.operator == "all")) if formula.input.name == "bool" else x
    if formula.operator == "prod" and formula.input.category == "real":
        x[...] = 1 + x.astype(np.float32) / 512
    axes = st.integers(-len(shape), len(shape) - 1) if shape else st.none()
    tuples = st.lists(axes, unique_by=lambda a: a % len(shape)).map(tuple) if shape else st.none()
    inputs = {"x": x, "axis": data.draw(st.none() | axes | (axes if formula.gives_index else tuples))}
    inputs["keepdims"] = data.draw(st.booleans())
    got = op(**inputs, config=data.draw(st.sampled_from(pair)))
    expected = definition.reference(**inputs)
    allowed = definition.tolerance(inputs, expected, peer=False).get("out")
    assert got.shape == np.sum(np.ones(shape), inputs["axis"], keepdims=inputs["keepdims"]).shape
    assert not mismatches(got, expected["out"], allowed).any()


@examples(60)
@given(st.integers(1, 40), st.sampled_from([1, 3, 8, 100, 2049, 9000]), st.sampled_from([1, 2, 4, 9, 64, 300]))
def test_the_default_on_any_extents(device, outer, length, inner):
    op = opforge.get("axis_reduce_sum_s32_s32_s32")
    loader.load(device, Selection(definition_of(op), op.configurations).kernels)
    x = np.random.default_rng(0).integers(
        -(2**31), 2**31, (min(outer, 400_000 // (length * inner) + 1), length, inner), "i"
    )
    assert_same_bits(reduce(x, "sum", 1), x.sum(1, np.int32))


def test_sixteen_bit_floats_accumulate_in_f32_through_every_pass(device):
    assert reduce(np.ones(100_000, np.float16), "mean") == 1
    assert reduce(np.array([256, 1, 1, -256], dtype("bf16")), "sum") == 2
    assert reduce(np.ones(100_001, np.float16), "sum", out_dtype="f32") == 100_001


@pytest.mark.parametrize(("shape", "axis"), [((70,), 0), ((40_001,), 0), ((9_001, 4), 0)])
def test_special_values(device, shape, axis):
    for place in (0, shape[0] // 2, shape[0] - 1):
        x = random(shape)
        x[place] = x[-1] = np.nan
        assert np.isnan(reduce(x, "max", axis)).all() and (reduce(x, "argmax", axis) == place).all()
    assert (reduce(np.full(shape, np.inf, np.float32), "min", axis) == np.inf).all()
    assert (reduce(np.full(shape, -np.inf, np.float32), "argmax", axis) == 0).all()


@pytest.mark.parametrize(("shape", "axis"), [((70,), 0), ((40_001,), 0), ((9_001, 4), 0)])
def test_absmax_is_the_largest_magnitude(device, shape, axis):
    x = random(shape)
    assert_same_bits(reduce(x, "absmax", axis), abs(x).max(axis))
    x[shape[0] // 2] = -np.inf
    assert_same_bits(reduce(x, "absmax", axis), np.inf)
    x[1] = np.nan
    assert_same_bits(reduce(x, "absmax", axis), np.nan)
    assert_same_bits(reduce(np.full(shape, -0.0, np.float32), "absmax", axis), 0.0)


def test_absmax_of_the_lowest_integer_saturates_unless_widened(device):
    x = np.array([5, -(2**31)], np.int32)
    assert reduce(x, "absmax") == 2**31 - 1
    assert reduce(x, "absmax", out_dtype="s64") == 2**31


@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((64,), 0), ((70, 16), 0), ((40_001,), 0)])
def test_any_byte_but_zero_is_true(device, shape, axis):
    raw = np.resize(np.array([2, 4, 128, 1, 254], np.uint8), shape)
    for operator in ("all", "any"):
        assert_same_bits(reduce(raw.view(bool), operator, axis), True)
        assert_same_bits(reduce(raw[::-1].view(bool), operator, axis), True)


@pytest.mark.parametrize("axis", [0, -1, (0,)])
def test_a_0_d_array_answers_to_axis_0(device, axis):
    for keepdims in (False, True):
        result = reduce(np.array(3, np.float32), "sum", axis, keepdims=keepdims)
        assert result.shape == () and result == 3


def test_the_reference_is_numpys_on_problems_that_it_cuts_into_pieces():
    x = random((3, 700, 300))
    x[1, 650, 7] = x[2, 1, 1] = 9
    for operator, axes in (("sum", [None, 0, (0, 2)]), ("min", [(1, 2)]), ("argmax", [None, 1])):
        definition = definition_of(opforge.find(f"axis_reduce_{operator}_f32")[0])
        for axis in axes:
            numpys = getattr(np, operator)(x.astype(np.float64), axis)
            assert_same_bits(definition.reference(x=x, axis=axis)["out"], numpys)


def test_an_index_counts_in_row_major_order(device):
    x = np.zeros((5, 7), np.float32, "F")
    x[1, 5] = x[3, 0] = 1
    assert reduce(x, "argmax") == 12


def test_an_empty_axis_gives_the_identity(device):
    empty = np.ones((3, 0), np.float32)
    for operator, identity in (("sum", 0), ("prod", 1), ("mean", np.nan)):
        assert_same_bits(reduce(empty, operator, 1), [identity] * 3)
    assert reduce(empty.astype(bool), "all") and not reduce(empty.astype(bool), "any")
    assert reduce(empty, "max", 0).shape == (0,)


@pytest.mark.parametrize("length", [5, 33, 1001, 30_001])
def test_a_row_does_not_depend_on_its_neighbours_or_its_address(device, length):
    op = opforge.get("axis_reduce_sum_f32_f32_f32")
    x = random((min(4096, 400_000 // length), length))
    alone = op(x[3:4].copy(), 1)
    for rows in (x[:4], x[:255], x[:256], x, np.broadcast_to(x[3], (2**18 // length + 4, length))):
        assert_same_bits(op(rows, 1)[3:4], alone)


def test_more_than_65535_blocks(device):
    x = np.ones((2**23 + 1, 1), np.int32)
    x[-1] = 2
    assert reduce(np.broadcast_to(x, (len(x), 2)), "sum", 1, config="rows_l1_v4_d1_r1").sum() == 2 * len(x) + 2


@pytest.mark.parametrize(
    ("arguments", "keywords", "kind", "message"),
    [
        ((X, "sum", 2), {}, ValueError, r"axis 2 is out of range, as x has shape \(2, 3\)"),
        ((X, "sum", (1, -1)), {}, ValueError, "repeats an axis"),
        ((X[0, 0, ...], "sum", 1), {}, ValueError, r"axis 1 is out of range, as x has shape \(\)"),
        ((X[0, 0, ...], "sum", (0, -1)), {}, ValueError, "repeats an axis"),
        ((X, "sum", 1.0), {}, TypeError, "axis is 1.0"),
        ((X, "argmax", (0, 1)), {}, TypeError, "argmax takes None or an int"),
        ((X, "all"), {}, TypeError, "x holds f32; all takes bool"),
        ((X.astype("i"), "mean"), {}, TypeError, "x holds s32; mean takes"),
        ((X, "summ"), {}, ValueError, "nearest: sum"),
        ((X[:, :0], "max", 1), {}, ValueError, "max of an empty axis"),
        ((X[:0], "argmin"), {}, ValueError, "argmin of an empty axis"),
        ((X, "sum"), {"out_dtype": "f16"}, TypeError, "sum of f32 gives f32 or f64"),
        ((X, "sum", 0), {"out": np.ones((1, 3), "f")}, ValueError, r"it must be \(3,\)"),
        ((X, "sum", 0), {"out": X[0]}, ValueError, "out overlaps x"),
        ((X, "sum"), {"keepdims": "yes"}, TypeError, "keepdims"),
    ],
)
def test_a_wrong_call_names_its_cause(arguments, keywords, kind, message):
    with pytest.raises(kind, match=message) as caught:
        reduce(*arguments, **keywords)
    assert isinstance(caught.value, opforge.OpforgeError)


def test_a_list_of_axes_that_changes_between_calls():
    x, axes = pytest.importorskip("torch").ones(2, 3), [0]
    assert reduce(x, "sum", axes).tolist() == [2, 2, 2]
    axes[0] = 1
    assert reduce(x, "sum", axes).tolist() == [3, 3]


def test_inside_torch_compile(device):
    torch = pytest.importorskip("torch")
    x = torch.randn(4, 5, 6, device="cpu" if device.is_host else "cuda")
    both = torch.compile(
        lambda x: reduce(x, "max", (0, 2), keepdims=True) + reduce(x, "max"), fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(both(x), x.amax((0, 2), True) + x.max())


@pytest.mark.gpu
def test_scratch_is_safe_under_graph_replay_and_on_two_streams():
    torch = pytest.importorskip("torch")
    x, graph = torch.ones(3_000_001, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = reduce(x, "sum")
    for value in range(100):
        x.fill_(value)
        graph.replay()
        assert total == value * len(x)
    inputs, streams, totals = (x, x + 1), (torch.cuda.Stream(), torch.cuda.Stream()), []
    torch.cuda.synchronize()
    for _ in range(200):
        totals += [reduce(each, "sum", stream=stream) for each, stream in zip(inputs, streams, strict=True)]
    torch.cuda.synchronize()
    assert torch.stack(totals).tolist() == [99 * len(x), 100 * len(x)] * 200


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements():
    torch = pytest.importorskip("torch")
    skip_unless_free(gigabytes=14)
    x = torch.zeros(2**32 + 4096, dtype=torch.float16, device="cuda")
    x[5], x[-3] = 1, 2
    assert (reduce(x, "sum"), reduce(x, "argmax"), reduce(x[1:], "sum")) == (3, len(x) - 3, 3)
    assert reduce(x.view(-1, 4096), "sum", 0)[[5, -3]].tolist() == [1, 2]
    assert reduce(x.view(-1, 2), "max", 1)[[2, -2]].tolist() == [1, 2]
