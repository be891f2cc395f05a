"""The ways to run a cast-transpose. They differ in how threads share a tile, never in the result."""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import ClassVar

from tensor_layouts import Layout

from opforge.families.cast_transpose.formula import BLOCK, Formula
from opforge.generator import TVTiler
from opforge.generator.swizzle import conflict_free
from opforge.generator.tensor import WIDEST_ACCESS


@dataclass(frozen=True)
class Tiling:
    """A block takes `rows` x `columns`, and each thread `depth` adjacent rows of them, in packs of `vector`."""

    halo: ClassVar[int] = 0
    output_bytes: int
    rows: int
    columns: int
    vector: int
    depth: int
    streaming: bool = False

    def __str__(self) -> str:
        return f"tile_{self.rows}x{self.columns}_v{self.vector}_d{self.depth}{'_cs' * self.streaming}"

    @property
    def fetches_split_sectors(self) -> bool:
        return self.vector == 1

    @property
    def across(self) -> int:
        return min(self.columns // self.vector, 32)

    @property
    def width(self) -> int:
        """A thread's columns."""
        return self.columns // self.across

    @property
    def threads(self) -> int:
        return self.across * self.rows // self.depth

    @cached_property
    def tilers(self) -> dict[str, TVTiler]:
        rows, columns, vector, threads = self.rows, self.columns, self.vector, self.threads
        load = Layout(
            ((self.across, rows // self.depth), (vector, self.width // vector, self.depth)),
            ((vector, self.depth * columns), (1, self.across * vector, columns)),
        )

        def store(run: int) -> TVTiler:
            lanes = min(rows // run, 32)
            lines = threads // lanes
            values = (run, rows // (lanes * run), columns // lines), (1, lanes * run, lines * rows)
            return TVTiler(Layout(((lanes, lines), values[0]), ((run, rows), values[1])), (rows, columns))

        wide = WIDEST_ACCESS // self.output_bytes
        return {"load": TVTiler(load, (columns, rows)), "store": store(wide), "single_store": store(1)}

    @cached_property
    def swizzle(self) -> dict[int, int]:
        """Of the transposed tile, in runs of `depth` rows."""

        def written(thread: int) -> int:
            row, column = divmod(self.tilers["load"].layout_tv(thread, 0), self.columns)
            return (column * self.rows + row) // self.depth

        store = self.tilers["store"].layout_tv
        return conflict_free(self.depth * self.output_bytes, written, lambda thread: store(thread, 0) // self.depth)

    def column_table(self, threads: int) -> int:
        """The floats in one of the template's ColumnTables."""
        return self.width * (-(-threads // 32) * 32 + 32 // self.vector)

    @property
    def vector_partials(self) -> int:
        """The floats of row and column maxima, whose room the transposed tile then takes over."""
        return max(self.column_table(self.threads) + self.across * (self.rows + 4), self.rows * self.columns // 4)

    def shared_bytes(self, formula: Formula) -> int:
        if formula.block == "vector":
            return 4 * (self.vector_partials + self.rows + self.column_table(self.across))
        floats = 32 + formula.dbias * self.column_table(self.threads)
        return self.rows * self.columns * self.output_bytes + 4 * floats


@dataclass(frozen=True)
class Overlapping:
    """A block writes about `rows` x `columns`, in whole sectors, and for that casts a halo of a sector's length too."""

    halo: ClassVar[int] = 32
    vector: ClassVar[int] = 8
    fetches_split_sectors: ClassVar[bool] = False
    columns: ClassVar[int] = 192
    threads: ClassVar[int] = 256
    rows: ClassVar[int] = 64

    def __str__(self) -> str:
        return f"overlapping_{self.rows}x{self.columns}"

    @cached_property
    def tilers(self) -> dict[str, TVTiler]:
        """A warp takes a row, with room for the halo and for any misalignment."""
        width, warps = 32 * self.vector, self.threads // 32
        depth = (self.halo + self.rows) // warps
        load = Layout(((32, warps), (self.vector, depth)), ((self.vector, width), (1, warps * width)))
        return {"load": TVTiler(load, (width, depth * warps))}

    @property
    def staged_bytes(self) -> int:
        width, height = self.tilers["load"].shape
        return (width + 2 * self.vector) * height

    def shared_bytes(self, formula: Formula) -> int:
        return self.staged_bytes + 4 * 32


Configuration = Tiling | Overlapping


def configurations(formula: Formula) -> tuple[Configuration, ...]:
    tilings = _tilings(WIDEST_ACCESS // formula.input.size, formula.output.size, bool(formula.block), formula.gated)
    # Anything more than a cast would be too dear to do twice, or needs the whole of the neighbouring tile. From f32 it
    # measured no quicker.
    only_casts = (formula.input.size, formula.output.size) == (2, 1) and not (
        formula.block or formula.activation or formula.dbias
    )
    return (*tilings, Overlapping()) if only_casts else tilings


@cache
def _tilings(vector: int, output_bytes: int, blockwise: bool, gated: bool) -> tuple[Tiling, ...]:
    tiling, deep = partial(Tiling, output_bytes), min(8, WIDEST_ACCESS // output_bytes)
    if blockwise:
        return tiling(BLOCK, BLOCK, vector, 8), tiling(BLOCK, BLOCK, vector, 8, True), tiling(BLOCK, BLOCK, 1, 8)
    wide = (
        tiling(128, 64, vector, 4),
        tiling(64, 64, vector, 4),
        tiling(64, 64, vector, 4, True),
        tiling(64, 32, 4, 4, True),
    )
    single = [tiling(64, 64 if gated else 16 * deep, 1, deep), *[tiling(128, 64, 1, deep)] * (deep == 8 and not gated)]
    return (*wide, *single)
