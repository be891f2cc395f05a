"""torch's scaled and grouped GEMMs take our outputs as they are, and give the product of the dequantised operands.

The values that a GEMM should see are worked out from scales in the plain layout, so only the GEMM reads torch's. On
the host, torch's own checks of shapes and strides run on meta tensors, and the scales are read as cuBLAS reads them.
"""

import itertools
from typing import Any, NamedTuple

import pytest
from helpers import exhaustive

import opforge

torch = pytest.importorskip("torch")
F = torch.nn.functional

# No two are alike. 384 and 640 are 3 and 5 blocks of 128, so the scales of square blocks are padded either way round.
M, N, K = 256, 384, 640
VECTOR, SQUARE, MX, NVFP4 = (1, 128), (128, 128), (1, 32), (1, 16)
SCALING = {
    "tensor": F.ScalingType.TensorWise,
    "row": F.ScalingType.RowWise,
    VECTOR: F.ScalingType.BlockWise1x128,
    SQUARE: F.ScalingType.BlockWise128x128,
    MX: F.ScalingType.BlockWise1x32,
    NVFP4: F.ScalingType.BlockWise1x16,
}
MOST_ERROR = {"e4m3": 2**-4, "e5m2": 2**-3, "e2m1": 2**-2}
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


class Operand(NamedTuple):
    """A matrix whose rows lie along the summed axis."""

    block: Any
    values: Any
    scales: Any
    dequantised: Any
    tensor_scale: Any = None


@pytest.fixture
def place(device):
    return "cpu" if device.is_host else "cuda"


def skip_unless_gemm_exists(place, *majors):
    if place == "cuda" and torch.cuda.get_device_capability()[0] not in majors:
        pytest.skip(f"torch has this GEMM only for {' and '.join(f'sm_{major}0' for major in majors)}")


def skip_unless_fp8(place):
    if place == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 GEMMs need sm_89 or later")


