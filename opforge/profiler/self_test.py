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

from opforge.generator import render
from opforge.manifest import loader
from opforge.manifest.operation import definition_of, named_configuration
from opforge.manifest.registry import MANIFEST
from opforge.runtime.device import open_device
from opforge.teams import Team

_LARGEST = 3 << 20
_BATCH, _REPLAYS = 100, 3
_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_PATTERNS = ("allreduce", "allreduce", "reduce", "allgather", "split_k_reduce")


class Case(NamedTuple):
    method: str
    element: str
    start: int
    length: int
    keywords: dict[str, Any]
    late_rank: int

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


def run(members: Sequence[Team], device: str, calls: int, seed: int) -> Iterator[tuple[int, list[str]]]:
    """`members` are this process's ranks. Gives, batch by batch, the number of calls made and the wrong ones."""
    ranks, on_gpu, rng = members[0].ranks, device != "cpu", random.Random(seed)
    largest = _LARGEST if on_gpu else _LARGEST >> 5
    data = torch.randn(ranks, 3 * largest, generator=torch.Generator().manual_seed(seed))
    pools = {name: data.to(device, dtype) for name, dtype in _TYPES.items()}
    streams = [torch.cuda.Stream() if on_gpu else None for _ in members]
    for number, done in enumerate(range(0, calls, _BATCH)):
        cases = [_draw(rng, ranks, largest) for _ in range(min(_BATCH, calls - done))]
        if members[0].transport == "peer":
            # Later, loading a kernel would wait for a local rank that is waiting for this one.
            loader.load(open_device(torch.cuda.current_device()), [k for case in cases for k in case.kernels()])
        outs = [[torch.full_like(case.expected(pools), math.nan) for case in cases] for _ in members]
        launches = [
            [_bind(m, case, pools, out) for case, out in zip(cases, own, strict=True)]
            for m, own in zip(members, outs, strict=True)
        ]
        replays = number % 10 == 1 and on_gpu and members[0].transport == "peer"
        for _ in (_in_graphs if replays else _one_by_one)(launches, streams, pools):
            members[0].synchronize()
            checks = {
                f"rank {member.rank}, call {done + index}: {case}": (own[index] != expected).any()
                for index, (case, expected) in enumerate((case, case.expected(pools)) for case in cases)
                for member, own in zip(members, outs, strict=True)
                if case.keywords.get("root", member.rank) == member.rank
            }
            differ = torch.stack(list(checks.values())).tolist() if checks else []
            yield len(cases), list(compress(checks, differ))


def _draw(rng: random.Random, ranks: int, largest: int) -> Case:
    method, step = rng.choice(_PATTERNS), rng.choice((1, 8, 8))
    length = round(math.exp(rng.uniform(0, math.log(largest)))) // step * step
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
    return Case(method, element, rng.randrange(largest) // step * step, length, keywords, rng.randrange(3 * ranks))


def _bind(member: Team, case: Case, pools: dict[str, Any], out: Any) -> Any:
    x = case.input(pools)[member.rank]

    def launch() -> None:
        if case.late_rank == member.rank:
            torch.cuda._sleep(100_000) if x.is_cuda else time.sleep(0.002)
        getattr(member, case.method)(x, out=out, **case.keywords)

    return launch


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
