"""A call's arrays in the team's heap, which must be at the same place on every rank."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from opforge.errors import ArgumentError
from opforge.families.modes import padded
from opforge.generator import Launch, Tensor
from opforge.generator.elements import ElementType
from opforge.generator.team import MOST_RANKS, TeamMemory

HOLDINGS = ("none", "x", "both")
"""The profiler's names for the arrays that are there: none, the input, or the input and out."""


def example_team(ranks: int, heap: str, input_name: str = "x") -> TeamMemory:
    return TeamMemory.local(ranks).as_if_holding((input_name, "out")[: HOLDINGS.index(heap)])


def offsets_in_heap(team: TeamMemory, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Of those that lie there. A kernel compares them between ranks; what one process can see is refused here."""
    offsets = {}
    for name, place in team.places:
        tensor = tensors.get(name)
        if tensor is None or tensor.size == 0:
            continue
        if team.rank is not None and place.rank != team.rank:
            raise ArgumentError(f"{name} lies in the heap of rank {place.rank}, and this is rank {team.rank}")
        if team.rank is None and (place.rank != 0 or not _steps_from_heap_to_heap(tensor, team)):
            raise ArgumentError(
                f"{name} is at different places in the ranks' heaps; keep the first axis that team.empty gave it"
            )
        offsets[name] = place.offset
    return offsets


def _steps_from_heap_to_heap(tensor: Tensor, team: TeamMemory) -> bool:
    is_example = not team.heap_offsets
    return is_example or tensor.strides[0] * tensor.element.size == team.heap_offsets[1]


def with_places(action: str, offsets: Mapping[str, int], in_place: Collection[str] = ()) -> str:
    """What ranks compare. The arrays that can be touched `in_place` decide the kernel, so they count too."""
    for name in sorted(offsets):
        layout = "dense " if name in in_place else ""
        action += f" with {layout}{name} at byte {offsets[name]:,} of the heap,"
    return action


def twins(team: TeamMemory, element: ElementType, pitch: int) -> list[int]:
    """The elements from the array that a kernel is given to each rank's. In a local team, they are `pitch` apart."""
    if team.rank is None:
        return padded([rank * pitch for rank in range(team.ranks)], MOST_RANKS)
    return padded([offset // element.size for offset in team.heap_offsets], MOST_RANKS)


def reaching_twins(launch: Launch, team: TeamMemory, names: Sequence[str]) -> Launch:
    """A local team's arrays hold every rank's part already."""
    return launch if team.rank is None else replace(launch, twins=dict.fromkeys(names, team.heap_offsets))
