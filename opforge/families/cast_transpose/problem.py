"""A checked cast-transpose, as its kernels see it: matrices of m x n, one for each group."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from opforge.errors import ArgumentError
from opforge.families.stages.scale_layouts import PLAIN, ScaleLayout
from opforge.generator import Problem, Tensor
from opforge.generator.tensor import WIDEST_ACCESS, Mode, coalesce

MOST_MODES = 4
INPUTS = ("x", "act_input")
BY_ROW = (*INPUTS, "out")

Grouping = Literal["", "stacked", "offsets"]


class View(NamedTuple):
    """One group's part of an array."""

    name: str
    """The array's keyword."""
    tensor: Tensor
    pitch: int = 0
    """From one group's part to the next."""
    half: int = 0
    """From a gate's first half to its second."""
    layout: ScaleLayout = PLAIN


@dataclass(frozen=True)
class CastProblem(Problem):
    views: Mapping[str, View]
    """By the name of the kernels' parameter."""
    m: int
    n: int
    """What the tiles cover. With offsets, m is the rows of all the groups."""
    modes: list[Mode]
    """The loops over rows, innermost first."""
    grouping: Grouping
    groups: int
    scalars: dict[str, Any]
    gathers_maxima: bool
    """Whether the formula's maxima start afresh, since the caller brought none, nor a scale that would spare them."""
    scale_layout: str
    is_turned: bool = False

    @property
    def is_strided(self) -> bool:
        matrices = [self.views[name].tensor for name in (*BY_ROW, "out_t") if name in self.views]
        return len(self.modes) > 1 or any(t.strides[-1] != 1 for t in matrices if t.shape[-1] > 1)

    @property
    def elements(self) -> int:
        return self.m * self.n * (self.groups if self.grouping == "stacked" else 1)

    @property
    def output_bytes(self) -> int:
        return sum(self.tensors[name].nbytes for name in ("out", "out_t") if name in self.tensors)

    def packs_rows(self, vector: int) -> bool:
        if self.is_strided or self.n % vector:
            return False
        views = {name: self.views[name] for name in BY_ROW if name in self.views}
        return all(
            view.tensor.aligns(
                vector // view.tensor.element.packed, self.modes[0].strides[name] * (self.m > 1), view.pitch, view.half
            )
            for name, view in views.items()
        )

    @property
    def layout(self) -> str:
        """That of the leanest kernel that is right."""
        if self.is_strided:
            return "strided"
        if "out_t" not in self.views:
            return "aligned"
        _, out_t, pitch, half, _ = self.views["out_t"]
        steps = self.m // out_t.element.packed, out_t.strides[0], pitch, half
        return "aligned" if out_t.aligns(WIDEST_ACCESS // out_t.element.size, *steps) else "ragged"

    @property
    def reads_down_columns(self) -> bool:
        """Whether the inputs are themselves transposes."""
        x = self.views["x"].tensor
        if x.shape[-1] <= 1 or x.strides[-1] == 1 or len(self.modes) > 1 or self.m <= 1:
            return False
        return all(self.modes[0].strides[name] == 1 for name in INPUTS if name in self.views)

    def turned(self, *paired: str) -> "CastProblem":
        """The same work on the transposes of the inputs, for which these outputs change places with their `_t`."""
        counterparts = {name: f"{name}_t" for name in paired} | {f"{name}_t": name for name in paired}
        views = {}
        for name, view in self.views.items():
            if name in BY_ROW:
                shape = self.m, view.tensor.shape[-1]
                strides = self.modes[0].strides[name], view.tensor.strides[-1]
                step = -1 if name in INPUTS else 1
                view = view._replace(tensor=replace(view.tensor, shape=shape[::step], strides=strides[::step]))
            views[counterparts.get(name, name)] = view
        rows = Mode(self.n, {name: views[name].tensor.strides[0] for name in BY_ROW if name in views})
        return replace(self, views=views, m=self.n, n=self.m, modes=[rows], is_turned=True)


def row_modes(views: Mapping[str, View]) -> list[Mode]:
    """Folds x's leading axes into rows."""
    x = views["x"].tensor
    if x.size == 0:
        return [Mode(1, dict.fromkeys(BY_ROW, 0))]
    leading = x.shape[:-1]
    unfolded = Tensor.dense("s8", leading).strides
    matrices = {name: views[name].tensor for name in BY_ROW if name in views}
    strides = {
        name: tensor.strides[:-1] if tensor.shape[:-1] == leading else [step * tensor.strides[0] for step in unfolded]
        for name, tensor in matrices.items()
    }
    if len(modes := coalesce(leading, strides, keep_order=True)) > MOST_MODES:
        raise ArgumentError(f"x has more than {MOST_MODES} leading axes that do not merge; make it contiguous")
    return modes
