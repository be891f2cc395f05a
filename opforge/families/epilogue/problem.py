"""A checked epilogue, with its leading axes reduced to the fewest loops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.families.epilogue.formula import Formula
from opforge.families.stages.rows import Rows
from opforge.families.stages.twin import GROUP
from opforge.generator import Problem, Tensor
from opforge.generator.tensor import Mode, coalesce

MOST_MODES = 4


@dataclass(frozen=True)
class EpilogueProblem(Problem):
    rows: Rows
    modes: list[Mode]
    """The loops over rows, innermost first."""
    constant: frozenset[str]

    @property
    def partitions(self) -> int | None:
        return self.rows.arguments.get("partitions")

    @cached_property
    def layout(self) -> str:
        along_row = {name: placed for name, placed in self.rows.placed.items() if placed.is_along_row}
        if any(placed.step != 1 for placed in along_row.values()):
            return "strided"
        return "packed" if self.rows.width % GROUP == 0 and all(map(self._packs, along_row)) else "ragged"

    @property
    def is_packed(self) -> bool:
        """Whether every group of 8 elements is whole, adjacent and aligned, in every array."""
        return self.layout == "packed"

    def _packs(self, name: str) -> bool:
        steps = [mode.strides[name] for mode in self.modes if mode.extent > 1]
        if name == "x":
            steps.append(self.rows.arguments.get("partition_stride", 0))
        tensor = self.tensors[name]
        return tensor.aligns(GROUP // tensor.element.packed, *steps)

    @property
    def row_bytes(self) -> int:
        """Of x, for one row of the output."""
        x = self.tensors["x"]
        return self.rows.width * (1 if self.partitions is None else self.partitions) * x.element.size


def make_problem(formula: Formula, given: Mapping[str, Any], inputs: Sequence[str]) -> EpilogueProblem:
    rows = Rows(formula.working({name: value.element for name, value in given.items() if isinstance(value, Tensor)}))
    for stage in formula.active:
        stage.place(rows, given)
    strides = {name: placed.strides for name, placed in rows.placed.items()}
    modes = coalesce(rows.leading if rows.count else (), strides, keep_order=True)
    if len(modes) > MOST_MODES:
        raise ArgumentError(
            f"the arrays have more than {MOST_MODES} leading axes that do not merge; make them contiguous"
        )
    return EpilogueProblem(rows.tensors, rows, modes, _constant(given["constant"], inputs))


def _constant(names: Any, inputs: Sequence[str]) -> frozenset[str]:
    if not isinstance(names, tuple | list | set | frozenset) or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f'constant is {names!r}; pass the names of arguments, as in ("norm_weight",)')
    for name in names:
        if name not in inputs:
            raise ArgumentError(f"constant names {name!r}, and the arrays that this call reads are {', '.join(inputs)}")
    return frozenset(names)
