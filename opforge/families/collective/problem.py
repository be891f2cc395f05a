"""Checks the call of an all-reduce, a reduce or an all-gather."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from numbers import Integral
from typing import Any

from opforge.errors import ArgumentError
from opforge.families.collective.base import CollectiveProblem, on_every_rank, one_rank
from opforge.families.collective.heap import offsets_in_heap, with_places
from opforge.families.modes import MOST_MODES
from opforge.generator import Input, Operands, Option, Output, Tensor
from opforge.generator.elements import ElementType
from opforge.generator.operands import TeamOperand, Unused
from opforge.generator.team import TeamMemory
from opforge.generator.tensor import WIDEST_ACCESS, Mode, coalesce, expect_shape


@dataclass(frozen=True)
class PlainProblem(CollectiveProblem):
    x: Tensor
    tile: Tensor
    """One rank's x, and the part of its out that has the same shape."""
    tile_offsets: tuple[int, ...]
    """Where in out each rank's tile is gathered."""
    root: int
    """Or -1."""
    in_heap: Mapping[str, int]
    """The offsets of the arrays that the other ranks may touch in place: x, and with it an all-reduce's out."""

    def modes(self, name: str) -> list[Mode]:
        return coalesce(self.x.shape, {name: (self.x if name == "x" else self.tile).strides}, keep_order=True)

    def packs(self, name: str) -> bool:
        tensor, offsets = (self.x, ()) if name == "x" else (self.tile, self.tile_offsets)
        inner, *outer = self.modes(name)
        steps = (inner.extent, *offsets, *(mode.strides[name] for mode in outer))
        return inner.strides[name] == 1 and tensor.aligns(WIDEST_ACCESS // tensor.element.size, *steps)

    def is_dense(self, name: str) -> bool:
        return self.packs(name) and len(self.modes(name)) == 1


def operands(pattern: str, element: ElementType) -> Operands:
    return Operands(
        Input("x", element, per_rank=True),
        TeamOperand(),
        Option("root", None)
        if pattern == "reduce"
        else Unused("root", f"root goes with a reduce, and this is an {pattern}"),
        Output("out", element, may_be=None if pattern == "allgather" else "x"),
    )


def make_problem(
    name: str, pattern: str, x: Tensor, team: TeamMemory, out: Tensor | None, root: Any = None
) -> PlainProblem:
    element, pitches = x.element, {"out_pitch": 0}
    own = one_rank("x", x, team, pitches)
    root = _root(root, team.ranks) if pattern == "reduce" else -1
    gathered = (team.ranks * prod(own.shape[:1]), *own.shape[1:])
    default = Tensor.dense(element, gathered if pattern == "allgather" else own.shape)
    if pattern == "reduce":
        tile = out or default
        # A rank that receives nothing, and brought no out, gets an empty one.
        out = tile if out or team.rank in (None, root) else Tensor.dense(element, (0,))
    else:
        out = out or on_every_rank(default, team)
        tile = one_rank("out", out, team, pitches)
    if pattern == "allgather":
        tile, offsets = _tiles(own, tile, team.ranks)
    else:
        tile, offsets = expect_shape("out", tile, own.shape), ()
    action = f"{name} to root {root}" if pattern == "reduce" else name
    tensors = {"x": x, "out": out, "team": team}
    problem = PlainProblem(tensors, team, action, own.shape, pitches, own, tile, offsets, root, {})
    for argument in ("x", "out"):
        if len(problem.modes(argument)) > MOST_MODES:
            raise ArgumentError(f"{argument} has more than {MOST_MODES} axes that do not merge; make it contiguous")
    return _with_heap(problem, ("x", "out") if pattern == "allreduce" else ("x",))


def _with_heap(problem: PlainProblem, names: tuple[str, ...]) -> PlainProblem:
    offsets = offsets_in_heap(problem.team, {name: problem.tensors[name] for name in names})
    dense = {name: offset for name, offset in offsets.items() if problem.is_dense(name)}
    return replace(problem, action=with_places(problem.action, offsets, dense), in_heap=dense if "x" in dense else {})


def _root(root: Any, ranks: int) -> int:
    if root is not None and (not isinstance(root, Integral) or isinstance(root, bool) or not 0 <= int(root) < ranks):
        raise ArgumentError(f"root is {root!r}; the team has ranks 0 to {ranks - 1}")
    return int(root or 0)


def _tiles(x: Tensor, out: Tensor, ranks: int) -> tuple[Tensor, tuple[int, ...]]:
    """The first of the tiles that fill `out`, and each one's offset: along its most contiguous axis first."""
    if out.shape == (ranks, *x.shape):
        return Tensor(x.element, x.shape, out.strides[1:], out.alignment), tuple(
            r * out.strides[0] for r in range(ranks)
        )
    if len(out.shape) == len(x.shape):
        tile = Tensor(x.element, x.shape, out.strides, out.alignment)
        if x.size == out.size == 0:
            return tile, (0,) * ranks
        if out.size == ranks * x.size and not any(whole % part for whole, part in zip(out.shape, x.shape, strict=True)):
            axes = sorted(range(len(x.shape)), key=lambda axis: -abs(out.strides[axis]))
            tile_strides = {a: x.shape[a] * out.strides[a] for a in axes}
            starts = [[place * tile_strides[a] for place in range(out.shape[a] // x.shape[a])] for a in axes]
            return tile, tuple(map(sum, product(*starts)))
    raise ArgumentError(f"out has shape {out.shape}; it must hold exactly {ranks} tiles of shape {x.shape}")
