from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opforge.families.exact import multiply_add
from opforge.generator import Field, Parameters, Tensor
from opforge.generator.parameters import reciprocal
from opforge.profiler.verify import Leniency, mismatches
from opforge.runtime.overlap import overlaps_itself


@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64])
def test_the_reference_fma_rounds_once(kind):
    rng = np.random.default_rng(1)
    b = rng.uniform(-4, 4, 3000).astype(kind)
    # Near -a * b the product's low bits decide; far below it, ties do.
    c = np.concatenate([-kind(1.5) * b[:1000], b[1000:2000] * kind(np.finfo(kind).eps) ** 2, b[:1000]])
    for a in (kind(1.5), kind(1.3)):
        for x, y, got in zip(b, c, multiply_add(a, b, c), strict=True):
            exact = Fraction(float(a)) * Fraction(float(x)) + Fraction(float(y))
            for neighbour in np.nextafter(got, np.array([-np.inf, np.inf], kind)):
                assert abs(Fraction(float(got)) - exact) <= abs(Fraction(float(neighbour)) - exact)


def test_the_reference_fma_at_the_ends_of_the_range():
    with np.errstate(all="ignore"):
        got = multiply_add(np.float64(2), np.array([1e308, 5e-324, np.inf, -0.0]), np.array([-1e308, 0, 1, -0.0]))
    assert got.tobytes() == np.array([1e308, 1e-323, np.inf, -0.0]).tobytes()


@given(st.sampled_from([32, 64]), st.data())
def test_reciprocals_divide_exactly(bits, data):
    divisor, x = data.draw(st.integers(1, 2 ** (bits - 1) - 1)), data.draw(st.integers(0, 2 ** (bits - 1) - 1))
    multiplier, shift = reciprocal(divisor, bits)
    assert multiplier < 2**bits
    assert (2 * x * multiplier) >> bits >> shift == x // divisor


def test_parameters_are_packed_as_c_lays_them_out():
    parameters = Parameters("P", [Field.value("a", "f16"), Field.pointer("p", "f32"), Field.value("z", "cf64")])
    packed, pointers = parameters.pack({"a": 1, "p": "x", "z": 2j})
    assert (bytes(packed), pointers) == (b"\0\x3c" + bytes(14) + np.complex128(2j).tobytes(), [(8, "x")])


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), min_size=1, max_size=3))
def test_self_overlap_is_found_exactly(modes):
    shape, strides = zip(*modes, strict=True)
    offsets = [np.dot(index, strides) for index in np.ndindex(shape)]
    tensor = Tensor(Tensor.dense("f32", ()).element, shape, strides)
    assert overlaps_itself(tensor) == (len(set(offsets)) < len(offsets))


def test_verification_is_by_bits_unless_an_error_is_allowed():
    expected = np.array([0.0, 1, np.nan, 1, np.inf, 1], np.float32)
    got = np.array([-0.0, 1 + 2**-23, -np.nan, 1.01, 1, np.nan], np.float32)
    assert mismatches(got, expected).tolist() == [True, True, False, True, True, True]
    assert mismatches(got, expected, 0.0).tolist() == [False, False, False, True, True, True]
    assert mismatches(got, expected, None, Leniency(0.05)).tolist() == [False, False, False, False, True, True]
