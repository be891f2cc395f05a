"""The ways to run a collective. They differ in who merges and in how ranks meet, never in the result."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Protocol

from tensor_layouts import Layout

from opforge.generator import TVTiler
from opforge.generator.team import INBOX_BYTES, MOST_GROUPS, TeamMemory
from opforge.generator.tensor import WIDEST_ACCESS


class Pattern(Protocol):
    """What the launch of any collective goes by."""

    @property
    def eager(self) -> bool: ...
    @property
    def two_shot(self) -> bool: ...
    @property
    def threads(self) -> int: ...
    @property
    def barriers(self) -> int: ...
    @property
    def roll_call_blocks(self) -> int: ...


@dataclass(frozen=True)
class WithBarriers:
    """Data goes through the buffers, and the threads of a `scope` meet their twins before and after."""

    eager: ClassVar[bool] = False
    roll_call_blocks: ClassVar[int] = 0
    threads: ClassVar[int] = 256
    slots: ClassVar[int] = 8
    block_bytes: ClassVar[int] = threads * slots * WIDEST_ACCESS
    scope: str
    two_shot: bool

    def __str__(self) -> str:
        return f"{'two' if self.two_shot else 'one'}_shot_{self.scope}"

    @property
    def barriers(self) -> int:
        """A warpgroup picks its barrier at run time, so the block is given all that a block can name."""
        return 16 if self.scope == "warpgroup" else 1

    @property
    def most_blocks_with_flags(self) -> int:
        groups = self.threads // {"thread": 1, "warp": 32, "warpgroup": 128, "block": self.threads}[self.scope]
        return MOST_GROUPS // groups

    def most_blocks(self, team: TeamMemory) -> int:
        return min(team.buffer_bytes // self.block_bytes, self.most_blocks_with_flags)


@dataclass(frozen=True)
class Eager:
    """Data goes straight to the receivers' inboxes, with tags that double its size so that it waits for no barrier."""

    eager: ClassVar[bool] = True
    roll_call_blocks: ClassVar[int] = 1
    threads: ClassVar[int] = 64
    barriers: ClassVar[int] = 1
    two_shot: bool

    def __str__(self) -> str:
        return f"{'two' if self.two_shot else 'one'}_shot_eager"

    def most_blocks(self, team: TeamMemory) -> int:
        """Two-shot roots share a shelf."""
        return shelves(team) * (team.ranks if self.two_shot else 1)


def shelves(team: TeamMemory) -> int:
    """In an inbox. A shelf has two sides, each with a letter for every sender and every thread of an eager block."""
    return INBOX_BYTES // (2 * team.ranks * Eager.threads * 2 * WIDEST_ACCESS)


Exchange = WithBarriers | Eager

_SCOPES = ("block", "warpgroup", "warp", "thread")
EXCHANGES: tuple[Exchange, ...] = (
    *(WithBarriers(scope, two_shot) for two_shot in (False, True) for scope in _SCOPES),
    *(Eager(two_shot) for two_shot in (False, True)),
)


@cache
def run_tiler(threads: int, vector: int) -> TVTiler:
    return TVTiler(Layout((threads, vector), (vector, 1)), threads * vector)
