"""The ways to run a split-K reduction. They differ in how W is loaded, never in the result."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

from tensor_layouts import Layout

from opforge.generator import TVTiler


@dataclass(frozen=True)
class Registers:
    """Each thread loads `depth` partitions of `repeats` packs of `vector` columns, then adds them."""

    path: ClassVar[str] = "registers"
    threads: int
    vector: int
    repeats: int
    depth: int
    caching: str = "kStreaming"

    def __str__(self) -> str:
        return f"registers_t{self.threads}_v{self.vector}_r{self.repeats}_d{self.depth}_{self.caching}"

    @property
    def columns(self) -> int:
        return self.threads * self.vector * self.repeats

    @property
    def output_vector(self) -> int:
        return self.vector

    def shared_elements(self, partitions: int) -> int:
        return 0

    @cached_property
    def tilers(self) -> dict[str, TVTiler]:
        values = (self.vector, self.repeats, self.depth), (1, self.threads * self.vector, self.columns)
        layout = Layout((self.threads, values[0]), (self.vector, values[1]))
        return {"load": TVTiler(layout, (self.columns, self.depth))}


@dataclass(frozen=True)
class Staged:
    """A block copies `columns` columns, `depth` partitions to a stage, through a ring of `stages` in shared memory."""

    path: ClassVar[str] = "staged"
    output_vector: ClassVar[int] = 1
    threads: int
    vector: int
    columns: int
    depth: int
    stages: int
    caching: str = "kStreaming"

    def __str__(self) -> str:
        return f"staged_t{self.threads}_v{self.vector}_c{self.columns}_d{self.depth}_s{self.stages}_{self.caching}"

    def shared_elements(self, partitions: int) -> int:
        return min(-(-partitions // self.depth), self.stages) * self.depth * self.columns

    @cached_property
    def tilers(self) -> dict[str, TVTiler]:
        across = self.columns // self.vector
        down = self.threads // across
        layout = Layout(
            ((across, down), (self.vector, self.depth // down)),
            ((self.vector, self.columns), (1, down * self.columns)),
        )
        return {
            "load": TVTiler(layout, (self.columns, self.depth)),
            "sum": TVTiler(Layout((self.columns, 1), (1, 0)), self.columns),
        }


Configuration = Registers | Staged


@cache
def configurations(element_bytes: int) -> tuple[Configuration, ...]:
    wide = 16 // element_bytes
    return (Registers(128, wide, 1, 4), Registers(128, 1, 4, 4), Registers(64, 1, 1, 32), Staged(256, wide, 8 * wide, 64, 4), Staged(256, 1, 8*wide, 64, 4))
