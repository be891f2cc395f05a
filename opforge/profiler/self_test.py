"""Many collectives in a row, with changing shapes and ranks that are late in turn.

One verified launch says little of memory ordering. This is the test for hardware that opforge has not met.
"""

import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import compress
from typing import Any, NamedTuple

import torch

from opforge.functions import epilogue
from opforge.generator import render
from opforge.manifest import loader
from opforge.manifest.operation import Operation, definition_of, named_configuration
from opforge.manifest.registry import MANIFEST
from opforge.runtime.device import open_device
from opforge.teams import Team

_LARGEST = 3 << 20
_BATCH, _REPLAYS = 100, 3
_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_PATTERNS = ("allreduce", "allreduce", "reduce", "allgather", "split_k_reduce", "epilogue")
_HEAPS = {
    "allreduce": ("none", "none", "x", "both", "in place"),
    "reduce": ("none", "x"),
    "allgather": ("none", "x"),
    "split_k_reduce": ("none",),
    "epilogue": ("none", "x"),
}
_MOST_ROWS, _WIDEST_ROW = 300, 40_000
# It takes rows of any length, so one kernel gives every expected result.
_ON_ONE_RANK = "row_t512_g8_loop"


class Case(NamedTuple):
    method: str
    element: str
    start: int
    length: int
    keywords: dict[str, Any]
    late_rank: int
    heap: str = "none"
    """What lies in the team's heap: "none", "x", "both" for x and out, or "in place" for one array that is both."""

    def input(self, pools: dict[str, Any]) -> Any:
        """Of all ranks."""
        pool = pools[self.element]
        if self.method == "split_k_reduce":
            return pool[:, self.start : self.start + 2 * self.length].unflatten(1, (2, self.length))
        return pool[:, self.start : self.start + self.length]

    def kernels(self) -> list[render.Kernel]:
        operator = f"{self.keywords['op']}_" if "op" in self.keywords else ""
        fused = f"tile_split_k_allreduce_{self.element}_f32_{self.element}"
        op = MANIFEST.get(fused if self.method == "split_k_reduce" else f"tile_{operator}{self.method}_{self.element}")
        return render.kernels(definition_of(op), named_configuration(op, self.keywords["config"]))

    def expected(self, pools: dict[str, Any]) -> Any:
        x, operator = self.input(pools), self.keywords.get("op", "sum")
        if self.method == "allgather":
            return x.flatten()
        terms = x.float().sum(1) if self.method == "split_k_reduce" else x.float()
        return (sum(terms[1:], terms[0]) if operator == "sum" else getattr(terms, f"a{operator}")(0)).to(x.dtype)

    def call(self, member: Team, pools: dict[str, Any], out: Any, heap: Any) -> None:
        x, result = self.stage(member, pools, out, heap)
        getattr(member, self.method)(x, out=result, **self.keywords)
        if result is not out:
            _copy(result, out)

    def stage(self, member: Team, pools: dict[str, Any], out: Any, heap: Any) -> tuple[Any, Any]:
        """The call's x and out. All calls share two arrays of the heap, so one that ended too soon spoils the next."""
        x = self.input(pools)[member.rank]
        if self.heap == "none":
            return x, out
        first, second = heap.view(x.dtype)[:, : self.length]
        _copy(x, first)
        return first, {"x": out, "both": second, "in place": first}[self.heap]

    def reaches(self, rank: int | None) -> bool:
        return self.keywords.get("root", rank) == rank


