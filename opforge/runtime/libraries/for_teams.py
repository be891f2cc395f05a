"""A team as an operation's argument: memory that stays on its device, and calls that must not overlap."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from opforge.errors import ArgumentError
from opforge.generator.elements import ElementType
from opforge.runtime.libraries.base import Allocator, Array, Library
from opforge.runtime.peers import Seat


def _seat(team: Any) -> Seat:
    if team._seat is None:
        raise ArgumentError("team has the process_group transport, which runs no kernel of ours; call its methods")
    team._seat.peers.check()
    return team._seat


def _is_ordered_here(seat: Seat, stream: int) -> bool:
    # A local member's event could hold up another member's kernel, if their streams share a hardware queue.
    gpu: Any = seat.peers.device
    return not gpu.is_host and seat.layout is seat.peers.layout and not gpu.is_capturing(stream)


def _wait_for_last_call(team: Any, stream: int) -> None:
    seat = team._seat
    if seat.stream not in (None, stream) and _is_ordered_here(seat, stream):
        seat.finished.hold_back(stream)


def _note_call(team: Any, stream: int) -> None:
    seat = _seat(team)  # A call on host arrays has finished by now, so this raises its own fault.
    if _is_ordered_here(seat, stream):
        gpu: Any = seat.peers.device
        seat.finished = seat.finished.move(stream) if seat.finished else gpu.record(stream)
        seat.stream = stream


class Adapter(Library):
    address = "seat_of({x}).peers.address"
    shape = strides = "()"
    holdings = "{x}._seat.peers.heap.holdings({addresses})"
    scope: ClassVar[Mapping[str, Any]] = {"seat_of": _seat}
    before_launch = staticmethod(_wait_for_last_call)
    after_launch = staticmethod(_note_call)

    def traits(self, team: Any) -> Sequence[str]:
        return "{x}._seat.layout_text", "{x}._seat.peers.device"

    def describe(self, name: str, team: Any) -> Array:
        seat = _seat(team)
        device = seat.peers.device
        return Array(self, seat.layout, seat.peers.address, device.ordinal, home=device)

    def holding(self, team: Any, array: Array, addresses: Mapping[str, int]) -> Array:
        return array._replace(tensor=team._seat.peers.heap.locate(team._seat.layout, addresses))

    def allocator(self, name: str, element: ElementType) -> Allocator:
        raise TypeError("outputs are allocated beside an array")
