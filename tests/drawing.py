"""Seeded operations, flags and layouts, through the family contract alone."""

import random

from helpers import exhaustive

import opforge
from opforge.families import BUILT_IN
from opforge.generator import Tensor
from opforge.manifest.operation import definition_of
from opforge.manifest.registry import families

EXTENTS = (0, 1, 2, 3, 4, 5, 7, 8, 8, 16, 16, 24, 31, 32, 48, 64, 65, 127, 128, 129, 144, 256, 705, 1040, 4099, 20000)
FACTORS = (0, 1, 1.3, -2)
EXHAUSTIVE_CASES = 640


def draw_subject(batch):
    rng, kinds = random.Random(batch), [family.kind for family in BUILT_IN]
    operations = [op for op in opforge.find() if op.kind == kinds[batch % len(kinds)]]
    # Each class in turn, or a family's few unusual operations would be lost among its many variants.
    forms = {}
    for op in operations:
        forms.setdefault(type(definition_of(op)), []).append(op)
    turn = batch // len(kinds) % len(forms)
    op = rng.choice(list(forms.values())[turn])
    return rng, op, rng.choice(op.configurations)


MICROSCALED = (
    "reduce_add_linear_combination_mx_bf16_f32_e2m1",
    exhaustive("reduce_add_linear_combination_residual_rmsnorm_mx_bf16_f32_e4m3"),
    exhaustive("reduce_add_linear_combination_swiglu_nvfp4_bf16_f32_e2m1"),
    exhaustive("tile_allreduce_nvfp4_bf16_f32_e2m1"),
)
"""Packed outputs and padded scales, which are too few among the epilogues to be drawn in every run."""


def draw_layout(rng, tensor, is_input, keeps_rows):
    """With `keeps_rows`, only padding and flips that leave rows aligned, so that the fastest kernels run too."""
    order, strides, step = list(range(len(tensor.shape))), [0] * len(tensor.shape), 1
    if not keeps_rows and rng.random() < 0.3:
        rng.shuffle(order)
    for axis in reversed(order):
        if not keeps_rows:
            step *= rng.choice((1, 1, 1, 1, 2))
        sign = 1 if keeps_rows and axis == order[-1] else rng.choice((1, 1, 1, 1, 1, -1, *[0] * is_input))
        strides[axis] = sign * step
        step = step * max(tensor.shape[axis], 1) + rng.choice((0, 0, 16) if keeps_rows else (0, 0, 1, 3, 16))
    alignment = 16 if keeps_rows else max(tensor.element.size, rng.choice((1, 2, 4, 8, 16, 16)))
    return Tensor(tensor.element, tensor.shape, tuple(strides), alignment)


def draw_flag(rng, flag):
    if flag.values is not int:
        return rng.choice(FACTORS if flag.values in (float, complex) else flag.values)
    # A count that is 1 by default adds an axis, and problems without it must stay common.
    return 1 if flag.default == "1" and rng.random() < 0.6 else rng.choice(EXTENTS)


def draw_flags(rng, op):
    return {flag.name: draw_flag(rng, flag) for flag in families()[op.kind].flags}
