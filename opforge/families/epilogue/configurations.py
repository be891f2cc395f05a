"""The ways to share out rows. They never differ in the result."""

from dataclasses import dataclass
from functools import cache, cached_property

from tensor_layouts import Layout

from opforge.families.stages.twin import GROUP, TILE
from opforge.generator import TVTiler

_FEWEST_THREADS = 128


@dataclass(frozen=True)
class Tiling:
    """`lanes` threads of each of `blocks` blocks share a tile of a row, and each holds `groups` groups of it."""

    lanes: int
    groups: int
    blocks: int = 1
    """More than one are a cluster."""
    owns_row: bool = True
    """If not, no stage needs the whole row, and its tiles go to different blocks."""
    loops: bool = False
    """It goes over a row a tile at a time, and so may take any."""
    most_registers: int = 255
    """For the stages of one thread, where the kernel around them must leave room for more."""

    def __str__(self) -> str:
        cluster = f"_c{self.blocks}" if self.blocks > 1 else ""
        return f"{'row' if self.owns_row else 'tile'}_t{self.lanes}_g{self.groups}{cluster}{'_loop' * self.loops}"

    @property
    def columns(self) -> int:
        return self.lanes * self.blocks * self.groups * GROUP

    @property
    def is_snug(self) -> bool:
        return (self.lanes, self.groups) in _SNUG

    @property
    def threads(self) -> int:
        return _FEWEST_THREADS if self.lanes <= 32 and self.blocks == 1 else self.lanes

    @property
    def rows_per_block(self) -> int:
        return self.threads // self.lanes

    @property
    def shared_floats(self) -> int:
        """For each statistic: a float for each thread, and one for each lane of each block."""
        return 0 if self.rows_per_block > 1 else self.lanes + 32 * self.blocks

    @cached_property
    def tiler(self) -> TVTiler:
        threads = self.lanes * self.blocks
        return TVTiler(Layout((threads, (GROUP, self.groups)), (GROUP, (1, threads * GROUP))), self.columns)


_IN_A_WARP = ((1, 1), (2, 1), (4, 1), (8, 1), (8, 2), (16, 1), (16, 2), (32, 1), (32, 2), (32, 4))
_IN_A_BLOCK = tuple((lanes, groups) for lanes in (64, 128, 256, 512) for groups in (1, 2, 4))
_LONGEST = (512, TILE // 512 // GROUP)
_WIDEST = ((1024, 1), (1024, 2), (256, 8), _LONGEST)
# A gate's arithmetic hides behind the loads of other rows, so a multiprocessor should hold as many as can fit.
_SNUG = ((256, 5), (256, 6), (256, 7), (512, 5))
_CLUSTERS = ((64, 1, 8), (128, 1, 8), (256, 1, 8), (256, 2, 8), (128, 1, 4), (256, 1, 4))
_TILES = ((1, 1), (4, 1), (16, 1), (16, 2), (32, 1), (32, 2), (64, 1), (128, 1), (128, 2))


@cache
def configurations(owns_row: bool, fewest_lanes: int, is_gated: bool) -> tuple[Tiling, ...]:
    if owns_row:
        listed = [Tiling(*shape) for shape in (*_IN_A_WARP, *_IN_A_BLOCK, *_WIDEST, *_SNUG * is_gated)]
        listed += [Tiling(*shape) for shape in _CLUSTERS]
        listed.append(Tiling(*_LONGEST, loops=True))
    else:
        listed = [Tiling(*shape, owns_row=False) for shape in _TILES]
    return tuple(tiling for tiling in listed if tiling.lanes >= fewest_lanes)