def varied(shape, place, seed):
    """Sizes vary by row, by column and by square block, so that no scale can stand in for another."""
    generator = torch.Generator().manual_seed(seed)
    *groups, m, n = shape
    exponents = torch.zeros(shape)
    for height, width in ((1, n), (m, 1), SQUARE):
        drawn = 3 * torch.rand(*groups, -(-m // height), -(-n // width), generator=generator)
        exponents += spread(drawn, (height, width), shape)
    return (torch.randn(shape, generator=generator) * 2**exponents).to(place, torch.bfloat16)


def spread(scales, block, shape):
    each = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return each[..., : shape[-2], : shape[-1]]


def dequantise(values, plain_scales, block, tensor_scale=None):
    if values.dtype == torch.float4_e2m1fn_x2:
        codes = values.view(torch.uint8).long()
        values = torch.tensor(E2M1, device=codes.device)[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]
    factors = plain_scales if block in ("tensor", "row") else spread(plain_scales, block, values.shape)
    return values.double() * factors * (1 if tensor_scale is None else tensor_scale)


def cast(x, block, dtype="e4m3"):
    """Both ways round."""
    operands = operands_of(x, block, dtype)
    for operand, exact in zip(operands, (x.double(), x.double().t()), strict=True):
        assert (operand.dequantised - exact).norm() <= MOST_ERROR[dtype] * exact.norm()
    return operands


def operands_of(x, block, dtype):
    if block == "tensor":
        r = opforge.cast_transpose(x, dtype, scale="current")
        return [Operand(block, out, r.scale_inv, dequantise(out, r.scale_inv, block)) for out in (r.out, r.out_t)]
    keywords = {} if block in (MX, NVFP4) else {"pow2": False}
    if block == "row":
        r = plain = opforge.quantize_blockwise(x, dtype, block=block, **keywords)
    else:
        r = opforge.quantize_blockwise(x, dtype, block=block, scale_layout="torch", **keywords)
        plain = opforge.quantize_blockwise(x, dtype, block=block, scale_layout="plain", **keywords)
    whole = r.tensor_scale_inv if block == NVFP4 else None
    return [
        Operand(block, r.out, r.scale_inv, dequantise(plain.out, plain.scale_inv, block, whole), whole),
        Operand(block, r.out_t, r.scale_inv_t, dequantise(plain.out_t, plain.scale_inv_t, block, whole), whole),
    ]


def from_epilogue(x, block, dtype):
    keywords = {"norm": "rms", "out_dtype": dtype, "block": block}
    whole = None
    if block == NVFP4:
        keywords["scale"] = 64.0
        whole = torch.full((1,), 1 / 64, device=x.device)
    elif block != MX:
        keywords["pow2"] = False
    if block == "row":
        r = plain = opforge.epilogue(x, **keywords)
    else:
        r, plain = (opforge.epilogue(x, **keywords, scale_layout=layout) for layout in ("torch", "plain"))
    return Operand(block, r.out, r.scale_inv, dequantise(plain.out, plain.scale_inv, block, whole), whole)


def on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def scaled_mm(a, b, move=lambda tensor: tensor):
    """a @ b.T, from nothing but views of what opforge returned."""
    arguments = []
    for operand, scales in ((a, a.scales), (b, b.scales.t() if b.block == "row" else b.scales)):
        if operand.block == NVFP4:
            arguments += [[move(scales), move(operand.tensor_scale)], [SCALING[NVFP4], SCALING["tensor"]]]
        else:
            arguments += [move(scales), SCALING[operand.block]]
    swizzles = {MX: [F.SwizzleType.SWIZZLE_32_4_4], NVFP4: [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]}
    swizzle = swizzles.get(a.block)
    return F.scaled_mm(move(a.values), move(b.values).t(), *arguments, swizzle, swizzle, output_dtype=torch.bfloat16)


def as_cublas_reads(operand):
    """It takes the scales' address alone, and finds each by the formulae of its manual."""
    lines, width = operand.dequantised.shape
    blocks = -(-width // operand.block[1])
    line, block = torch.arange(-(-lines // operand.block[0]))[:, None], torch.arange(blocks)
    if operand.block == VECTOR:
        places = block * lines + line
    elif operand.block == SQUARE:
        places = line * -(-blocks // 4) * 4 + block
    else:
        tile = line // 128 * -(-blocks // 4) + block // 4
        places = 512 * tile + 16 * (line % 32) + 4 * (line % 128 // 32) + block % 4
    memory = operand.scales.as_strided((operand.scales.numel(),), (1,)).float()
    return dequantise(operand.values, memory[places], operand.block, operand.tensor_scale)


def assert_is_product(got, a, b):
    """Element by element. bf16 rounds by 2^-8 at most, and Hopper cuts each term 13 bits below the largest."""
    expected = a @ b.mT
    allowed = 2**-8 * (expected.abs() + a.abs() @ b.abs().mT)
    assert got.shape == expected.shape
    assert ((got.double() - expected).abs() <= allowed).all()


def check(a, b):
    if a.values.is_cuda or a.block in ("tensor", "row"):
        got = scaled_mm(a, b)
    else:
        got = (as_cublas_reads(a) @ as_cublas_reads(b).t()).bfloat16()
    # The meta function counts MXFP4's blocks by bytes, unlike the GEMM itself.
    if not a.values.is_cuda and not (a.block == MX and a.values.dtype == torch.float4_e2m1fn_x2):
        assert scaled_mm(a, b, on_meta).shape == got.shape
    assert_is_product(got, a.dequantised, b.dequantised)


def skip_unless_block_runs(place, block, dtype):
    skip_unless_fp8(place)
    if block in (VECTOR, SQUARE):
        skip_unless_gemm_exists(place, 9)
    elif block == MX and dtype == "e2m1":
        skip_unless_gemm_exists(place, 10)
    elif block in (MX, NVFP4):
        skip_unless_gemm_exists(place, 10, 12)


@pytest.mark.parametrize(
    ("block", "weight_block", "dtype"),
    [
        exhaustive("tensor", "tensor", "e4m3"),
        exhaustive("row", "row", "e4m3"),
        (VECTOR, SQUARE, "e4m3"),
        exhaustive(SQUARE, VECTOR, "e4m3"),
        exhaustive(MX, MX, "e4m3"),
        exhaustive(MX, MX, "e2m1"),
        exhaustive(NVFP4, NVFP4, "e2m1"),
    ],
    ids=str,
)
def test_a_linear_layers_three_gemms(place, block, weight_block, dtype):
    skip_unless_block_runs(place, block, dtype)
    x, x_t = cast(varied((M, K), place, 1), block, dtype)
    weight, weight_t = cast(varied((N, K), place, 2), weight_block, dtype)
    gradient, gradient_t = cast(varied((M, N), place, 3), block, "e5m2" if block == "tensor" else dtype)
    check(x, weight)
    check(gradient, weight_t)
    if block != SQUARE:  # No GEMM takes square blocks on both sides.
        check(gradient_t, x_t)


@pytest.mark.parametrize(
    ("block", "weight_block", "dtype"),
    [
        exhaustive("row", "row", "e4m3"),
        exhaustive(VECTOR, SQUARE, "e4m3"),
        exhaustive(MX, MX, "e4m3"),
        exhaustive(MX, MX, "e2m1"),
        exhaustive(NVFP4, NVFP4, "e2m1"),
    ],
    ids=str,
)
def test_the_epilogue_feeds_the_next_gemm(place, block, weight_block, dtype):
    """With a count of tokens that is no multiple of 128, so that swizzled scales are padded."""
    skip_unless_block_runs(place, block, dtype)
    weight, _ = cast(varied((N, K), place, 2), weight_block, dtype)
    check(from_epilogue(varied((144, K), place, 1), block, dtype), weight)


@pytest.mark.exhaustive
def test_the_epilogue_with_a_given_scale_feeds_a_gemm(place):
    skip_unless_fp8(place)
    scale = torch.full((1,), 20.0, device=place)
    out = opforge.epilogue(varied((144, K), place, 1), norm="rms", out_dtype="e4m3", scale=scale).out
    weight, _ = cast(varied((N, K), place, 2), "tensor")
    check(Operand("tensor", out, 1 / scale, out.double() / 20), weight)


def test_scales_in_another_order_are_noticed(place):
    """The same numbers, shape and strides as torch asks for, but the memory of the plain layout."""
    skip_unless_block_runs(place, VECTOR, "e4m3")
    x, _ = cast(varied((M, K), place, 1), VECTOR)
    weight, _ = cast(varied((N, K), place, 2), SQUARE)
    reordered = x.scales.contiguous().as_strided(x.scales.shape, x.scales.stride())
    with pytest.raises(AssertionError):
        check(x._replace(scales=reordered), weight)


def grouped_mm(a, a_scales, b, b_scales, offsets=None):
    """On the host, this runs torch's checks, then reads each group's scales as its kernel does."""
    if a.is_cuda:
        return torch._scaled_grouped_mm(a, b.mT, a_scales, b_scales, offsets, out_dtype=torch.bfloat16)
    metas = [None if each is None else on_meta(each) for each in (a, b.mT, a_scales, b_scales, offsets)]
    shape = torch._scaled_grouped_mm(*metas, out_dtype=torch.bfloat16).shape
    a, b = a.double(), b.double()
    out = torch.zeros(shape, dtype=torch.bfloat16)
    if offsets is None:
        return out.copy_((a * a_scales[..., None]) @ (b * b_scales[..., None]).mT)
    for group, rows in enumerate(spans(offsets)):
        if b.dim() == 3:
            out[rows] = (a[rows] * a_scales[rows, None]) @ (b[group] * b_scales[group, :, None]).t()
        else:
            left, right = a_scales.view(-1, len(a), 1)[group], b_scales.view(-1, len(b), 1)[group]
            out[group] = (a[:, rows] * left) @ (b[:, rows] * right).t()
    return out


def spans(offsets):
    return [slice(*pair) for pair in itertools.pairwise([0, *offsets.tolist()])]


def by_row(x, **grouping):
    return opforge.quantize_blockwise(x, block="row", pow2=False, **grouping)


def alone(x):
    """One group's matrix and its transpose, dequantised from a call that knows of no groups."""
    return [operand.dequantised for operand in cast(x, "row")]


@pytest.mark.exhaustive
def test_stacked_experts(place):
    skip_unless_gemm_exists(place, 9)
    xs, weights, gradients = (
        varied((3, *shape), place, seed) for seed, shape in enumerate(((48, 96), (80, 96), (48, 80)))
    )
    x, weight, gradient = (by_row(each, grouped=True) for each in (xs, weights, gradients))
    y = grouped_mm(x.out, x.scale_inv[..., 0], weight.out, weight.scale_inv[..., 0])
    dweight = grouped_mm(gradient.out_t, gradient.scale_inv_t[..., 0], x.out_t, x.scale_inv_t[..., 0])
    for group in range(3):
        assert_is_product(y[group], alone(xs[group])[0], alone(weights[group])[0])
        assert_is_product(dweight[group], alone(gradients[group])[1], alone(xs[group])[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["cast", "epilogue"])
def test_tokens_by_offsets_times_stacked_weights(place, source):
    """The forward pass and the input's gradient. One group is empty, and the last rows belong to none."""
    skip_unless_gemm_exists(place, 9)
    offsets = torch.tensor([36, 36, 200, 232], dtype=torch.int32, device=place)
    xs, weights, gradients = varied((240, 96), place, 1), varied((4, 80, 96), place, 2), varied((240, 80), place, 3)
    weight = by_row(weights, grouped=True)
    if source == "cast":
        x, gradient = (by_row(each, offsets=offsets) for each in (xs, gradients))
    else:
        x, gradient = (opforge.epilogue(each, out_dtype="e4m3", block="row", pow2=False) for each in (xs, gradients))
    y = grouped_mm(x.out, x.scale_inv.view(-1), weight.out, weight.scale_inv[..., 0], offsets)
    dx = grouped_mm(gradient.out, gradient.scale_inv.view(-1), weight.out_t, weight.scale_inv_t[..., 0], offsets)
    for group, rows in enumerate(spans(offsets)):
        assert_is_product(y[rows], alone(xs[rows])[0], alone(weights[group])[0])
        assert_is_product(dx[rows], alone(gradients[rows])[0], alone(weights[group])[1])


@pytest.mark.exhaustive
def test_the_weight_gradients_of_experts_by_offsets(place):
    """This GEMM sums over each group's tokens, which torch wants to be a positive multiple of 16."""
    skip_unless_gemm_exists(place, 9)
    offsets = torch.tensor([48, 64, 208, 240], dtype=torch.int32, device=place)
    xs, gradients = varied((240, 96), place, 1), varied((240, 80), place, 3)
    x, gradient = (by_row(each, offsets=offsets) for each in (xs, gradients))
    dweight = grouped_mm(gradient.out_t, gradient.scale_inv_t.view(-1), x.out_t, x.scale_inv_t.view(-1), offsets)
    for group, rows in enumerate(spans(offsets)):
        assert_is_product(dweight[group], alone(gradients[rows])[1], alone(xs[rows])[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("block", "weight_block"), [(VECTOR, SQUARE), (MX, MX)], ids=str)
def test_each_stacked_weight_feeds_a_gemm_of_its_own(place, block, weight_block):
    """As in a trainer that loops over its experts: a slice of the stack's scales has the layout of one matrix's."""
    skip_unless_block_runs(place, block, "e4m3")
    x, _ = cast(varied((M, K), place, 1), block)
    weights = varied((2, N, K), place, 2)
    keywords = {} if block == MX else {"pow2": False}
    stack = opforge.quantize_blockwise(weights, block=weight_block, grouped=True, scale_layout="torch", **keywords)
    for group in range(2):
        weight, _ = cast(weights[group], weight_block)
        check(x, weight._replace(values=stack.out[group], scales=stack.scale_inv[group]))
