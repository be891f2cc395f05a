"""The ways to run a cast-transpose. They differ in how threads share a tile, never in the result."""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import ClassVar

from tensor_layouts import Layout

from opforge.families.cast_transpose.formula import NVFP4, SQUARE, TILE, Formula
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
    least_adjacent: int = 1
    """Of a thread's columns, even where they are loaded one by one."""
    packed: int = 1
    """The values in an element of the output."""

    def __str__(self) -> str:
        return f"tile_{self.rows}x{self.columns}_v{self.vector}_d{self.depth}{'_cs' * self.streaming}"

    @property
    def fetches_split_sectors(self) -> bool:
        return self.vector == 1

    @property
    def adjacent(self) -> int:
        return max(self.vector, self.least_adjacent)

    @property
    def across(self) -> int:
        return min(self.columns // self.adjacent, 32)

    @property
    def width(self) -> int:
        """A thread's columns."""
        return self.columns // self.across

    @property
    def threads(self) -> int:
        return self.across * self.rows // self.depth

    @cached_property
    def tilers(self) -> dict[str, TVTiler]:
        columns, adjacent, threads = self.columns, self.adjacent, self.threads
        load = Layout(
            ((self.across, self.rows // self.depth), (adjacent, self.width // adjacent, self.depth)),
            ((adjacent, self.depth * columns), (1, self.across * adjacent, columns)),
        )
        rows = self.rows // self.packed

        def store(run: int) -> TVTiler:
            lanes = min(rows // run, 32)
            lines = threads // lanes
            values = (run, rows // (lanes * run), columns // lines), (1, lanes * run, lines * rows)
            return TVTiler(Layout(((lanes, lines), values[0]), ((run, rows), values[1])), (rows, columns))

        wide = WIDEST_ACCESS // self.output_bytes
        return {"load": TVTiler(load, (columns, self.rows)), "store": store(wide), "single_store": store(1)}

    @cached_property
    def swizzle(self) -> dict[int, int]:
        """Of the transposed tile, in runs of `depth` rows."""

        def written(thread: int) -> int:
            row, column = divmod(self.tilers["load"].layout_tv(thread, 0), self.columns)
            return (column * self.rows + row) // self.depth

        store, run = self.tilers["store"].layout_tv, self.depth // self.packed
        return conflict_free(run * self.output_bytes, written, lambda thread: store(thread, 0) // run)

    def column_table(self, threads: int) -> int:
        """The floats in one of the template's ColumnTables."""
        return self.width * (-(-threads // 32) * 32 + 32 // self.adjacent)

    @property
    def partials(self) -> int:
        """The floats of row and column maxima, whose room the transposed tile then takes over."""
        return max(self.column_table(self.threads) + self.across * (self.rows + 4), self.rows * self.columns // 4)

    @staticmethod
    def codes(formula: Formula) -> int:
        """The entries in NVFP4's table of factors."""
        return 256 if formula.scaling is NVFP4 else 0

    def shared_bytes(self, formula: Formula) -> int:
        sums = self.column_table(self.threads) if formula.dbias else 0
        if not formula.block or formula.scaling is SQUARE:
            return self.rows * self.columns * self.output_bytes + 4 * (32 + sums)
        blocks = self.rows // formula.length
        factors = blocks * (self.rows + 4) + self.column_table(blocks * self.across)
        return 4 * (self.partials + factors + self.codes(formula) + sums)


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
    vector = WIDEST_ACCESS // formula.input.size
    if formula.block:
        # An activation's results stay in registers as f32, so a thread has room for fewer.
        return _square_tilings(min(vector, 4) if formula.activation else vector, formula.length, formula.output.packed)
    tilings = _tilings(vector, formula.output.size, formula.has_halves)
    # Anything more than a cast would be too dear to do twice, or needs the whole of the neighbouring tile. From f32 it
    # measured no quicker.
    return (*tilings, Overlapping()) if formula.only_casts else tilings


@cache
def _square_tilings(vector: int, block_length: int, packed: int) -> tuple[Tiling, ...]:
    # A thread's columns must all lie in one block.
    tiling = partial(Tiling, 1, TILE, TILE, depth=8, least_adjacent=1 if block_length == TILE else 4, packed=packed)
    return tiling(vector), tiling(vector, streaming=True), tiling(1)


@cache
def _tilings(vector: int, output_bytes: int, gated: bool) -> tuple[Tiling, ...]:
    tiling, deep = partial(Tiling, output_bytes), min(8, WIDEST_ACCESS // output_bytes)
    wide = (
        tiling(128, 64, vector, 4),
        tiling(64, 64, vector, 4),
        tiling(64, 64, vector, 4, True),
        tiling(64, 32, 4, 4, True),
    )
    single = [tiling(64, 64 if gated else 16 * deep, 1, deep), *[tiling(128, 64, 1, deep)] * (deep == 8 and not gated)]
    return (*wide, *single)
