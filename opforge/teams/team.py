"""A team, as users hold it."""

import threading
from collections.abc import Sequence
from numbers import Real
from typing import Any, Never

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.families import collective
from opforge.families.epilogue import EpilogueResult
from opforge.functions import Array, DType, Stream
from opforge.generator.team import BUFFER_BYTES, HEAP_BYTES, TeamMemory
from opforge.manifest.call import device_for_host_arrays
from opforge.manifest.choosing import (
    Choices,
    chosen_operation,
    dtype_of,
    optional_dtype,
    output_dtype,
    refuses_unknown_keywords,
)
from opforge.manifest.tracers import dynamo_is_tracing
from opforge.runtime.locks import freed_on_fork
from opforge.runtime.peers import Peers, Seat
from opforge.teams import arrays

_TIMEOUT = 60.0
_SIZE_STEP = 32 << 10
_MOST_BUFFER_GIB, _MOST_HEAP_GIB = 2, 1024


class Team:
    """Make one with `Team.from_process_group` or `Team.local`. Every rank must make the same calls, in one order.

    Calls on device arrays do not wait, so a rank that is absent or disagrees is reported by the next call, by
    `synchronize` or by `close`.
    """

    ranks: int
    rank: int | None
    """None for a whole local team."""
    transport: str
    """ "peer" or "process_group"."""
    buffer_bytes: int
    heap_bytes: int
    _seat: Seat | None
    _fallback: Any
    _one_call_at_a_time: threading.Lock

    def __init__(self) -> None:
        raise ArgumentTypeError("make a team with Team.local(ranks) or Team.from_process_group()")

    @classmethod
    def local(
        cls, ranks: int, *, timeout: float = _TIMEOUT, buffer_bytes: int = BUFFER_BYTES, heap_bytes: int = HEAP_BYTES
    ) -> "Team":
        """Ranks that all run on the current GPU, or on the emulator. Its arrays have a first axis of ranks.

        Args:
            ranks: From 2 to 8.
            timeout: The seconds that a rank waits for the others, before the team fails.
            buffer_bytes: Each rank's room for data in flight, a multiple of 32 KiB. Larger calls go in pieces.
            heap_bytes: Each rank's room for the arrays of `empty`, a multiple of 32 KiB. The first one allocates it.
        """
        _check_settings(timeout, buffer_bytes, heap_bytes)
        layout = TeamMemory.local(ranks, buffer_bytes)
        return cls._of(Seat(Peers.local(device_for_host_arrays(), layout, timeout, heap_bytes), layout))

    @classmethod
    def from_process_group(
        cls,
        group: Any = None,
        *,
        timeout: float = _TIMEOUT,
        buffer_bytes: int = BUFFER_BYTES,
        heap_bytes: int = HEAP_BYTES,
        transport: str | None = None,
    ) -> "Team":
        """The ranks of a torch.distributed group, each on its current GPU.

        Args:
            group: A process group that this rank belongs to; else the default one.
            timeout: The seconds that a rank waits for the others, before the team fails.
            buffer_bytes: Each rank's room for data in flight, a multiple of 32 KiB. Larger calls go in pieces.
            heap_bytes: Each rank's room for the arrays of `empty`, a multiple of 32 KiB. The first one allocates it.
            transport: "peer" or "process_group", to insist on one; else the first if all ranks can share memory.
        """
        _check_settings(timeout, buffer_bytes, heap_bytes)
        if transport not in (None, "peer", "process_group"):
            raise ArgumentError(f"transport is {transport!r}; pass 'peer', 'process_group' or None")
        from opforge.teams.joining import join

        return cls._of(join(group, timeout, buffer_bytes, heap_bytes, transport))

    @classmethod
    def _of(cls, link: Any) -> "Team":
        team, is_peer = cls.__new__(cls), isinstance(link, Seat)
        team._seat, team._fallback = (link, None) if is_peer else (None, link)
        team._one_call_at_a_time = freed_on_fork(threading.Lock())
        team.transport = "peer" if is_peer else "process_group"
        team.ranks, team.rank, team.buffer_bytes = link.layout.ranks, link.layout.rank, link.layout.buffer_bytes
        team.heap_bytes = (link.peers if is_peer else link).heap.nbytes
        return team

    def member(self, rank: int) -> "Team":
        """One `rank` of a local team, for calls of its own from a stream or a thread of its own."""
        if self._seat is None or self.rank is not None:
            raise ArgumentError("only a whole local team has members")
        if type(rank) is not int or not 0 <= rank < self.ranks:
            raise ArgumentError(f"rank is {rank!r}; the team has ranks 0 to {self.ranks - 1}")
        return self._of(self._seat.member(rank))

    @property
    def handle(self) -> int:
        """The `opforge::Team*` for your own kernels; rank 0's, for a whole local team."""
        if self._seat is None:
            raise ArgumentError("a team with the process_group transport has no memory for kernels to share")
        self._seat.peers.check()
        return self._seat.peers.address + self._seat.layout.offsets[self.rank or 0]

    def empty(self, shape: int | Sequence[int], dtype: DType) -> Array:
        """An unwritten array in the team's heap, where the other ranks reach it with no copy.

        Every rank makes the same arrays in the same order. One gives its room back when it and its views are let go.

        Args:
            shape: In a whole local team, it begins with the number of ranks.
            dtype: torch's gives a tensor. NumPy's gives a CuPy array, and a name such as "bf16" a tensor; but on the
                emulator, both give a NumPy array. The process_group transport always gives tensors.
        """
        if dynamo_is_tracing():
            from opforge.torch import untraced

            return untraced(self.empty, shape, dtype)
        with self._one_call_at_a_time:
            if self._seat is None:
                self._fallback.require_usable()
                return arrays.empty(self._fallback.heap, self._fallback.layout, shape, dtype, "torch")
            peers = self._seat.peers
            peers.check()
            library = arrays.library_for(dtype, is_on_gpu=not peers.device.is_host)
            return arrays.empty(peers.heap, self._seat.layout, shape, dtype, library)

    @refuses_unknown_keywords
    def allreduce(
        self,
        x: Array,
        op: str = "sum",
        out: Array | None = None,
        *,
        config: object = None,
        stream: Stream | None = None,
        pdl: bool | None = None,
        **unknown: Never,
    ) -> Array:
        """The sum, max or min of all ranks' x, merged in rank order in f32, on every rank.

        Args:
            x: In f32, f16 or bf16, and of one shape on all ranks.
            op: "sum", "max" or "min".
            out: The array to write and return, which may be x; else a new one.
            config: A configuration or its name, the same on all ranks; else the tuned one, or the default.
            stream: Else the current one of the arrays' library.
            pdl: Programmatic dependent launch; if left out, on from sm_90.
        """
        choices = collective.operation_name, self._dtype("x", x), None, "allreduce", op
        return self._run(choices, x, {"out": out, "config": config, "pdl": pdl, **unknown}, stream)

    @refuses_unknown_keywords
    def reduce(
        self,
        x: Array,
        op: str = "sum",
        root: int = 0,
        out: Array | None = None,
        *,
        config: object = None,
        stream: Stream | None = None,
        pdl: bool | None = None,
        **unknown: Never,
    ) -> Array | None:
        """As `allreduce`, with its x, op, out, config, stream and pdl, but only the rank `root` gets the result.

        The others get back their `out` untouched, or None.
        """
        choices = collective.operation_name, self._dtype("x", x), None, "reduce", op
        result = self._run(choices, x, {"root": root, "out": out, "config": config, "pdl": pdl, **unknown}, stream)
        return result if self.rank in (None, root or 0) else out

    @refuses_unknown_keywords
    def allgather(
        self,
        x: Array,
        out: Array | None = None,
        *,
        config: object = None,
        stream: Stream | None = None,
        pdl: bool | None = None,
        **unknown: Never,
    ) -> Array:
        """All ranks' x, joined along the first axis, or side by side as tiles of any `out` that they fill.

        x, config, stream and pdl are as in `allreduce`.
        """
        choices = collective.operation_name, self._dtype("x", x), None, "allgather", None
        return self._run(choices, x, {"out": out, "config": config, "pdl": pdl, **unknown}, stream)

    @refuses_unknown_keywords
    def split_k_reduce(
        self,
        workspace: Array,
        *,
        out_dtype: DType | None = None,
        activation: str | None = None,
        axis: int = 0,
        source: Array | None = None,
        alpha: float | Array = 1,
        beta: float | Array | None = None,
        bias: Array | None = None,
        weights: Array | None = None,
        scale: float | Array | None = None,
        amax: Array | None = None,
        negative_slope: float | None = None,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        out: Array | None = None,
        config: object = None,
        stream: Stream | None = None,
        pdl: bool | None = None,
        **unknown: Never,
    ) -> Array:
        """`opforge.split_k_reduce` over the partitions of all ranks, in one kernel. Its arguments mean the same here.

        Each rank adds its own `workspace` over `axis`, with its own `weights`, and those sums are added in rank order.
        Every rank then applies `alpha`, `beta` and `source`, `bias`, the `activation` (with `negative_slope`, or
        `lower_bound` and `upper_bound`), `scale` and `amax`, and writes its own `out`, of `out_dtype`. config, stream
        and pdl are as in `allreduce`.
        """
        choices = collective.fused_name, self._dtype("workspace", workspace), output_dtype(out_dtype, out), activation
        keywords = {
            "axis": axis,
            "source": source,
            "alpha": alpha,
            "beta": beta,
            "bias": bias,
            "weights": weights,
            "scale": scale,
            "amax": amax,
            "negative_slope": negative_slope,
            "lower_bound": lower_bound,
            "upper_bound": upper_bound,
            "out": out,
            "config": config,
            "pdl": pdl,
            **unknown,
        }
        return self._run(choices, workspace, keywords, stream)

    @refuses_unknown_keywords
    def epilogue(
        self,
        x: Array,
        *,
        axis: int | None = None,
        index: Array | None = None,
        weights: Array | None = None,
        row_scale: Array | None = None,
        column_scale: Array | None = None,
        alpha: float | Array = 1,
        bias: Array | None = None,
        activation: str | None = None,
        negative_slope: float | None = None,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        residual: Array | None = None,
        residual_out: Array | None = None,
        norm: str | None = None,
        norm_weight: Array | None = None,
        norm_bias: Array | None = None,
        norm_offset: float = 0,
        eps: float = 1e-6,
        normed: bool | Array = False,
        out_dtype: DType | None = None,
        scale: float | Array | None = None,
        amax: Array | None = None,
        block: str | Sequence[int] | None = None,
        pow2: bool | None = None,
        epsilon: float = 0,
        scale_layout: str = "te",
        scale_rounding: str = "up",
        rounding: str = "once",
        constant: Sequence[str] = (),
        out: Array | None = None,
        scale_inv: Array | None = None,
        config: object = None,
        stream: Stream | None = None,
        pdl: bool | None = None,
        **unknown: Never,
    ) -> EpilogueResult:
        """`opforge.epilogue` with an all-reduce before `alpha`, in one kernel. Its arguments mean the same here.

        Each rank takes its own `x`, adds it over `axis` or `index` with its `weights`, and applies its `row_scale` and
        `column_scale`. Those f32 rows are added in rank order. Every rank then applies `alpha` and `bias`; the
        `activation` (with `negative_slope`, or `lower_bound` and `upper_bound`); the `residual`; the `norm` (with
        `norm_weight`, `norm_bias`, `norm_offset` and `eps`); and `scale` and `amax`, or `block` (with `pow2`,
        `epsilon`, `scale_layout` and `scale_rounding`). It writes its own `out`, of `out_dtype`, and its own
        `residual_out`, `normed` and `scale_inv`. `rounding` and `constant` are as in `opforge.epilogue`; config, stream
        and pdl as in `allreduce`.

        In a local team, x, index, weights, row_scale, column_scale and the outputs have a first axis of ranks, which
        `axis` does not count. The residual may have one, and the other arrays are shared.
        """
        types = self._dtype("x", x), output_dtype(out_dtype, out, may_be_packed=True)
        working = optional_dtype("residual", residual), optional_dtype("norm_weight", norm_weight)
        choices = collective.epilogue_name, *types, *working, rounding, activation, norm, block
        keywords = {
            "axis": axis,
            "index": index,
            "weights": weights,
            "row_scale": row_scale,
            "column_scale": column_scale,
            "alpha": alpha,
            "bias": bias,
            "negative_slope": negative_slope,
            "lower_bound": lower_bound,
            "upper_bound": upper_bound,
            "residual": residual,
            "residual_out": residual_out,
            "norm_weight": norm_weight,
            "norm_bias": norm_bias,
            "norm_offset": norm_offset,
            "eps": eps,
            "normed": normed,
            "scale": scale,
            "amax": amax,
            "pow2": pow2,
            "epsilon": epsilon,
            "scale_layout": scale_layout,
            "scale_rounding": scale_rounding,
            "constant": constant,
            "out": out,
            "scale_inv": scale_inv,
            "config": config,
            "pdl": pdl,
            **unknown,
        }
        return self._run(choices, x, keywords, stream)

    def synchronize(self) -> None:
        """Waits for the device, and raises if a call has failed."""
        if self._seat is None:
            self._fallback.synchronize()
        else:
            self._seat.peers.device.synchronize()
            self._seat.peers.check()

    def close(self) -> None:
        """Synchronises, and frees the team's memory. Graphs that hold its calls must not be replayed afterwards."""
        (self._seat.peers if self._seat else self._fallback).close()

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        place = "local" if self.rank is None else f"rank {self.rank}"
        return f"<opforge team of {self.ranks}: {place}, {self.transport}>"

    def _run(self, choices: Choices, first: Array, keywords: dict[str, Any], stream: Stream | None) -> Any:
        if dynamo_is_tracing():
            from opforge.torch import untraced

            return untraced(self._run, choices, first, keywords, stream)
        operation = chosen_operation(choices)
        with self._one_call_at_a_time:
            if self._seat is None:
                given = {name: value for name, value in keywords.items() if value is not None}
                return self._fallback.run(operation, first, given | {"stream": stream})
            return operation._dispatcher.call((first,), {"team": self, **keywords}, stream)

    def _dtype(self, name: str, array: Any) -> Any:
        if self.rank is None and isinstance(array, list | tuple):
            raise ArgumentTypeError(f"{name} is a list; a local team takes one array, with a first axis of its ranks")
        return dtype_of(name, array)


def _check_settings(timeout: Any, buffer_bytes: Any, heap_bytes: Any) -> None:
    if not isinstance(timeout, Real) or not 0 < float(timeout) <= 1e6:
        raise ArgumentError(f"timeout is {timeout!r}; pass seconds, above 0 and up to a million")
    _check_size("buffer_bytes", buffer_bytes, _MOST_BUFFER_GIB)
    _check_size("heap_bytes", heap_bytes, _MOST_HEAP_GIB)


def _check_size(name: str, nbytes: Any, most_gib: int) -> None:
    if type(nbytes) is not int or nbytes % _SIZE_STEP or not 0 < nbytes <= most_gib << 30:
        raise ArgumentError(f"{name} is {nbytes!r}; pass a multiple of 32 KiB, up to {most_gib} GiB")
