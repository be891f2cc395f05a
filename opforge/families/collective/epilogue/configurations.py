"""The ways to run a team's epilogue: how a row is shared out, and how ranks meet. They never differ in the result."""

from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar

from opforge.families.epilogue.configurations import Tiling
from opforge.families.stages.twin import GROUP, TILE

# A multiprocessor must hold 512 threads, of 128 registers each. The exchange takes the rest of those.
_STAGE_REGISTERS = 104
# A looping block holds a whole tile's sums. Only with this few threads, alone on a multiprocessor, does none spill.
_LOOPING = Tiling(256, TILE // 256 // GROUP, loops=True, most_registers=200)


@dataclass(frozen=True)
class RowExchange:
    barriers: ClassVar[int] = 1
    eager: bool
    two_shot: bool
    tiling: Tiling
    crew: int = 1
    """For cards with no clusters: the blocks that share a row's letters, and hand the sums on to one."""
    repeats: bool = False
    """A row is exchanged again for each pass over it, so that it need not fit in the buffer."""

    def __str__(self) -> str:
        pattern = f"{'two' if self.two_shot else 'one'}_shot_{'eager' if self.eager else 'block'}"
        return f"{pattern}_{self.tiling}{f'_x{self.crew}' * (self.crew > 1)}{'_again' * self.repeats}"

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def reads_heap(self) -> bool:
        """Whether it can read the ranks' x in place. Roots have read a row before any rank may overwrite it."""
        return self.two_shot and not self.eager and not self.repeats

    @property
    def blocks_for_a_run(self) -> int:
        return self.crew * self.tiling.blocks

    @property
    def roll_call_blocks(self) -> int:
        """One calls the roll, but a grid has only whole clusters."""
        return self.tiling.blocks if self.eager else 0


# For each pattern, as (eager, two_shot): lanes and groups.
_ROWS = {
    (True, False): ((128, 1), (512, 1)),
    (True, True): ((128, 1), (256, 1), (256, 2), (512, 2)),
    (False, False): ((128, 1), (256, 2)),
    (False, True): ((32, 1), (128, 2), (256, 2), (128, 4), (512, 2), (256, 4), (512, 4)),
}
_TILES = {
    (True, False): ((64, 1),),
    (True, True): ((64, 1),),
    (False, False): ((256, 1),),
    (False, True): ((32, 1), (128, 2), (256, 2)),
}
# Eager, as lanes, groups and blocks.
_CLUSTERS = ((64, 1, 8), (128, 1, 8))
# Eager, as two_shot, lanes, groups and blocks.
_CREWS = ((False, 256, 2, 4), (True, 256, 2, 4), (True, 512, 2, 2), (True, 512, 2, 4))


@cache
def configurations(owns_row: bool, halves: int) -> tuple[RowExchange, ...]:
    tiling = partial(Tiling, owns_row=owns_row, most_registers=_STAGE_REGISTERS)
    shapes = _ROWS if owns_row else _TILES
    listed = [RowExchange(*pattern, tiling(*shape)) for pattern in shapes for shape in shapes[pattern]]
    if owns_row:
        listed += [RowExchange(True, two_shot, tiling(lanes, groups), crew) for two_shot, lanes, groups, crew in _CREWS]
        listed += [RowExchange(True, two_shot, tiling(*shape)) for two_shot in (False, True) for shape in _CLUSTERS]
        listed += [RowExchange(False, True, _LOOPING, repeats=again) for again in (False, True)]
    # An eager thread holds all of its letters in registers at once.
    return tuple(each for each in listed if not each.eager or each.tiling.groups * halves <= 2)
