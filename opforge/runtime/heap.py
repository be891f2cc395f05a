"""A team's heap: memory at the same place on every rank, which `team.empty` shares out."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from opforge.errors import ArgumentError, TooLargeError
from opforge.generator.team import Place, TeamMemory
from opforge.runtime.device import Buffer
from opforge.runtime.locks import freed_on_fork

ALIGNMENT = 256

# Freeing GPU memory would break a graph capture, and the garbage collector may run during one. So memory that a team
# did not free when it was closed waits here until another team is made.
abandoned: list[Sequence[Buffer]] = []


@dataclass(frozen=True)
class Mapped:
    """The heaps, as this process sees them."""

    memory: Buffer
    starts: Mapping[int, int]
    """The address of each, by rank. A transport that shares no memory has only its own."""
    ordinal: int | None

    @cached_property
    def distances(self) -> tuple[tuple[int, int], ...]:
        """Each rank, and the bytes from the first heap to its own."""
        first = next(iter(self.starts.values()))
        return tuple((rank, start - first) for rank, start in self.starts.items())


class Holdings(NamedTuple):
    places: tuple[Place | None, ...]
    distances: tuple[tuple[int, int], ...]


@dataclass(eq=False)
class Block:
    """Bytes that are taken for as long as this object lasts."""

    mapped: Mapped
    rank: int | None
    """None if it is taken on all the ranks of a local team."""
    start: int
    end: int

    @property
    def address(self) -> int:
        return self.mapped.starts[self.rank or 0] + self.start


def _alone(said: Any) -> list[Any]:
    return [said]


class Heap:
    """It takes no memory until the first block is asked for, and then calls `map_memory` with `nbytes`.

    `roll_call` passes a value to the team's other processes, and gives each one's.
    """

    def __init__(
        self, nbytes: int, map_memory: Callable[[int], Mapped], roll_call: Callable[[Any], list[Any]] = _alone
    ) -> None:
        self.nbytes = nbytes
        self._map_memory = map_memory
        self._roll_call = roll_call
        self._mapped: Mapped | None = None
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._lock = freed_on_fork(threading.Lock())

    def take(self, nbytes: int, rank: int | None, purpose: str) -> Block:
        """The first place with room on every rank. The processes must all come, with the same `purpose`."""
        with self._lock:
            require_same_call(self._roll_call(purpose))
            own = [(block.start, block.end) for block in self._blocks if rank is None or block.rank in (None, rank)]
            # Garbage collectors run at different times, so one process may still hold what another has let go.
            taken = [(start, end) for spans in self._roll_call(own) for start, end in spans]
            padded = max(nbytes + -nbytes % ALIGNMENT, ALIGNMENT)
            gaps = _gaps(taken, self.nbytes)
            start = next((start for start, end in gaps if end - start >= padded), None)
            if start is None:
                largest = max(end - start for start, end in gaps)
                raise TooLargeError(
                    f"the team's heap has no room for {nbytes:,} bytes on each rank: of its {self.nbytes:,}, the "
                    f"largest free stretch is {largest:,}; let go of arrays, or make the team with more heap_bytes"
                )
            block = Block(self._mapped or self._map(), rank, start, start + padded)
            self._blocks.add(block)
            return block

    def holdings(self, *addresses: int) -> Holdings | None:
        """All that a plan may know of the heaps; or None if no address is in one, whether or not there is one yet."""
        mapped = self._mapped
        if mapped is None:
            return None
        places = tuple(self._place(mapped, address) for address in addresses)
        return Holdings(places, mapped.distances) if any(places) else None

    def locate(self, layout: TeamMemory, addresses: Mapping[str, int]) -> TeamMemory:
        """The team, for a call whose arrays have these addresses."""
        holdings = self.holdings(*addresses.values())
        if holdings is None:
            return layout
        distances = dict(holdings.distances)
        offsets = tuple(distance - distances[layout.rank or 0] for distance in distances.values())
        found = tuple((name, place) for name, place in zip(addresses, holdings.places, strict=True) if place)
        return replace(layout, places=found, heap_offsets=offsets)

    def close(self) -> None:
        """Arrays that outlive their team keep the memory."""
        if self._mapped and not self._blocks:
            self._abandon.detach()
        self._mapped = None

    def _map(self) -> Mapped:
        mapped = self._mapped = self._map_memory(self.nbytes)
        self._abandon = weakref.finalize(mapped, _abandon, mapped.memory, mapped.ordinal)
        return mapped

    def _place(self, mapped: Mapped, address: int) -> Place | None:
        for rank, start in mapped.starts.items():
            if start <= address < start + self.nbytes:
                return Place(rank, address - start)
        return None


def no_heap(nbytes: int, cause: object) -> TooLargeError:
    return TooLargeError(f"the team's heap_bytes of {nbytes:,} a rank cannot be had: {cause}")


def require_same_call(calls: Sequence[str]) -> None:
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise ArgumentError(f"ranks 0 and {rank} disagree on the call: {calls[0]}, and {call}")


def _gaps(taken: Iterable[tuple[int, int]], nbytes: int) -> list[tuple[int, int]]:
    """Between spans that may overlap, lowest first."""
    gaps, free_from = [], 0
    for start, end in sorted(taken):
        if start > free_from:
            gaps.append((free_from, start))
        free_from = max(free_from, end)
    return [*gaps, (free_from, nbytes)]


def _abandon(memory: Buffer, ordinal: int | None) -> None:
    if ordinal is not None:
        abandoned.append([memory])
