"""The plain streaming kernels whose best time is a problem's floor."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from tensor_layouts import Layout

from opforge.generator import (
    Definition,
    Entry,
    Field,
    Launch,
    Parameters,
    Plan,
    Problem,
    Target,
    Tensor,
    TVTiler,
    render,
)
from opforge.manifest import loader
from opforge.manifest.compile_log import compiling_allowed
from opforge.runtime.device import Device

_WORD_BYTES, _WORDS_PER_LINE = 16, 8
_PARAMETERS = Parameters(
    "Arguments",
    [
        Field.value("read_words", "s64"),
        Field.value("write_words", "s64"),
        Field.pointer("in", "s32"),
        Field.pointer("out", "s32", writable=True),
        Field.value("words_per_block", "s32"),
    ],
)


class Streaming(NamedTuple):
    threads: int
    accesses: int
    streaming: bool

    def __str__(self) -> str:
        return f"t{self.threads}_a{self.accesses}{'_cs' if self.streaming else ''}"


class Stream(Definition):
    name = "stream"
    template = "stream.cu.j2"
    elements = ()
    configurations = (
        Streaming(256, 4, False),
        Streaming(256, 8, False),
        Streaming(128, 1, True),
        Streaming(256, 2, True),
        Streaming(256, 4, True),
        Streaming(256, 8, True),
    )

    def entries(self, configuration: Streaming) -> Sequence[Entry]:
        return (Entry("kernel", "stream", _PARAMETERS, configuration.threads, waits=True, resident_blocks=1),)

    def tilers(self, configuration: Streaming) -> Mapping[str, TVTiler]:
        return {"load": _tiler(configuration.threads, configuration.accesses)}

    def problem(self, data: Tensor, out: Tensor) -> Problem:
        return Problem({"data": data, "out": out})

    def example(self, read_bytes: int, write_bytes: int) -> Mapping[str, Any]:
        words = {"data": -(-read_bytes // _WORD_BYTES), "out": max(-(-write_bytes // _WORD_BYTES), 1)}
        return {name: Tensor.dense("s32", (count, 4)) for name, count in words.items()}

    def check_calls(self) -> Iterator[Mapping[str, Any]]:
        yield from ()

    def plan(self, configuration: Streaming, problem: Problem, target: Target) -> Plan:
        read, write = (problem.tensors[name].shape[0] for name in ("data", "out"))
        blocks = -(-max(read, write) // (configuration.threads * configuration.accesses))
        share = -(-write // (blocks * _WORDS_PER_LINE)) * _WORDS_PER_LINE
        arguments = {"in": "data", "out": "out", "read_words": read, "write_words": write, "words_per_block": share}
        return Plan([Launch(self.entries(configuration)[0], (blocks,), arguments)])


@cache
def _tiler(threads: int, accesses: int) -> TVTiler:
    return TVTiler(Layout((threads, accesses), (1, threads)), threads * accesses)


STREAM = Stream()


def load_streaming_kernels(device: Device, configurations: Sequence[Streaming]) -> None:
    """OPFORGE_COMPILE=never is for a program's own kernels: `opforge build` has no name for these."""
    with compiling_allowed():
        loader.load(device, [kernel for each in configurations for kernel in render.kernels(STREAM, each)])
