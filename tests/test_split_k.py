"""The numerical contract, and the faults that similar libraries have had."""

import numpy as np
import pytest
from helpers import (
    F32,
    PLAIN,
    PLAIN_NAMES,
    as_in_check,
    assert_same_bits,
    dtype,
    examples,
    exhaustive,
    random,
    reference,
)
from hypothesis import given
from hypothesis import strategies as st

import opforge
from opforge import split_k_reduce
from opforge.generator import Target, Tensor
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.check import Selection, run_checks


def load_every_kernel(device, op, endings=""):
    kernels = Selection(definition_of(op), op.configurations).kernels
    loader.load(device, [k for k in kernels if k.symbol.endswith(endings) and "weighted" not in k.symbol])


@pytest.mark.parametrize("name", [name if name == F32 else as_in_check(name) for name in PLAIN_NAMES])
def test_every_configuration_equals_the_reference_under_guard_bytes(device, name):
    op = opforge.get(name)
    assert run_checks(device, Selection(definition_of(op), op.configurations)) == []


def test_partitions_are_added_in_index_order_in_every_configuration(device):
    op = opforge.get(F32)
    load_every_kernel(device, op)
    w = np.zeros((700, 2, 8), np.float32)
    w[0], w[1:699], w[699] = 2**24, 1, -(2**24)  # Each 1 is lost, but in any other order some survive.
    for configuration in op.configurations:
        assert_same_bits(op(w, config=configuration), 0)


def test_the_epilogue_is_one_fma(device):
    alpha = w = np.float32(1 + 2**-12)
    c = np.full(4, -(1 + 2**-11), np.float32)
    assert_same_bits(split_k_reduce(np.full((1, 4), w), source=c, alpha=alpha, beta=1), 2**-24)


def test_zeros_keep_their_signs(device):
    w, c = np.full((2, 4), -0.0, np.float32), np.full(4, -0.0, np.float32)
    assert_same_bits(split_k_reduce(w), 0.0)
    for alpha in (0.0, -0.0, 0.0):
        assert_same_bits(split_k_reduce(w, source=c, alpha=alpha, beta=1), alpha)


@pytest.mark.parametrize("types", ["f32_f32_f16", "f32_f32_bf16", "f16_f16_f16", "f64_f64_f64", "cf32_cf32_cf32"])
def test_special_values(device, types):
    op, (workspace, _, output) = opforge.get(PLAIN + types), types.split("_")
    limits = np.finfo(dtype(workspace))
    specials = [0.0, -0.0, 1, np.inf, -np.inf, np.nan, limits.max, -limits.max, limits.smallest_subnormal, 65520, 1e-7]
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        w, c = (
            rng.choice(specials, (2, 40, 40)).astype(dtype(workspace)),
            rng.choice(specials, (40, 40)).astype(dtype(output)),
        )
    inputs = {"workspace": w, "source": c, "alpha": -0.3, "beta": 0.7}
    assert_same_bits(op(**inputs), reference(op, **inputs))


def test_integers_wrap(device):
    assert_same_bits(split_k_reduce(np.full((3, 4), 2**30, np.int32), alpha=3), 2**30)


@pytest.mark.parametrize("beta", [0, np.zeros(1, np.float32)])
def test_an_ignored_source_is_not_read(device, beta):
    w, c = np.ones((2, 3, 5), np.float32), np.full((3, 5), np.nan, np.float32)
    assert_same_bits(split_k_reduce(w, source=c, beta=beta), 2)


def test_sixteen_bit_input_sums_in_f32(device):
    assert_same_bits(split_k_reduce(np.array([[256], [1], [1], [-256]], dtype("bf16"))), 2)
    assert_same_bits(split_k_reduce(np.array([[2048], [1], [1], [-2048]], np.float16)), 2)


def test_an_odd_width_leaves_its_neighbours_alone(device):
    padded = np.full((5, 710), 9, np.float16)
    split_k_reduce(np.ones((3, 3, 705), np.float16), out=padded[1:4, 2:707])
    assert (padded[1:4, 2:707] == 3).all() and (padded == 9).sum() == 5 * 710 - 3 * 705


@pytest.mark.parametrize("shifted", ["workspace", "source", "out"])
def test_an_offset_pointer_after_an_aligned_call_of_the_same_shape(device, shifted):
    shapes = {"workspace": (2, 8, 128), "source": (8, 128), "out": (8, 128)}
    for offset in (0, 1):
        arrays = {
            name: np.ones(np.prod(shape) + 1, dtype("bf16"))[offset * (name == shifted) :][: np.prod(shape)].reshape(
                shape
            )
            for name, shape in shapes.items()
        }
        assert_same_bits(split_k_reduce(**arrays, alpha=0.5, beta=1), 2)


@pytest.mark.parametrize(
    "out",
    [np.empty((3, 5), "f"), np.empty((3, 5), "f", "F"), np.empty((3, 8), "f")[:, :5], np.empty((3, 5), "f")[::-1]],
)
def test_output_layouts(device, out):
    i, j = np.indices((3, 5), np.float32)
    assert split_k_reduce(np.stack([10 * i + j] * 2), out=out) is out
    assert_same_bits(out, 20 * i + 2 * j)


def test_degenerate_counts(device):
    assert_same_bits(split_k_reduce(np.ones((0, 2, 3), "f"), source=np.ones((2, 3), "f"), beta=2), 2)
    assert_same_bits(split_k_reduce(np.ones((65536, 1, 8), "f")), 65536)
    assert split_k_reduce(np.ones((4, 0, 8), "f")).shape == (0, 8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(2**23 + 1, 8), (8, 2**23 + 1)])
