"""The ways to run a split-K reduction. They differ in how W is loaded, never in the result."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

from tensor_layouts import Layout

from opforge.generator import TVTiler

SHALLOW = 2
"""With no more partitions than this, a thread needs several packs of each to keep memory busy."""
_SHALLOW_BYTES_PER_THREAD = 64
_MOST_REPEATS = 4


@dataclass(frozen=True)
class _ThreadsOwnColumns:
    """Each thread loads `depth` partitions of `repeats` packs of `vector` columns, then adds them."""

    threads: int
    vector: int
    repeats: int
    depth: int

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
class Registers(_ThreadsOwnColumns):
    """Further partitions come `depth` at a time too."""

    path: ClassVar[str] = "registers"
    streaming: bool = True

    def __str__(self) -> str:
        return f"registers_t{self.threads}_v{self.vector}_r{self.repeats}_d{self.depth}{'_cs' * self.streaming}"


@dataclass(frozen=True)
class Shallow(_ThreadsOwnColumns):
    """The packs are finished in turn, which takes fewer registers. Further partitions come slowly, one by one."""

    path: ClassVar[str] = "shallow"
    streaming: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"shallow_t{self.threads}_v{self.vector}_r{self.repeats}_d{self.depth}"


@dataclass(frozen=True)
class Staged:
    """A block copies `columns` columns, `depth` partitions to a stage, through a ring of `stages` in shared memory."""

    path: ClassVar[str] = "staged"
    output_vector: ClassVar[int] = 1
    streaming: ClassVar[bool] = True
    threads: int
    vector: int
    columns: int
    depth: int
    stages: int

    def __str__(self) -> str:
        return f"staged_t{self.threads}_v{self.vector}_c{self.columns}_d{self.depth}_s{self.stages}"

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


Configuration = Registers | Shallow | Staged


@cache
def configurations(element_bytes: int, output_bytes: int, gated: bool) -> tuple[Configuration, ...]:
    """Laid out in bytes per access, so that every element type gets the same memory traffic."""
    v4, v8, v16 = (max(1, width // element_bytes) for width in (4, 8, 16))
    line = 128 // element_bytes
    listed: list[Configuration] = [
        *(Registers(256, v16, 1, depth, streaming) for depth in (4, 8) for streaming in (True, False)),
        Registers(128, v16, 1, 16),
        *(Registers(128, v8, 1, depth) for depth in (8, 16, 32) if depth * element_bytes <= 256),
        *(Registers(128, v4, 1, depth) for depth in (8, 16, 32, 64) if depth * element_bytes <= 256),
        Staged(128, v16, line, 64, 5),
        Staged(256, v16, line, 128, 3),
        Staged(128, v16, 2 * line, 16, 5),
    ]
    # For odd widths and offset views: several narrow accesses stand in for a wide one.
    if element_bytes < 16:
        repeats = min(4, v16)
        listed += [Registers(256, 1, repeats, depth, streaming) for depth in (4, 8) for streaming in (True, False)]
        listed += [Registers(256, 1, 1, 16, streaming=False), Staged(256, v4, line, 64, 3)]
    if element_bytes < 4:
        listed += [Registers(128, 1, 1, depth) for depth in (8, 16, 32, 64)]
        # cp.async cannot copy two bytes, so each stage is one round trip to memory and had better be deep.
        listed += [Registers(256, 1, 2, 16), Staged(512, 1, 32, 256, 2)]
    if element_bytes <= 4:
        listed += _shallow(element_bytes, output_bytes, gated)
    # A gated activation loads two halves, and would run out of registers at the greatest depth.
    return tuple(c for c in dict.fromkeys(listed) if not (gated and isinstance(c, Registers) and c.depth > 32))


def _shallow(element_bytes: int, output_bytes: int, gated: bool) -> Iterator[Shallow]:
    # Stores are as much of the traffic as loads, and a pack that took two would write half a sector with each.
    vector = 16 // max(element_bytes, output_bytes)
    for depth in range(1, SHALLOW + 1):
        bytes_per_repeat = vector * element_bytes * depth * (2 if gated else 1)
        repeats = min(_SHALLOW_BYTES_PER_THREAD // bytes_per_repeat, _MOST_REPEATS)
        yield Shallow(256, vector, repeats, depth)