class EpilogueCase(NamedTuple):
    """A residual and an RMSNorm. Its result is `out` and `residual`, stacked."""

    element: str
    start: int
    rows: int
    width: int
    config: str | None
    late_rank: int
    heap: str = "none"

    def kernels(self) -> list[render.Kernel]:
        if self.config is None:
            return []
        op = _team_epilogue(self.element)
        definition, configuration = definition_of(op), named_configuration(op, self.config)
        entries = list(definition.entries(configuration))
        if self.heap != "none":
            entries += filter(None, [definition.entry_named(configuration, f"{e.name}_from_heap") for e in entries])
        return [render.kernel(definition, configuration, entry) for entry in entries]

    def expected(self, pools: dict[str, Any]) -> Any:
        terms = self._rows_of(pools[self.element], self.start).float()
        result = epilogue(sum(terms[1:], terms[0]), config=_ON_ONE_RANK, **self._stages(pools))
        return torch.stack([result.out, result.residual])

    def call(self, member: Team, pools: dict[str, Any], out: Any, heap: Any) -> None:
        x, _ = self.stage(member, pools, out, heap)
        member.epilogue(x, out=out[0], residual_out=out[1], config=self.config, **self._stages(pools))

    def stage(self, member: Team, pools: dict[str, Any], out: Any, heap: Any) -> tuple[Any, Any]:
        x = self._rows_of(pools[self.element], self.start)[member.rank]
        if self.heap == "none":
            return x, out
        first = self._rows_of(heap.view(x.dtype), 0)[0]
        _copy(x, first)
        return first, out

    def reaches(self, rank: int | None) -> bool:
        return True

    def _rows_of(self, pool: Any, start: int) -> Any:
        return pool[:, start : start + self.rows * self.width].unflatten(1, (self.rows, self.width))

    def _stages(self, pools: dict[str, Any]) -> dict[str, Any]:
        after_x = self._rows_of(pools["bf16"], self.start + self.rows * self.width)
        return {"residual": after_x[0], "norm": "rms", "norm_weight": after_x[1, 0]}


def run(members: Sequence[Team], device: str, calls: int, seed: int) -> Iterator[tuple[int, list[str]]]:
    """`members` are this process's ranks. Gives, batch by batch, the number of calls made and the wrong ones."""
    ranks, on_gpu, rng = members[0].ranks, device != "cpu", random.Random(seed)
    largest = _LARGEST if on_gpu else _LARGEST >> 5
    data = torch.randn(ranks, 3 * largest, generator=torch.Generator().manual_seed(seed))
    pools = {name: data.to(device, dtype) for name, dtype in _TYPES.items()}
    streams = [torch.cuda.Stream() if on_gpu else None for _ in members]
    heaps = [member.empty((2, largest), torch.float32) for member in members]
    for number, done in enumerate(range(0, calls, _BATCH)):
        cases = [_draw(rng, ranks, largest, len(members) == 1) for _ in range(min(_BATCH, calls - done))]
        if members[0].transport == "peer":
            # Later, loading a kernel would wait for a local rank that is waiting for this one.
            loader.load(open_device(torch.cuda.current_device()), [k for case in cases for k in case.kernels()])
        outs = [[torch.full_like(case.expected(pools), math.nan) for case in cases] for _ in members]
        launches = [
            [_bind(member, case, pools, out, heap) for case, out in zip(cases, own, strict=True)]
            for member, own, heap in zip(members, outs, heaps, strict=True)
        ]
        replays = number % 10 == 1 and on_gpu and members[0].transport == "peer"
        for _ in (_in_graphs if replays else _one_by_one)(launches, streams, pools):
            members[0].synchronize()
            checks = {
                f"rank {member.rank}, call {done + index}: {case}": (own[index] != expected).any()
                for index, (case, expected) in enumerate((case, case.expected(pools)) for case in cases)
                for member, own in zip(members, outs, strict=True)
                if case.reaches(member.rank)
            }
            differ = torch.stack(list(checks.values())).tolist() if checks else []
            yield len(cases), list(compress(checks, differ))


