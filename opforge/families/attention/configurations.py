"""The ways to run a merge. They differ in who loads what, never in the result."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

from tensor_layouts import Layout

from opforge.generator import TVTiler

# A group of lanes covers no more columns than the smallest common head has.
_GROUP_COLUMNS = 64


@dataclass(frozen=True)
class Registers:
    """Each thread loads `depth` splits of `repeats` packs of `vector` columns. `lanes` threads share the weights."""

    path: ClassVar[str] = "registers"
    threads: int
    vector: int
    lanes: int
    repeats: int
    depth: int
    streaming: bool = True

    def __str__(self) -> str:
        shape = f"t{self.threads}_v{self.vector}_l{self.lanes}_r{self.repeats}_d{self.depth}"
        return f"registers_{shape}{'_cs' * self.streaming}"

    @property
    def columns(self) -> int:
        return self.lanes * self.vector

    @property
    def output_vector(self) -> int:
        return self.vector

    @property
    def strips_per_block(self) -> int:
        return self.threads // self.lanes * self.repeats

    def shared_bytes(self, element_bytes: int) -> int:
        return 0

    @property
    def tilers(self) -> dict[str, TVTiler]:
        return {}


@dataclass(frozen=True)
class Staged:
    """A block copies `depth` splits of `columns` columns to shared memory, and puts their weights beside them."""

    path: ClassVar[str] = "staged"
    output_vector: ClassVar[int] = 1
    strips_per_block: ClassVar[int] = 1
    streaming: ClassVar[bool] = True
    threads: int
    vector: int
    columns: int
    depth: int

    def __str__(self) -> str:
        return f"staged_t{self.threads}_v{self.vector}_c{self.columns}_d{self.depth}"

    def shared_bytes(self, element_bytes: int) -> int:
        """The size of the template's `Shared`."""
        return self.depth * self.columns * element_bytes + 4 * (self.depth + self.threads // 32)

    @cached_property
    def tilers(self) -> dict[str, TVTiler]:
        across = self.columns // self.vector
        down = self.threads // across
        layout = Layout(
            ((across, down), (self.vector, self.depth // down)),
            ((self.vector, self.columns), (1, down * self.columns)),
        )
        return {"load": TVTiler(layout, (self.columns, self.depth))}


Configuration = Registers | Staged


@cache
def configurations(element_bytes: int) -> tuple[Configuration, ...]:
    """Laid out in bytes per access, so that every element type gets the same memory traffic."""
    v4, v8, v16 = (width // element_bytes for width in (4, 8, 16))

    def sharing_weights(vector: int, depth: int, streaming: bool = True) -> Registers:
        return Registers(128, vector, min(depth, _GROUP_COLUMNS // vector, 32), 1, depth, streaming)

    def staged(threads: int, strip_bytes: int, depth: int) -> Staged:
        return Staged(threads, v16, strip_bytes // element_bytes, depth)

    listed: list[Configuration] = [
        # With so few splits a thread is quicker to work out every weight than to ask for them.
        *(Registers(256, v16, 1, repeats, 2, streaming=False) for repeats in (1, 2, 4)),
        Registers(256, v16, 1, 1, 2),
        *(Registers(256, v16, 1, 1, 4, streaming) for streaming in (True, False)),
        *(sharing_weights(v16, 8, streaming) for streaming in (True, False)),
        sharing_weights(v16, 16),
        *(sharing_weights(v8, depth) for depth in (8, 16, 32)),
        *(sharing_weights(v4, depth) for depth in (8, 16, 32, 64)),
        staged(128, 256, 32),
        staged(128, 64, 64),
        staged(128, 128, 64),
        staged(128, 128, 128),
        staged(256, 64, 256),
        # For odd widths, offset views and any strides.
        Registers(256, 1, 1, 2, 4),
        *(sharing_weights(1, depth) for depth in (16, 64)),
    ]
    return tuple(dict.fromkeys(listed))
