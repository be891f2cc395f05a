"""A team's memory on a device: setting it up, and reading what went wrong there."""

import ctypes
import struct
import weakref
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from opforge.errors import ArgumentError, DeviceError, TooLargeError
from opforge.generator.team import BUFFER_OFFSET, HEAP_BYTES, INBOX_BYTES, MOST_GROUPS, MOST_RANKS, TeamMemory
from opforge.runtime.device import Buffer, Device
from opforge.runtime.heap import Heap, Mapped, abandoned, no_heap

DISAGREEMENT = (
    "ranks {about} and {finder} disagree on the call: its operation, shape, type, root or configuration, "
    "or its arrays' places in the heap of team.empty"
)
# In the order of Team::Fault.
_FAULTS = (
    (DeviceError, "rank {about} did not come within the timeout of {timeout:g} s, as rank {finder} found"),
    (ArgumentError, DISAGREEMENT),
    (ArgumentError, f"a kernel of rank {{finder}} has more than {MOST_GROUPS} calling groups"),
    (ArgumentError, "a kernel of rank {finder} named a root that is out of range"),
    (ArgumentError, "a kernel of rank {finder} passed a tile that is not in the team's buffer"),
    (ArgumentError, "a kernel of rank {finder} passed a dst that overlaps src"),
    (ArgumentError, "a kernel of rank {finder} passed a dst with no room for every rank's tile"),
)


class Peers:
    """The parts of a team that this process owns, zeroed and pointed at one another."""

    def __init__(self, device: Device, memory: Buffer, layout: TeamMemory, timeout: float, heap: Heap) -> None:
        self.device, self.layout, self.timeout, self.address = device, layout, timeout, memory.address
        self.heap = heap
        report = device.allocate_on_host(4)
        self._held = [memory, report]
        abandoned.clear()
        if not device.is_host:
            weakref.finalize(self, abandoned.append, self._held)
        self._fault = ctypes.c_uint32.from_address(report.address)
        self._fault.value, self._has_raised = 0, False
        members = [self.address + offset for offset in layout.offsets]
        table = members + [0] * (MOST_RANKS - layout.ranks)
        for rank in range(layout.ranks) if layout.rank is None else [layout.rank]:
            fields = int(timeout * 1e9), report.address, layout.buffer_bytes, rank, layout.ranks
            header = ctypes.create_string_buffer(struct.pack(f"{MOST_RANKS}Q3Q2i", *table, *fields))
            device.fill(members[rank], 0, BUFFER_OFFSET)
            device.fill(members[rank] + layout.inboxes_offset, 0, 2 * INBOX_BYTES)
            device.copy(members[rank], ctypes.addressof(header), len(header) - 1)

    @staticmethod
    def local(device: Device, layout: TeamMemory, timeout: float, heap_bytes: int = HEAP_BYTES) -> "Peers":
        heap = Heap(heap_bytes, partial(_map_local_heaps, device, layout.ranks))
        return Peers(device, device.allocate(layout.nbytes), layout, timeout, heap)

    def check(self) -> None:
        """Raises what any finished kernel has reported. It does not wait."""
        if not self._held:
            raise ArgumentError("the team is closed")
        if fault := self._fault.value:
            self._has_raised = True
            error, text = _FAULTS[(fault >> 16) - 1]
            cause = text.format(about=fault & 255, finder=fault >> 8 & 255, timeout=self.timeout)
            raise error(f"the team has failed: {cause}; make a new one")

    def close(self) -> None:
        if self._held:
            try:
                self.device.synchronize()
                if not self._has_raised:
                    self.check()
            finally:
                self._held.clear()
                self.heap.close()


def _map_local_heaps(device: Device, ranks: int, nbytes: int) -> Mapped:
    try:
        memory = device.allocate(ranks * nbytes)
    except TooLargeError as error:
        raise no_heap(nbytes, error) from None
    return Mapped(memory, {rank: memory.address + rank * nbytes for rank in range(ranks)}, device.ordinal)


@dataclass(eq=False)
class Seat:
    """Where calls come from: one rank, or all those of a local team at once."""

    peers: Peers
    layout: TeamMemory
    stream: int | None = None
    finished: Any = None
    """The stream of the latest call, and an event after it."""

    @cached_property
    def layout_text(self) -> str:
        """Quicker to compare than the layout."""
        return repr(self.layout)

    def member(self, rank: int) -> "Seat":
        return Seat(self.peers, replace(self.layout, rank=rank))