def _draw(rng: random.Random, ranks: int, largest: int, is_one_rank: bool) -> Case | EpilogueCase:
    method = rng.choice(_PATTERNS)
    if method == "epilogue":
        return _draw_epilogue(rng, ranks, largest, is_one_rank)
    step = rng.choice((1, 8, 8))
    length = _draw_size(rng, largest) // step * step
    keywords: dict[str, Any] = {}
    if method in ("allreduce", "reduce"):
        keywords["op"] = rng.choice(("sum", "sum", "max", "min"))
    if method == "reduce":
        keywords["root"] = rng.randrange(ranks)
    shots = "one" if method == "allgather" else rng.choice(("one", "two"))
    scopes = ("block", "warpgroup", "warp", "thread") if length < largest // 8 else ("block", "warp")
    # One type tries every scope, which keeps the number of kernels to compile down.
    element = rng.choice(("bf16", "bf16", "f16", "f32")) if keywords.get("op", "sum") == "sum" else "bf16"
    scope = rng.choice(scopes) if element == "bf16" else "block"
    keywords["config"] = f"{shots}_shot_{'eager' if length < largest // 64 and rng.random() < 0.6 else scope}"
    start = rng.randrange(largest) // step * step
    return Case(method, element, start, length, keywords, rng.randrange(3 * ranks), rng.choice(_HEAPS[method]))


def _draw_epilogue(rng: random.Random, ranks: int, largest: int, is_one_rank: bool) -> EpilogueCase:
    # Ranks exchange the same words in every layout, so aligned rows will do, and their kernels are the listed ones.
    start = rng.randrange(largest) // 8 * 8
    width = 8 * _draw_size(rng, _WIDEST_ROW // 8)
    rows = _draw_size(rng, min(_MOST_ROWS, largest // width))
    element = rng.choice(("bf16", "f32"))
    definition = definition_of(_team_epilogue(element))
    problem = definition.problem(**definition.example(ranks=ranks, m=rows, n=width))
    able = [each for each in definition.configurations if definition.refusal(each, problem) is None]
    config: str | None = str(rng.choice([each for each in able if each.tiling.blocks == 1]))
    # The default has clusters where they can run. Its kernel is loaded at the call, which would stall local ranks.
    if is_one_rank and rng.random() < 0.5:
        config = None
    return EpilogueCase(element, start, rows, width, config, rng.randrange(3 * ranks), rng.choice(_HEAPS["epilogue"]))


def _draw_size(rng: random.Random, most: int) -> int:
    """Each order of magnitude is as likely as any other."""
    return round(math.exp(rng.uniform(0, math.log(most))))


def _team_epilogue(element: str) -> Operation:
    return MANIFEST.get(f"tile_allreduce_residual_rmsnorm_{element}_f32_bf16")


def _bind(member: Team, case: Case | EpilogueCase, pools: dict[str, Any], out: Any, heap: Any) -> Any:
    if case.heap != "none":
        # Loads the kernels of both copies, while no rank is waiting for this one.
        x, _ = case.stage(member, pools, out, heap)
        _copy(x, torch.empty_like(x))

    def launch() -> None:
        if case.late_rank == member.rank:
            torch.cuda._sleep(100_000) if out.is_cuda else time.sleep(0.002)
        case.call(member, pools, out, heap)

    return launch


def _copy(source: Any, to: Any) -> None:
    """By a kernel. Streams share the copy engines, where one local rank's copy could wait behind another's."""
    torch.mul(source, 1, out=to)


def _one_by_one(launches: list[list[Any]], streams: list[Any], pools: Any) -> Iterator[None]:
    _prepare(streams)
    for same_call in zip(*launches, strict=True):
        for launch, stream in zip(same_call, streams, strict=True):
            with torch.cuda.stream(stream) if stream else nullcontext():
                launch()
    yield


def _in_graphs(launches: list[list[Any]], streams: list[Any], pools: Any) -> Iterator[None]:
    _prepare(streams)
    graphs = [torch.cuda.CUDAGraph() for _ in streams]
    for graph, own, stream in zip(graphs, launches, streams, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            for launch in own:
                launch()
    for _ in range(_REPLAYS):
        for pool in pools.values():
            pool.copy_(pool.roll(8, 1))
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        yield


def _prepare(streams: list[Any]) -> None:
    if streams[0]:
        torch.cuda._sleep(1)  # Loads its kernel.
        torch.cuda.synchronize()
