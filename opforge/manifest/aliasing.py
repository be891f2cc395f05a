"""Which of a call's arrays may be written, and which may share memory."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from opforge.errors import ArgumentError
from opforge.manifest.call import Call
from opforge.runtime.device import Operand
from opforge.runtime.overlap import overlaps_itself, share_memory

InPlace = Sequence[tuple[str, str]]


def require_writable(call: Call, operands: Sequence[Operand]) -> None:
    arrays = call.arrays
    for name, tensor, written in operands:
        if written and not arrays[name].writable:
            raise ArgumentError(f"{name} is read-only; pass a writable array, or leave it out")
        if written and overlaps_itself(tensor):
            raise ArgumentError(
                f"{name} has strides {tensor.strides}, so its elements overlap; each needs its own place"
            )


def pairs_to_keep_apart(operands: Sequence[Operand]) -> Iterator[tuple[Operand, Operand]]:
    """The first of each pair is written."""
    for first, second in combinations(operands, 2):
        if (first.written or second.written) and first.tensor.size and second.tensor.size:
            yield (first, second) if first.written else (second, first)


def may_coincide(in_place: InPlace, first: Operand, second: Operand) -> bool:
    """Whether the two may be one and the same array."""
    return _is_in_place(in_place, first, second) and first.tensor == second.tensor


def require_apart(in_place: InPlace, first: Operand, first_address: int, second: Operand, second_address: int) -> None:
    if first_address == second_address and may_coincide(in_place, first, second):
        return
    if not share_memory(first.tensor, first_address, second.tensor, second_address):
        return
    if _is_in_place(in_place, first, second):
        raise ArgumentError(f"{first.name} overlaps {second.name}; they must be the very same array, or apart")
    raise ArgumentError(f"{first.name} overlaps {second.name}; give {first.name} memory of its own")


def check_without_running(call: Call) -> Any:
    """Raises what the call would, and gives its problem; for one that something other than a kernel will carry out."""
    call.launch_options()
    problem = call.problem()
    call.require_one_device()
    arrays = call.arrays
    operands = [Operand(name, array.tensor, call.definition.writes(name)) for name, array in arrays.items()]
    require_writable(call, operands)
    in_place = call.definition.in_place_for(problem)
    for first, second in pairs_to_keep_apart(operands):
        require_apart(in_place, first, arrays[first.name].address, second, arrays[second.name].address)
    return problem


def _is_in_place(in_place: InPlace, first: Operand, second: Operand) -> bool:
    return {first.name, second.name} in map(set, in_place)
