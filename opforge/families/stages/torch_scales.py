"""Found scales as users write them in torch, for the profiler's peers. Those get e2m1 and e8m0 arrays as bytes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad

from opforge.families.quantise import largest
from opforge.families.stages.scale_layouts import ScaleLayout
from opforge.families.stages.scale_rules import Exponent, Ratio, Rule
from opforge.generator.elements import E2M1, ElementType

_EXPONENT_ALONE = -(1 << 23)
_LARGEST_F32 = torch.finfo(torch.float32).max


def by_blocks(t: Any, block: tuple[int, int], rule: Rule, given: Mapping[str, Any]) -> tuple[Any, Any]:
    """The scaled values, and each block's entry of scale_inv. The blocks lie in the last two axes."""
    *_, m, n = t.shape
    height, width = block
    whole = pad(t, (0, -n % width, 0, -m % height)) if n % width or m % height else t
    blocks = whole.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    factor, stored = found(blocks.abs().amax((-3, -1), keepdim=True), rule, given)
    return (blocks * factor).flatten(-2).flatten(-3, -2)[..., :m, :n], stored[..., 0, :, 0]


def found(most: Any, rule: Rule, given: Mapping[str, Any]) -> tuple[Any, Any]:
    """The factors for these largest magnitudes, and their entries of scale_inv."""
    if isinstance(rule, Ratio):
        factor = torch.where(most == 0, 1, divided(rule.limit, most))
        if rule.pow2:
            factor = (factor.view(torch.int32) & _EXPONENT_ALONE).view(torch.float32)
        return factor, divided(1, factor)
    if isinstance(rule, Exponent):
        biased = ((most * (1 / rule.limit)).view(torch.int32) + ~_EXPONENT_ALONE) >> 23
        return ((254 - biased) << 23).view(torch.float32), biased
    scale = given["scale"]
    scale = scale if isinstance(scale, torch.Tensor) else most.new_full((), scale)
    stored = (most * (scale * (1 / 6))).clamp(max=largest(rule.element)).to(torch.float8_e4m3fn).float()
    return divided(1, stored * divided(1, scale)).clamp(max=_LARGEST_F32), stored


def divided(number: float, by: Any) -> Any:
    """Triton's f32 division is approximate, which could halve a power of two."""
    return (number / by.double()).float()


def laid_out(scales: Any, layout: ScaleLayout) -> Any:
    """From (..., lines, blocks)."""
    *_, lines, blocks = scales.shape
    padded_lines, padded_blocks = layout.padded(lines, blocks)
    padded = pad(scales, (0, padded_blocks - blocks, 0, padded_lines - lines))
    if layout.is_swizzled:
        return padded.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4, 32)).transpose(-4, -2).flatten(-5)
    return padded.mT if layout.is_transposed else padded


def saturated(values: Any, element: ElementType) -> Any:
    """Ready to be copied to an array of this type."""
    if element is E2M1:
        return _packed_e2m1(values)
    if element.category == "integer":
        return values.clamp(-128, 127).round()
    return values.clamp(-largest(element), largest(element))


def _packed_e2m1(values: Any) -> Any:
    """torch has no conversion. A magnitude's code is on the lowest of three lines, one for each spacing of the type."""
    magnitude = values.abs().clamp(max=largest(E2M1))
    codes = (2 * magnitude).round().minimum(magnitude.round() + 2).minimum((magnitude / 2).round() + 4)
    codes = (codes + 8 * values.signbit()).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4
