"""The casts' rules in a few lines of NumPy each. They share no code with opforge's own reference."""

import ml_dtypes
import numpy as np
from helpers import assert_same_bits, dtype, random

LIMITS = {"e4m3": 448, "e5m2": 57344, "e2m1": 6}
LARGEST_F32 = np.finfo(np.float32).max
MAGNITUDES = {
    "e4m3": np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float),
    "e5m2": np.arange(124, dtype=np.uint8).view(ml_dtypes.float8_e5m2).astype(float),
    "e2m1": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
}


def uneven(shape, name="bf16", seed=0):
    """Rows and columns differ in size, so that a scale from the wrong block shows."""
    rng = np.random.default_rng(seed)
    rows, columns = 2.0 ** rng.uniform(-5, 5, (*shape[:-1], 1)), 2.0 ** rng.uniform(-5, 5, shape[-1])
    return (random(shape, seed=seed) * rows * columns).astype(dtype(name))


def transposed_view(x):
    """The same values, with columns adjacent in memory."""
    return x.swapaxes(-1, -2).copy().swapaxes(-1, -2)


def nearest(values, output):
    """By search among the type's magnitudes: ties go to the even code, and the largest takes all beyond it."""
    halfway = (MAGNITUDES[output][1:] + MAGNITUDES[output][:-1]) / 2
    below, above = (np.searchsorted(halfway, abs(values.astype(float)), side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below)
    if output != "e2m1":
        return np.where(np.isnan(values), 127, codes | np.signbit(values) << 7).astype(np.uint8).view(dtype(output))
    codes = np.where(np.isnan(values), 7, codes | np.signbit(values) << 3).astype(np.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def padded(matrix, rows, columns):
    """With zeros, to multiples of these."""
    return np.pad(matrix, ((0, -matrix.shape[0] % rows), (0, -matrix.shape[1] % columns)))


def largest_magnitudes(v, block):
    sizes = padded(np.where(np.isnan(v), np.float32(0), abs(v)), *block)
    return sizes.reshape(len(sizes) // block[0], block[0], sizes.shape[1] // block[1], block[1]).max((1, 3))


@np.errstate(all="ignore")
def by_blocks(v, block, output, rule):
    """out and the plain scale_inv. `rule` takes the blocks' largest magnitudes to their factors and what is stored."""
    v = v.astype(np.float32)
    factors, stored = rule(largest_magnitudes(v, block))
    of_elements = factors.repeat(block[0], 0).repeat(block[1], 1)[: v.shape[0], : v.shape[1]]
    return nearest(v * of_elements, output), stored


def ratio(output, element="bf16", pow2=True, epsilon=0):
    """The rule of f32 scales."""

    def rule(most):
        most = np.maximum(most, np.float32(epsilon))
        scale = np.float32(LIMITS[output]) / most
        scale[np.isinf(scale)] = ml_dtypes.finfo(dtype(element)).max
        scale[(most == 0) | np.isinf(most)] = 1
        if pow2:
            scale = np.ldexp(np.float32(0.5), np.frexp(scale)[1])
        return scale, 1 / scale

    return rule


def column_sums(v, element="bf16"):
    """dbias: trees of 64 rows, every 32nd of those added in order, and a tree of the 32 results."""

    def tree(terms):
        return terms[0] if len(terms) == 1 else tree(terms[: len(terms) // 2]) + tree(terms[len(terms) // 2 :])

    v = padded(v.astype(np.float32), 64, 1)
    sums = np.zeros((32, v.shape[1]), np.float32)
    for band in range(len(v) // 64):
        sums[band % 32] += tree(v[64 * band : 64 * band + 64])
    return tree(sums).astype(dtype(element))


def assert_identical(got, expected):
    """Unlike `assert_same_bits`, it neither converts nor broadcasts."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert_same_bits(got, expected)


def assert_same_results(got, expected):
    assert got._fields == expected._fields
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_identical(ours, theirs)


def assert_quantised(result, v, block, output, rule):
    """For a call with plain scales."""
    for matrix, got in ((v, result[:2]), (v.T, result[2:4])):
        out, scale_inv = by_blocks(matrix, (1, matrix.shape[1]) if block == "row" else block, output, rule)
        assert_identical(got[1], scale_inv)
        assert_identical(got[0], out)


def same_tensors(got, expected):
    """Of torch, byte for byte and with the same strides."""
    import torch

    def facts(tensor):
        raw = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        return tensor.dtype, tensor.shape, tensor.stride(), raw.tolist()

    return [facts(tensor) for tensor in got if tensor is not None] == [
        facts(tensor) for tensor in expected if tensor is not None
    ]


def compiled(step, device, **keywords):
    import torch

    inductor_has_fp8 = not device.is_host and device.target.arch >= 89
    return torch.compile(step, fullgraph=True, backend="inductor" if inductor_has_fp8 else "aot_eager", **keywords)
