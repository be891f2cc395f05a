"""A checked call: one rank's epilogue, and where each rank's arrays lie."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opforge.families.collective.base import CollectiveProblem, one_rank
from opforge.families.collective.heap import offsets_in_heap, with_places
from opforge.families.epilogue.definition import Epilogue
from opforge.families.epilogue.problem import EpilogueProblem
from opforge.families.stages.allreduce import AllReduce
from opforge.families.stages.twin import GROUP
from opforge.generator import Tensor
from opforge.generator.elements import ElementType
from opforge.generator.team import TeamMemory


@dataclass(frozen=True)
class RowsProblem(CollectiveProblem):
    own: EpilogueProblem
    halves: int
    sent: ElementType
    """The type that crosses ranks."""
    is_in_heap: bool
    """Whether the other ranks can read x where it lies."""


def make_problem(
    name: str, epilogue: Epilogue, allreduce: AllReduce, team: TeamMemory, given: Mapping[str, Any]
) -> RowsProblem:
    by_rank = [*allreduce.arrays, *epilogue.outputs, *["residual"] * _has_residual_by_rank(given)]
    pitches: dict[str, int] = {}
    shares = _shares(by_rank, given, team, pitches)
    own = epilogue.make_problem(**{**given, **shares})
    tensors = {array: given[array] if isinstance(given[array], Tensor) else own.tensors[array] for array in own.tensors}
    left_out = [array for array in own.tensors if not isinstance(given[array], Tensor)]
    if team.rank is None and left_out:
        # Checked again, since the distance between ranks may leave an output less aligned than one rank's would be.
        tensors |= {array: stacked(tensors[array], team.ranks) for array in left_out}
        shares |= _shares(left_out, tensors, team, pitches)
        own = epilogue.make_problem(**{**given, **shares})
    sent = allreduce.sent(own.rows)
    offsets = offsets_in_heap(team, {"x": given["x"]})
    is_sent_as_it_is = sent is allreduce.input and not allreduce.changes_x(own.rows)
    is_in_heap = bool(offsets) and is_sent_as_it_is and _is_in_whole_groups(shares["x"], own.rows.width)
    action = with_places(f"{name}, sending {sent},", offsets, ["x"] if is_in_heap else [])
    halves = epilogue.formula.halves
    return RowsProblem(tensors | {"team": team}, team, action, own.rows.shape, pitches, own, halves, sent, is_in_heap)


def _is_in_whole_groups(x: Tensor, width: int) -> bool:
    return x.is_dense and x.aligns(GROUP, width)


def _has_residual_by_rank(given: Mapping[str, Any]) -> bool:
    """Whether it has more axes than one rank's rows, in a local team."""
    if given.get("residual") is None:
        return False
    with_ranks = given["x"] if given["index"] is None else given["index"]
    return len(given["residual"].shape) >= len(with_ranks.shape) - (given["axis"] is not None)


def _shares(
    names: Sequence[str], arrays: Mapping[str, Any], team: TeamMemory, pitches: dict[str, int]
) -> dict[str, Any]:
    return {name: one_rank(name, arrays[name], team, pitches) for name in names if name in arrays}


def stacked(tensor: Tensor, ranks: int) -> Tensor:
    """One for each rank, with the strides that it has, which for scales may be those that a GEMM takes."""
    pitch = max(extent * abs(stride) for extent, stride in zip(tensor.shape, tensor.strides, strict=True))
    return Tensor(tensor.element, (ranks, *tensor.shape), (pitch, *tensor.strides), tensor.alignment)
