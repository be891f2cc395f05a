"""A checked split-K call, with its layouts reduced to the fewest loops."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opforge.generator import Problem
from opforge.generator.tensor import WIDEST_ACCESS, Mode, coalesce

_MATRICES = ("workspace", "out", "source")
_LEAN = {"workspace", "out", "scale", "amax"}


@dataclass(frozen=True)
class SplitKProblem(Problem):
    partitions: int
    partition_strides: dict[str, int]
    """Of the workspace, and of the weights if there are any."""
    strides: dict[str, tuple[int, ...]]
    """Each tensor's, along the output's axes."""
    halves: dict[str, int]
    """For a gated activation: each input's offset from its left half to its right."""
    scalars: dict[str, Any]
    """alpha and beta, which are 0 where an array gives them, and the values of the stages' fields."""
    row_major: bool = False
    """Whether to go through the output in that order, and not in the workspace's."""

    @cached_property
    def modes(self) -> list[Mode]:
        """The loops over the output, innermost first."""
        return coalesce(self.tensors["out"].shape, self.strides, keep_order=self.row_major)

    @property
    def elements(self) -> int:
        return self.tensors["out"].size

    @property
    def is_bare(self) -> bool:
        """Whether it has no source, bias or weights, and its alpha is a number."""
        return self.tensors.keys() <= _LEAN

    @cached_property
    def widest_load(self) -> int:
        """The most elements of the workspace that one aligned access can take."""
        if self.modes[0].strides.get("weights"):
            return 1  # A pack has one weight.
        width = WIDEST_ACCESS // self.tensors["workspace"].element.size
        while width > 1 and (self.partition_strides["workspace"] % width or not self._packs("workspace", width)):
            width //= 2
        return width

    def entry(self, width: int) -> str:
        """The leanest kernel that is right when a thread finishes `width` adjacent outputs."""
        inner, *outer = self.modes
        weighted = "weighted_" if "weights" in self.tensors else ""
        packed = all(self._packs(name, width) for name in _MATRICES if name in self.tensors)
        if packed and not outer and self.is_bare and not self.halves:
            return "plain"
        strides = [stride for mode in self.modes for stride in mode.strides.values()]
        fits_32_bits = self.elements < 2**31 and all(0 <= stride < 2**32 for stride in strides)
        if len(outer) > 1 or not packed or not fits_32_bits or inner.strides.get("weights"):
            return weighted + "strided"
        if self.tensors.keys() - _LEAN == {"weights"}:
            return "weighted"
        dense = all(mode.strides == {"workspace": inner.extent, "out": inner.extent, "bias": 0} for mode in outer)
        if dense and self.tensors.keys() - _LEAN == {"bias"} and self._packs("bias", width) and not self.halves:
            return "biased"
        return weighted + "rows"

    def _packs(self, name: str, width: int) -> bool:
        tensor, (inner, *outer) = self.tensors[name], self.modes
        steps = inner.extent, self.halves.get(name, 0), *(mode.strides[name] for mode in outer)
        return inner.strides[name] == 1 and tensor.aligns(width, *steps)
