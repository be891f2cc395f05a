"""From a block's largest magnitude to its scale. These are the twins of templates/stages/found_scale.cuh."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import floor, inf, log2
from typing import Any, ClassVar, NamedTuple

import numpy as np

from opforge.errors import ArgumentError, unknown_name
from opforge.families.quantise import largest, saturate
from opforge.families.stages.twin import Values, given_scalar
from opforge.families.switch import switch
from opforge.generator import Field, Tensor
from opforge.generator.elements import ElementType, element_type

_F32 = element_type("f32")
_LARGEST_F32 = largest(_F32)
_EXPONENT_ALONE = -(1 << 23)
_ROUNDINGS = ("up", "floor")


class Found(NamedTuple):
    factor: Values
    """What the block is multiplied by."""
    stored: Values
    """Its entry of scale_inv, which the rule's element type holds exactly."""


@dataclass(frozen=True)
class Rule(ABC):
    output: ElementType

    element: ClassVar[ElementType]
    """That of scale_inv."""
    fields: ClassVar[Sequence[Field]] = ()

    @property
    def limit(self) -> float:
        return largest(self.output)

    def pointer(self, name: str) -> Field:
        """The kernel parameter of an array of its scales. Those of one byte are stored as raw codes."""
        return Field.pointer(name, _F32 if self.element is _F32 else "e8m0", writable=True)

    @abstractmethod
    def cuda(self, tensor_scale: str = "") -> str:
        """A C++ expression of the parameters `p`, which gives a function from a largest magnitude to a FoundScale."""

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the call's settings, and gives the values of its fields."""
        return {}

    @abstractmethod
    def find(self, most: Values, given: Mapping[str, Any]) -> Found:
        """For these largest magnitudes. NVFP4's G is `given["scale"]`, which may be Values."""


@dataclass(frozen=True)
class Ratio(Rule):
    """The scale takes the largest magnitude to the output's limit. Its settings are `epsilon` and `pow2`."""

    element = _F32
    fields = (Field.value("epsilon", _F32), Field.value("scale_mask", "s32"))
    greatest: float = _LARGEST_F32
    """Stands in for a scale that overflows."""
    pow2: bool = True
    """Where the call leaves it out."""

    def cuda(self, tensor_scale: str = "") -> str:
        return f"Ratio{{{self.limit}f, {self.greatest}f, p.epsilon, p.scale_mask}}"

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        epsilon = given.get("epsilon", 0)
        if not epsilon >= 0:
            raise ArgumentError(f"epsilon is {epsilon:g}; it must be 0 or more")
        if _LARGEST_F32 < epsilon < inf:
            raise ArgumentError(f"epsilon is {epsilon:g}; it must be a number that f32 can hold")
        return {"epsilon": epsilon, "scale_mask": self._mask(given)}

    def _mask(self, given: Mapping[str, Any]) -> int:
        """The bits of a scale that are kept."""
        pow2 = self.pow2 if given.get("pow2") is None else switch("pow2", given["pow2"])
        return _EXPONENT_ALONE if pow2 else -1

    def find(self, most: Values, given: Mapping[str, Any]) -> Found:
        most = most.rising(lambda end: np.maximum(end, given_scalar(given, "epsilon", 0)))
        factor = most.falling(lambda end: _ratio(self.limit, end, self.greatest, self._mask(given)))
        factor = _with_its_jumps(factor, most)
        return Found(factor, factor.falling(np.reciprocal))


@dataclass(frozen=True)
class Exponent(Rule):
    """MXFP8's and MXFP4's: the scale is a power of two, in one byte. Its setting is `scale_rounding`."""

    element = element_type("e8m0")
    fields = (Field.value("rounds_up", "s32"),)

    @property
    def _top_exponent(self) -> int:
        return floor(log2(self.limit))

    def cuda(self, tensor_scale: str = "") -> str:
        return f"Exponent{{1 / {self.limit}f, {self._top_exponent}, bool(p.rounds_up)}}"

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        rounding = given.get("scale_rounding", "up")
        if rounding not in _ROUNDINGS:
            raise unknown_name("scale_rounding", rounding, _ROUNDINGS)
        return {"rounds_up": int(rounding == "up")}

    def find(self, most: Values, given: Mapping[str, Any]) -> Found:
        exponent = self._rounded_up if self.arguments(given)["rounds_up"] else self._floor
        stored = most.rising(lambda end: np.ldexp(np.float32(1), np.where(np.isinf(end), 127, exponent(end))))
        return Found(stored.falling(np.reciprocal), stored)

    def _rounded_up(self, most: np.ndarray) -> np.ndarray:
        fraction, exponent = np.frexp(np.maximum(most * np.float32(1 / self.limit), np.float32(2.0**-127)))
        return exponent - (fraction == 0.5)

    def _floor(self, most: np.ndarray) -> np.ndarray:
        _, exponent = np.frexp(np.maximum(most, np.float32(2.0 ** (self._top_exponent - 127))))
        return exponent - 1 - self._top_exponent


@dataclass(frozen=True)
class TwoLevel(Rule):
    """NVFP4's: a block's scale is in e4m3, and a scale G for the whole tensor brings it into that type's range."""

    element = element_type("e4m3")

    @property
    def of_tensor(self) -> Ratio:
        """The rule that finds G."""
        return _TensorScale(self.output, pow2=False)

    def cuda(self, tensor_scale: str = "") -> str:
        return f"TwoLevel({tensor_scale})"

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        scale = given.get("scale")
        if scale is not None and not isinstance(scale, Tensor) and not 0 < scale < inf:
            raise ArgumentError(f"scale is {scale:g}; it must be positive and finite")
        return {}

    def find(self, most: Values, given: Mapping[str, Any]) -> Found:
        scale = given["scale"]
        tensor_scale = scale if isinstance(scale, Values) else Values.of(given_scalar(given, "scale", 1))
        unrounded = most * (tensor_scale * np.float32(1 / 6))
        stored = unrounded.rising(lambda end: saturate(end, self.element).astype(np.float32))
        inverse = stored * tensor_scale.falling(np.reciprocal)
        return Found(inverse.falling(lambda end: np.fmin(1 / end, np.float32(_LARGEST_F32))), stored)


class _TensorScale(Ratio):
    @property
    def limit(self) -> float:
        return largest(TwoLevel.element) * largest(self.output)

    def cuda(self, tensor_scale: str = "") -> str:
        return f"Ratio{{{self.limit}f, {self.greatest}f, 0, -1}}"


def _ratio(limit: float, most: np.ndarray, greatest: float, mask: int) -> np.ndarray:
    scale = np.float32(limit) / most
    scale = np.where(np.isinf(scale), np.float32(greatest), scale)
    scale = np.where((most == 0) | np.isinf(most), np.float32(1), scale)
    return (scale.view(np.int32) & mask).view(np.float32)


def _with_its_jumps(factor: Values, most: Values) -> Values:
    """A ratio falls as the magnitude rises, but is 1 at both 0 and infinity."""
    if factor.is_exact:
        return factor
    may_be_tiny = (most.low == 0) & (most.high > 0)
    high = np.where(may_be_tiny, np.float32(_LARGEST_F32), np.fmax(factor.low, factor.high))
    return Values(np.fmin(factor.low, factor.high), high)
