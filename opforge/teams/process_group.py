"""Collectives for ranks that share no memory. The group only moves bytes, so the bits are those of the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from opforge.errors import ArgumentError, ArgumentTypeError, DeviceError, UnsupportedError
from opforge.functions import epilogue, split_k_reduce
from opforge.generator.team import TeamMemory
from opforge.manifest.aliasing import check_without_running
from opforge.manifest.call import Call
from opforge.manifest.operation import Operation, definition_of, operation_of
from opforge.runtime.arrays import describe_all, stream_handle
from opforge.runtime.device import Buffer, host_is_forced
from opforge.runtime.heap import Heap, Mapped, abandoned, no_heap, require_same_call
from opforge.runtime.libraries.for_torch import on_stream, torch_dtype
from opforge.teams.roll_call import RollCall


class ProcessGroupTransport:
    def __init__(
        self, group: Any, roll_call: RollCall, buffer_bytes: int, heap_bytes: int, obstacle: str | None = None
    ) -> None:
        self.group, self.roll_call, self.ranks = group, roll_call, roll_call.ranks
        self.layout = TeamMemory.of(0, (0,) * self.ranks, roll_call.rank, buffer_bytes, 1)
        abandoned.clear()
        # It saves no copy here, but has the same limits and errors, so that a program behaves alike on any node.
        self.heap = Heap(heap_bytes, partial(_map_own_heap, roll_call), roll_call)
        self.obstacle = obstacle
        """Why the ranks share no memory, unless this transport was asked for."""
        self.refusal: str | None = None

    def run(self, operation: Operation, first: Any, keywords: dict[str, Any]) -> Any:
        self.require_usable()
        stream = keywords.pop("stream", None)
        for array in (first, keywords.get("out")):
            if not isinstance(array, torch.Tensor | None):
                raise ArgumentTypeError(f"the process_group transport takes torch tensors, not {type(array).__name__}")
        definition: Any = definition_of(operation)
        arrays = {definition.per_rank[0]: first, "out": keywords.get("out")}
        addresses = {name: array.address for name, array in describe_all(arrays).items()}
        team = self.heap.locate(self.layout, addresses)
        problem = check_without_running(Call.of(definition, (first,), keywords | {"team": team}))
        keywords = {name: value for name, value in keywords.items() if name not in ("config", "pdl")}
        with (
            self._together(f"{problem.agreement} on {first.device.type}"),
            on_stream(None if stream is None else stream_handle(stream), first),
            torch.no_grad(),
        ):
            if definition.pattern == "epilogue":
                return self._epilogue(definition, first, keywords)
            if (out := keywords.pop("out", None)) is None:
                out = first.new_empty(problem.tensors["out"].shape, dtype=torch_dtype(problem.tensors["out"].element))
            if definition.pattern == "split_k":
                own = {name: keywords.pop(name) for name in ("axis", "weights") if name in keywords}
                sums = split_k_reduce(first, out_dtype="f32", **own)
                self._reduce(sums, [sums], "sum")
                return split_k_reduce(sums[None], out=out, activation=definition.formula.epilogue, **keywords)
            if definition.pattern == "allgather":
                layout = problem.tile.shape, problem.tile.strides
                self._gather(first, [out.as_strided(*layout, out.storage_offset() + at) for at in problem.tile_offsets])
            else:
                self._reduce(first, [out] * (problem.root in (-1, self.layout.rank)), definition.operator)
            return out

    def synchronize(self) -> None:
        self.require_usable()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def close(self) -> None:
        self.refusal = "the team is closed"
        self.heap.close()

    def require_usable(self) -> None:
        if self.refusal:
            raise (ArgumentError if self.refusal == "the team is closed" else DeviceError)(self.refusal)

    @contextmanager
    def _together(self, call: str) -> Iterator[None]:
        """A group's own collectives hang, or corrupt memory, if ranks are absent or disagree."""
        try:
            require_same_call(self.roll_call(call))
            try:
                yield
            except RuntimeError as error:
                self.roll_call("after an error")  # Names a rank that died on the way.
                raise DeviceError(str(error)) from error
        except DeviceError as error:
            self.refusal = f"the team has failed: {error}; make a new one"
            raise DeviceError(self.refusal) from error.__cause__

    def _epilogue(self, definition: Any, x: Any, keywords: dict[str, Any]) -> Any:
        keywords.pop("constant", None)  # Only a hint, and it may name the arrays of either call.
        own = {each.name: keywords.pop(each.name) for each in definition.allreduce.operands() if each.name in keywords}
        sums = epilogue(x, out_dtype="f32", **own).out
        self._reduce(sums, [sums], "sum")
        return operation_of(definition.after_allreduce)(sums, **keywords)

    def _reduce(self, x: Any, outs: list[Any], operator: str) -> None:
        """Each rank merges its share of a piece, in rank order, and the shares are gathered."""
        for piece, results in self._pieces(x, outs):
            shares = torch.nn.functional.pad(piece, (0, -len(piece) % self.ranks)).view(self.ranks, -1)
            received = torch.empty_like(shares)
            dist.all_to_all_single(received.view(torch.uint8), shares.view(torch.uint8), group=self.group)
            merged = received[0].float() + (0.0 if operator == "sum" else -0.0)
            for each in (each.float() for each in received[1:]):
                if operator == "sum":
                    merged += each
                else:
                    merged = torch.where(
                        (each > merged if operator == "max" else each < merged) | each.isnan(), each, merged
                    )
            dist.all_gather(list(received.view(torch.uint8)), merged.to(x.dtype).view(torch.uint8), self.group)
            for result in results:
                result.copy_(received.view(-1)[: len(piece)])

    def _gather(self, x: Any, tiles: list[Any]) -> None:
        for piece, results in self._pieces(x, tiles):
            dist.all_gather([result.view(torch.uint8) for result in results], piece.view(torch.uint8), self.group)

    def _pieces(self, x: Any, outs: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
        dense = [out if out.is_contiguous() else out.new_empty(out.shape) for out in outs]
        # Not `view`, which keeps a single element's stride, and bytes can be viewed only at a stride of 1.
        flat, *flat_outs = (each.as_strided((each.numel(),), (1,)) for each in (x.contiguous(), *dense))
        step = self.layout.buffer_bytes // x.element_size()
        for start in range(0, len(flat), step):
            yield flat[start : start + step], [each[start : start + step] for each in flat_outs]
        for out, each in zip(outs, dense, strict=True):
            if each is not out:
                out.copy_(each)


def _map_own_heap(roll_call: RollCall, nbytes: int) -> Mapped:
    device = "cuda" if torch.cuda.is_available() and not host_is_forced() else "cpu"
    try:
        memory = roll_call.on_all_ranks(lambda: torch.empty(nbytes, dtype=torch.uint8, device=device))
    except UnsupportedError as error:
        raise no_heap(nbytes, error) from None
    return Mapped(Buffer(memory.data_ptr(), memory), {roll_call.rank: memory.data_ptr()}, memory.device.index)
