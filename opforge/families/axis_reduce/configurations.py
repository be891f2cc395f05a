"""The ways to run an axis reduction. Each can run any problem; they differ in speed and in the order of the sum."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

from tensor_layouts import Layout

from opforge.generator import TVTiler


@dataclass(frozen=True)
class Rows:
    """`lanes` threads share a row; each has `depth` runs of each of `rows` rows in flight."""

    form: ClassVar[str] = "rows"
    streaming: ClassVar[bool] = True
    vector: int
    lanes: int
    depth: int
    rows: int = 1
    chunked: bool = False
    """Each block takes one tile of a row, and a second pass merges them."""

    def __str__(self) -> str:
        return f"rows_l{self.lanes}_v{self.vector}_d{self.depth}_r{self.rows}{'_chunked' * self.chunked}"

    @property
    def tile_length(self) -> int:
        return self.lanes * self.vector * self.depth

    @property
    def can_split(self) -> bool:
        return self.chunked

    @property
    def threads(self) -> int:
        return self.lanes if self.lanes > 32 else 128

    @cached_property
    def tiler(self) -> TVTiler:
        groups, step = self.threads // self.lanes, self.lanes * self.vector
        columns = step * self.depth
        layout = Layout(
            ((self.lanes, groups), (self.vector, self.depth, self.rows)),
            ((self.vector, columns), (1, step, groups * columns)),
        )
        return TVTiler(layout, (columns, groups * self.rows))


@dataclass(frozen=True)
class Columns:
    """`across` threads take a run of outputs each; the rest of the block goes down, `depth` inputs in flight."""

    form: ClassVar[str] = "columns"
    threads: ClassVar[int] = 256
    can_split: ClassVar[bool] = True
    vector: int
    across: int
    depth: int = 8
    streaming: bool = True

    def __str__(self) -> str:
        return f"columns_a{self.across}_v{self.vector}_d{self.depth}{'' if self.streaming else '_normal'}"

    @property
    def down(self) -> int:
        return self.threads // self.across

    @cached_property
    def tiler(self) -> TVTiler:
        columns = self.across * self.vector
        layout = Layout(
            ((self.across, self.down), (self.vector, self.depth)), ((self.vector, columns), (1, self.down * columns))
        )
        return TVTiler(layout, (columns, self.down * self.depth))


Configuration = Rows | Columns


@cache
def configurations(element_bytes: int) -> tuple[Configuration, ...]:
    vector = 16 // element_bytes
    short = ((1, 1, 1), (1, 1, 4), (2, 1, 1), (2, 1, 4), (2, 2, 1), (4, 2, 1), (8, 2, 1))
    single = ((1, 8, 1), (1, 8, 2), *((lanes, 16, 1) for lanes in (1, 2, 4, 8, 16, 32)))
    return (
        *(Rows(vector, *shape) for shape in short),
        *(Rows(vector, lanes, 4) for lanes in (8, 16, 32, 64, 128, 256, 512)),
        Rows(vector, 256, 8, chunked=True),
        *(Rows(1, *shape) for shape in single),
        *(Rows(1, lanes, 32) for lanes in (32, 64, 128, 256, 512)),
        *(Columns(vector, across) for across in (1, 2, 4, 8, 32, 256)),
        Columns(vector, 256, 4),
        Columns(vector, 256, streaming=False),
        *(Columns(1, across, 16) for across in (4, 8, 32, 256)),
        Columns(1, 256, 8),
        *(Rows(1, 1, 4, rows) for rows in (1, 4)),
    )