def test_extents_past_the_grid_limit_of_65535(device, shape):
    w = np.ones((1, shape[0], shape[1] + (8 if shape[1] == 8 else 1)), np.float16)[:, :, : shape[1]]
    w[0, -1, -1] = 5
    out = split_k_reduce(w).view(np.uint16)
    assert out[-1, -1] == 0x4500 and np.count_nonzero(out != 0x3C00) == 1


def test_offsets_past_32_bits_on_the_emulator(tmp_path):
    stride = 2**32 + 8
    sparse = np.memmap(tmp_path / "sparse", np.float16, "w+", shape=2 * stride + 8)
    w = np.lib.stride_tricks.as_strided(sparse, (3, 8), (2 * stride, 2))
    w[:] = [[1], [2], [4]]
    assert_same_bits(split_k_reduce(w), 7)
    assert_same_bits(split_k_reduce(w[None]), w)


def test_a_row_does_not_depend_on_the_batch(device):
    w = random((37, 4096, 24))
    alone = split_k_reduce(w[:, :1].copy())
    for rows in (255, 256, 4096):
        assert_same_bits(split_k_reduce(w[:, :rows].copy())[:1], alone)


def test_source_may_be_out(device):
    w, c = random((3, 4, 8)), random((4, 8), seed=1)
    expected = reference(opforge.get(F32), workspace=w, source=c, beta=0.5)
    assert_same_bits(split_k_reduce(w, source=c, beta=0.5, out=c), expected)


def test_interleaved_views_do_not_overlap(device):
    both = np.ones((4, 16), np.float32)
    assert_same_bits(split_k_reduce(np.ones((2, 4, 8), "f"), source=both[:, :8], beta=1, out=both[:, 8:]), 3)


def test_a_bound_call_sees_new_data(device):
    w, alpha = np.ones((2, 8), np.float32), np.ones(1, np.float32)
    launch = opforge.get(F32).bind(w, alpha=alpha)
    assert_same_bits(launch(), 2)
    w[:], alpha[:] = 2, 3
    assert_same_bits(launch(), 12)


@st.composite
def strided(draw, shape, name):
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    starts = [draw(st.sampled_from([0, 0, 1, 8])) for _ in shape]
    whole = random([starts[axis] + shape[axis] * abs(steps[axis]) for axis in order], name, draw(st.integers(0, 9)))
    return whole.transpose(np.argsort(order))[tuple(slice(s, None) for s in starts)][
        tuple(slice(None, None, s) for s in steps)
    ]


@pytest.mark.parametrize("types", [exhaustive("bf16_f32_f32"), "f32_f32_f16"])
@examples(150)
@given(data=st.data())
def test_any_shape_strides_and_configuration(device, types, data):
    op, (workspace, _, output) = opforge.get(PLAIN + types), types.split("_")
    load_every_kernel(device, op, ("_rows", "_strided"))
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 16]), min_size=1, max_size=3))
    axis = data.draw(st.integers(0, len(shape)))
    w = data.draw(strided([*shape[:axis], data.draw(st.integers(0, 70)), *shape[axis:]], workspace))
    inputs = {"workspace": w, "source": data.draw(strided(shape, output)), "alpha": 1.3, "beta": 0.7, "axis": axis}
    out, config = data.draw(strided(shape, output)), data.draw(st.sampled_from(op.configurations))
    try:
        op(**inputs, out=out, config=config)
    except ValueError as refusal:
        assert "elements at once" in str(refusal)
        op(**inputs, out=out)
    assert_same_bits(out, reference(op, **inputs))


@given(st.sampled_from(PLAIN_NAMES), st.integers(0, 5000), st.integers(0, 2**28), st.integers(1, 200), st.booleans())
def test_the_default_can_always_run(name, partitions, n, multiprocessors, aligned):
    definition = definition_of(opforge.get(name))
    element = definition.elements[0]
    problem = definition.problem(Tensor.dense(element, (partitions, n), 16 if aligned else element.size))
    choice = definition.choose(problem, Target("any", 80, multiprocessors, 4 << 20))
    assert definition.refusal(choice.configuration, problem) is None


@pytest.mark.parametrize(
    ("name", "m", "partitions", "expected"),
    [
        ("bf16_f32_bf16", 4096, 1, "shallow_t256_v8_r4_d1_plain"),
        ("f16_f32_f32", 4096, 2, "shallow_t256_v4_r4_d2_plain"),
        ("swiglu_bf16_f32_bf16", 4096, 1, "shallow_t256_v8_r2_d1_bare_rows"),
        ("swiglu_bf16_f32_bf16", 4096, 3, "registers_t256_v8_r1_d4_rows"),
        ("bf16_f32_bf16", 16, 1, "registers_t256_v8_r1_d4_cs_plain"),
    ],
)
def test_only_large_problems_of_one_or_two_partitions_take_a_shallow_kernel(name, m, partitions, expected):
    definition, target = definition_of(opforge.get(PLAIN + name)), Target("any", 90, 132, 50 << 20)
    problem = definition.problem(**definition.example(m, 8192, partitions))
    configuration = definition.choose(problem, target).configuration
    (launch,) = definition.plan(configuration, problem, target).launches
    assert f"{configuration}_{launch.entry.name}" == expected
