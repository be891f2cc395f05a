"""What a family knows of a team. The layout of its memory is that of `Team` in templates/common/team.cuh."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.generator.elements import element_type
from opforge.generator.tensor import Tensor

MOST_RANKS, MOST_GROUPS, BUFFER_OFFSET = 8, 4096, 1 << 20
BUFFER_BYTES, HEAP_BYTES = 8 << 20, 256 << 20
# After the buffer come two inboxes, for the eager one-shot and two-shot configurations.
INBOX_BYTES = 1 << 20


def member_bytes(buffer_bytes: int) -> int:
    return BUFFER_OFFSET + buffer_bytes + 2 * INBOX_BYTES


class Place(NamedTuple):
    """Of an array's first element: whose heap, and how many bytes into it."""

    rank: int
    offset: int


@dataclass(frozen=True)
class TeamMemory(Tensor):
    """A team as an argument. As a tensor it is the memory that this process owns."""

    offsets: tuple[int, ...] = ()
    """From that memory to each rank's part, in bytes."""
    rank: int | None = None
    """None for all the ranks of a local team at once, whose arrays have a leading axis of ranks."""
    buffer_bytes: int = BUFFER_BYTES
    sharers: int = 1
    """The most ranks on one GPU."""
    places: tuple[tuple[str, Place], ...] = ()
    """The call's arrays that lie in a heap, by name."""
    heap_offsets: tuple[int, ...] = ()
    """From this rank's heap, or rank 0's, to each rank's, in bytes. A call with no array there has none."""

    @staticmethod
    def of(nbytes: int, offsets: tuple[int, ...], rank: int | None, buffer_bytes: int, sharers: int) -> "TeamMemory":
        return TeamMemory(element_type("s8"), (nbytes,), (1,), 16, offsets, rank, buffer_bytes, sharers)

    @staticmethod
    def local(ranks: int, buffer_bytes: int = BUFFER_BYTES) -> "TeamMemory":
        if type(ranks) is not int or not 2 <= ranks <= MOST_RANKS:
            raise ArgumentError(f"ranks is {ranks!r}; a local team has 2 to {MOST_RANKS}")
        pitch = member_bytes(buffer_bytes)
        return TeamMemory.of(ranks * pitch, tuple(range(0, ranks * pitch, pitch)), None, buffer_bytes, ranks)

    def as_if_holding(self, names: Iterable[str]) -> "TeamMemory":
        """For examples. A local team's ranks can reach any array, so an ordinary one can stand for one in the heap."""
        places = tuple((name, Place(self.rank or 0, offset)) for offset, name in enumerate(names))
        return replace(self, places=places)

    @property
    def ranks(self) -> int:
        return len(self.offsets)

    @property
    def inboxes_offset(self) -> int:
        return BUFFER_OFFSET + self.buffer_bytes


def expect_team(value: object) -> TeamMemory:
    if not isinstance(value, TeamMemory):
        raise ArgumentTypeError(f"team is of type {type(value).__name__}; pass an opforge.Team")
    return value
